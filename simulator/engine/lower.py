"""Lowering: a program, priced for one GPU, as flat arrays with an entry for each instruction.

A block is lowered once, in the same form, and the programs that use it refer to it. Ranks that
share a program share its arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schedules.ops import AXES, MAIN, Block, Compute, Instruction, Memory, Op, Program, Transfer
from schedules.pipelines.actions import ScheduleItem
from simulator.cost.model import CostModel
from simulator.engine.host import NO_SYNC, Launches, launches_of, stated_launches, syncs_of
from simulator.engine.inputs import to_ns
from simulator.errors import refuse
from topologies.network import Ints

MARKER, COMPUTE, TRANSFER, BLOCK = range(4)  # the kinds of op; a marker only takes or frees memory
ACTIVITIES = ("compute", "recompute", "optimizer", *AXES)
HOST_WORK = len(ACTIVITIES)  # the activity of an op in which the GPU only waits for its host
PHASES = ("", "F", "B", "I", "W", "R")

_MAX_BYTES = 10**17  # sums of a few such sizes still fit 64 bits
_MAX_NS = 2**62  # fits 64 bits, and is past the limit at which a replay is refused

Endpoint = tuple[str, bool]  # a rank's end of a channel: the role, and whether it is the receiver


class MemoryChanges(NamedTuple):
    """Bytes, with a row for each distinct op and a column for each category of `Memory`."""

    takes: Ints  # when the op is posted; its workspace counts here, and in `frees`
    frees: Ints  # when it ends
    workspace: Ints  # one number for each op


class Labels(NamedTuple):
    """What each instruction belongs to."""

    steps: list[ScheduleItem]  # the distinct passes and pairs of passes
    step: Ints  # an index into them, or -1
    phase: Ints  # an index into PHASES
    layer: Ints  # or -1


@dataclass(frozen=True, eq=False)
class Lowered:
    """A program or a block. Where a column does not apply to an instruction, it holds -1."""

    instructions: tuple[Instruction, ...]
    ops: tuple[Op, ...]  # the distinct ones
    endpoints: tuple[Endpoint, ...]
    blocks: tuple["Lowered", ...]
    op: Ints  # an index into `ops`
    kind: Ints
    on_main: NDArray[np.bool_]  # whether it is on the stream that computes
    activity: Ints  # an index into ACTIVITIES: a compute's purpose, or a transfer's activity
    duration_ns: Ints  # of a compute at full speed; 0 for other kinds
    endpoint: Ints  # an index into `endpoints`
    block: Ints  # an index into `blocks`
    # Instruction i waits for the instructions needs[need_starts[i] : need_starts[i + 1]].
    need_starts: Ints
    needs: Ints
    launches: Launches | None  # of a block or program on which the host spends time
    sync_ns: Ints | None  # of a program with such blocks; see `syncs_of`

    def __len__(self) -> int:
        return len(self.op)

    @cached_property
    def axes(self) -> frozenset[str]:
        """The axes on which it or its blocks communicate with other GPUs."""
        transfers = (op for op in self.ops if isinstance(op, Transfer))
        own = frozenset(op.axis for op in transfers if op.kind not in ("to_host", "from_host"))
        return own.union(*(block.axes for block in self.blocks))

    @cached_property
    def op_count(self) -> int:
        """The number of instructions, where a block's count once for each use of it."""
        return len(self) + int(np.array([*map(len, self.blocks), 0])[self.block].sum())

    @property
    def needed_by(self) -> Ints:
        """The instruction that waits for each entry of `needs`."""
        return np.repeat(np.arange(len(self)), np.diff(self.need_starts))

    def need_lists(self) -> list[list[int]]:
        """`needs` as a list for each instruction, for loops in Python."""
        return split(self.needs, self.need_starts)

    @cached_property
    def borrows_sms(self) -> NDArray[np.bool_]:
        """Whether each instruction is a collective that may take SMs from the compute beside it."""
        reserved = [isinstance(op, Transfer) and op.on_reserved_sms for op in self.ops]
        return np.asarray(self.beside & ~np.array(reserved, bool)[self.op])

    @cached_property
    def beside(self) -> NDArray[np.bool_]:
        """Whether each instruction is a collective that runs beside the main stream."""
        collective = [isinstance(op, Transfer) and op.is_collective for op in self.ops]
        return np.asarray(np.array(collective, bool)[self.op] & ~self.on_main)

    @cached_property
    def collectives_before(self) -> Ints:
        """The number of collectives that may start before each main-stream instruction ends."""
        needed_by = self.needed_by
        counts = self.beside[needed_by] & self.on_main[self.needs]
        follows = np.full(len(self), -1)
        np.maximum.at(follows, needed_by[counts], self.needs[counts])
        return np.sort(follows[self.beside]).searchsorted(np.arange(len(self)))

    @cached_property
    def block_uses(self) -> list[Ints]:
        """The instructions that run each of `blocks`."""
        uses = np.flatnonzero(self.kind == BLOCK)
        uses = uses[np.argsort(self.block[uses], kind="stable")]
        return np.split(uses, np.bincount(self.block[uses]).cumsum())[:-1]

    @cached_property
    def memory(self) -> MemoryChanges:
        workspace = [op.workspace_bytes if isinstance(op, Compute) else 0 for op in self.ops]
        check_bytes(max([0, *workspace, *(max(op.takes + op.frees) for op in self.ops)]))
        changes = np.array([(op.takes, op.frees) for op in self.ops], np.int64)
        changes = changes.reshape(-1, 2, len(Memory._fields))
        workspace_bytes = np.array(workspace, np.int64)
        changes[:, :, Memory._fields.index("buffers")] += workspace_bytes[:, None]
        return MemoryChanges(changes[:, 0], changes[:, 1], workspace_bytes)

    @cached_property
    def labels(self) -> Labels:
        steps: dict[ScheduleItem, int] = {}
        rows = [
            (
                steps.setdefault(step, len(steps)) if step else -1,
                PHASES.index(phase),
                -1 if layer is None else layer,
            )
            for _, _, step, phase, layer, *_ in self.instructions
        ]
        return Labels(list(steps), *np.array(rows, np.int64).reshape(-1, 3).T)


