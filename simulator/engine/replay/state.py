"""What changes while a replay runs, and the lowered arrays as the lists that Python reads best."""

from functools import cache, cached_property

import numpy as np

from schedules.ops import Op
from simulator.engine.host import ENTRY
from simulator.engine.longest_path import earliest_ends
from simulator.engine.lower import Endpoint, Lowered, split
from simulator.engine.rates import FULL_SPEED
from simulator.engine.record import NEVER
from simulator.engine.replay.clock import Work
from simulator.engine.system import RepresentativeRank


class Code:
    """A lowered program or block, ready to step through.

    An instruction's task is its time in ns, the endpoint of its transfer, or its block's code.
    """

    def __init__(self, lowered: Lowered, blocks: list["Code"]) -> None:
        self.lowered = lowered
        self.ops: list[Op] = list(map(lowered.ops.__getitem__, lowered.op.tolist()))
        self.on_main: list[bool] = lowered.on_main.tolist()
        self.borrows_sms: list[bool] = lowered.borrows_sms.tolist()
        self.endpoints = frozenset(lowered.endpoints)
        # The last entry stands in for the computes and markers, whose task is their time.
        tasks = np.fromiter([*lowered.endpoints, *blocks, 0], object)
        which = np.where(
            lowered.block >= 0, len(lowered.endpoints) + lowered.block, lowered.endpoint
        )
        self.tasks: list[int | Endpoint | Code] = np.where(
            which >= 0, tasks[which], lowered.duration_ns
        ).tolist()
        order = lowered.needs.argsort(kind="stable")
        starts = lowered.needs[order].searchsorted(np.arange(len(lowered) + 1))
        self.dependents = split(lowered.needed_by[order], starts)
        counts = np.diff(lowered.need_starts)
        self.need_counts: list[int] = counts.tolist()
        self.roots: list[int] = np.flatnonzero(counts == 0).tolist()
        self.launches: list[tuple[int, int]] = list(
            zip(*map(np.ndarray.tolist, lowered.launches or ()))
        )
        self.sync_ns: list[int] = [] if lowered.sync_ns is None else lowered.sync_ns.tolist()
        self.enough_lead_ns = cache(self._enough_lead_ns)

    def _enough_lead_ns(self, is_fast: bool) -> int:
        """The host's lead at which no op waits for it, so that more would change nothing.

        A GPU that `is_fast`, as under jitter, may reach its ops sooner than their times say.
        """
        durations_ns = self.lowered.duration_ns * (not is_fast)
        starts_ns = earliest_ends(self.lowered.need_lists(), durations_ns.tolist()) - durations_ns
        ops = zip(self.launches, starts_ns.tolist())
        return max(int(ns - start_ns) for (anchor, ns), start_ns in ops if anchor == ENTRY)

    @cached_property
    def collectives_before(self) -> list[int]:
        return list(self.lowered.collectives_before.tolist())


class RankState:
    """How fast a rank's GPU is at present, what it is doing, and how far its host has got."""

    __slots__ = (
        "block",
        "borrowed",
        "collectives_done",
        "computing",
        "died_ns",
        "health",
        "host_ns",
        "representative",
        "speed",
        "step",
    )

    def __init__(self, representative: RepresentativeRank) -> None:
        self.representative = representative
        self.health = 1.0  # its speed under faults and jitter
        self.borrowed: list[int] = []  # SMs, by each of its running collectives
        self.speed = FULL_SPEED
        self.computing: Work | None = None
        self.collectives_done = 0  # of those beside the main stream, outside blocks
        self.block = -1  # the instruction of the last block that it entered
        self.host_ns = representative.start_ns  # the host's clock on entering that block
        self.step = 0
        self.died_ns: int | None = None


class ProgramState:
    """How far one rank has got in its program, or in one run of a block."""

    __slots__ = (
        "code",
        "end",
        "index",
        "inner",
        "left",
        "parent",
        "posted",
        "rank",
        "start",
        "waiting",
    )

    def __init__(
        self, code: Code, rank: RankState, parent: "ProgramState | None" = None, index: int = 0
    ) -> None:
        self.code, self.rank = code, rank
        # A block's place in its program. One that is timed alone has none, and starts at time 0.
        self.parent, self.index = parent, index
        self.waiting = code.need_counts.copy()
        self.left = size = len(code.tasks)
        self.posted = [NEVER] * size
        self.start = [NEVER] * size
        self.end = [NEVER] * size
        self.inner: dict[int, ProgramState] = {}  # of each block that has begun


def initial_states(ranks: list[RepresentativeRank]) -> list[ProgramState]:
    """A state for each rank, before its first op."""

    @cache
    def code_of(lowered: Lowered) -> Code:
        return Code(lowered, list(map(code_of, lowered.blocks)))

    return [ProgramState(code_of(rank.lowered), RankState(rank)) for rank in ranks]