def check_bytes(size_bytes: float) -> None:
    """Refuses an amount of memory that is too large to add up in 64 bits."""
    if size_bytes > _MAX_BYTES:
        cause = "a GPU would hold over 100 PB, which is the limit of what is counted"
        raise refuse("", cause, "check the model's sizes and batch.micro")


def split(values: Ints, starts: Ints) -> list[list[int]]:
    """The lists `values[starts[i] : starts[i + 1]]`."""
    flat = values.tolist()
    return [flat[start:stop] for start, stop in pairwise(starts.tolist())]


class Lowering:
    """Lowers under one cost model. Each distinct op, block and program is priced once."""

    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._op_s, self._launch_s = cache(cost_model.op_s), cache(cost_model.launch_s)
        self._is_launched, self._lowered = cache(cost_model.is_launched), cache(self._lower)
        self.of: Callable[[Program | Block], Lowered] = cache(self._lower_whole)

    def _lower_whole(self, source: Program | Block) -> Lowered:
        """The host takes time over all of a program's blocks or none, however they are cut."""
        ops = [source] if isinstance(source, Block) else map(itemgetter(0), source.instructions)
        blocks = (op for op in dict.fromkeys(ops) if isinstance(op, Block))
        return self._lowered(source, any(map(self._is_launched, blocks)))

    def _lower(self, source: Program | Block, has_host: bool) -> Lowered:
        instructions = source.instructions
        every = list(map(itemgetter(0), instructions))
        numbers = {op: number for number, op in enumerate(dict.fromkeys(every))}
        op = np.fromiter(map(numbers.__getitem__, every), np.int64, len(every))
        streams = {MAIN: 0}
        endpoints: dict[Endpoint, int] = {}
        blocks: list[Lowered] = []
        free = self._cost_model.free_sms(source) if isinstance(source, Block) else 1.0
        rows = []
        for each in numbers:
            stream = streams.setdefault(each.stream, len(streams))
            if isinstance(each, Compute):
                activity = HOST_WORK if each.purpose == "host" else ACTIVITIES.index(each.purpose)
                time_ns = min(to_ns(self._op_s(each) / free), _MAX_NS)
                rows.append((COMPUTE, stream, activity, time_ns, -1, -1))
            elif isinstance(each, Transfer):
                number = endpoints.setdefault((each.role, each.receives), len(endpoints))
                rows.append((TRANSFER, stream, ACTIVITIES.index(each.activity), 0, number, -1))
            elif isinstance(each, Block):
                rows.append((BLOCK, stream, -1, 0, -1, len(blocks)))
                blocks.append(self._lowered(each, has_host))
            else:
                rows.append((MARKER, stream, -1, 0, -1, -1))
        table = np.array(rows, np.int64).reshape(-1, 6).T.take(op, axis=1)
        kind, stream_of, activity_of, duration_ns, endpoint, block = table
        # Transfers of one communicator run in turn, whichever streams they are on.
        implied = [_previous(stream_of), _previous(endpoint)]
        launches = sync_ns = None
        if has_host and isinstance(source, Block):
            launches = self._launches(list(numbers), op, duration_ns)
        elif has_host and isinstance(source, Program):
            handovers_ns = [self._handover_ns(each) for each in numbers if isinstance(each, Block)]
            step_ns = to_ns(self._cost_model.software.step_s)
            sync_ns = syncs_of(source, block, handovers_ns, step_ns)
        elif isinstance(source, Program) and source.launch_s:
            launches = stated_launches(source, duration_ns)
        if launches:
            implied.append(launches.anchor[:-1])
        return Lowered(
            instructions,
            tuple(numbers),
            tuple(endpoints),
            tuple(blocks),
            op,
            kind,
            stream_of == 0,
            activity_of,
            duration_ns,
            endpoint,
            block,
            *_needs(instructions, implied),
            launches,
            sync_ns,
        )

    def _launches(self, ops: list[Op], op: Ints, duration_ns: Ints) -> Launches:
        most_ns = _MAX_NS // len(op)
        launch_ns = np.array([min(to_ns(self._launch_s(each)), most_ns) for each in ops], np.int64)
        syncs = np.array([each.syncs_host for each in ops])
        return launches_of(launch_ns[op], duration_ns, syncs[op])

    def _handover_ns(self, block: Block) -> int:
        return to_ns(self._cost_model.software.handover_s) if block.follows_transfer else NO_SYNC


def _previous(queue: Ints) -> Ints:
    """Return each instruction's predecessor in its queue, or -1. Queue -1 means no queue."""
    order = queue.argsort(kind="stable")
    ordered, previous = queue[order], np.full(len(queue), -1)
    follows = (ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)
    previous[order[1:][follows]] = order[:-1][follows]
    return previous


def _needs(instructions: Sequence[Instruction], implied: Sequence[Ints]) -> tuple[Ints, Ints]:
    """List what each instruction waits for: its `after`, and its entries in `implied`."""
    named = list(map(itemgetter(1), instructions))
    needs = np.fromiter(chain.from_iterable(named), np.int64)
    owners = np.arange(len(named)).repeat(np.fromiter(map(len, named), np.int64, len(named)))
    for need in implied:
        is_new = need >= 0
        is_new[owners[needs == need[owners]]] = False
        needs = np.concatenate([needs, need[is_new]])
        owners = np.concatenate([owners, is_new.nonzero()[0]])
    order = owners.argsort(kind="stable")
    return owners[order].searchsorted(np.arange(len(named) + 1)), needs[order]
