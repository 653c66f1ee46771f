"""One rank's program: its pipeline order, with the ops of the policies put between the passes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from schedules.build.blocks import Blocks
from schedules.build.p2p import Key, P2PPlan, key_of
from schedules.ops import MAIN, Block, InstructionList, Op, Program
from schedules.pipelines.actions import Action
from schedules.policies import optimizer
from schedules.policies.buckets import bucketed
from schedules.policies.fsdp import sharded
from schedules.policies.offload import offloaded
from schedules.policies.rank_schedule import START, AsyncOp, RankSchedule


def program(
    schedule: RankSchedule,
    p2p: P2PPlan,
    blocks: Blocks,
    holders: Mapping[int, Sequence[int]],
    steps: int,
) -> Program:
    job = schedule.job
    sides: list[AsyncOp] = []
    if job.mesh.replicas(False) > 1 or job.mesh.replicas(True) > 1:
        sides += sharded(schedule) if job.gathers_weights else bucketed(schedule)
    if "activations" in job.offload:
        sides += offloaded(schedule)
    writer = _Writer(schedule, p2p, blocks, sides)
    ending = optimizer.finish(schedule, holders)
    step_ends = [writer.write_step(ending) for _ in range(steps)]
    return Program(tuple(writer.instructions), optimizer.resident(schedule), tuple(step_ends))


class _Writer(InstructionList):
    def __init__(
        self, schedule: RankSchedule, p2p: P2PPlan, blocks: Blocks, sides: list[AsyncOp]
    ) -> None:
        super().__init__()
        self._schedule, self._p2p, self._blocks = schedule, p2p, blocks
        self._sides: dict[int, list[AsyncOp]] = defaultdict(list)
        for side in sides:
            self._sides[side.after].append(side)
        # A pass is cut into blocks only where a side op starts or is needed.
        needed = {side.before for side in sides if side.before is not None}
        self._cuts = sorted({side.after + 1 for side in sides} | needed)
        self._block = cache(self._build_block)
        self._waits: dict[int, list[int]] = defaultdict(list)  # by the slot that waits
        self._received: dict[Key, int] = {}

    def write_step(self, ending: list[list[Op]]) -> int:
        schedule, p2p, cuts = self._schedule, self._p2p, self._cuts
        self._inbox = {a: iter(queue) for (a, b), queue in p2p.queues.items() if b == schedule.rank}
        blocking = "pp" not in schedule.job.overlap
        self._write_sides(START)
        for step, first, end in zip(schedule.order, schedule.starts, schedule.starts[1:]):
            actions, waits = step.actions, []
            for action in actions:
                if (key := key_of(action)) in p2p.sender and action.kind != "W":
                    waits.append(self._receive(key))
            start = first
            for stop in (*cuts[bisect_left(cuts, first + 1) : bisect_left(cuts, end)], end):
                if isinstance(step, Action):
                    block, base = self._block(step.stage, step.kind, start - first, stop - first)
                else:
                    layer_passes = [
                        v for a in actions for v in schedule.layer_passes[a.stage, a.kind]
                    ]
                    block, base = self._blocks.paired(tuple(layer_passes)), 0
                self.add(block, waits + self._waits.pop(start, []), step, "", base)
                if stop == end:
                    self._send(actions, end if blocking else None)
                if stop - 1 in self._sides:
                    self._write_sides(stop - 1)
                start, waits = stop, []
        waits = self._waits.pop(schedule.end, [])
        for ops in ending:
            start_after = (*waits, *self.here())
            issued = [(op, self.add(op, start_after)) for op in ops]
            waits = [i for op, i in issued if op.stream not in (MAIN, "shared")] or waits
        return len(self.instructions)

    def _build_block(self, stage: int, kind: str, start: int, stop: int) -> tuple[Block, int]:
        follows_transfer = self._schedule.job.mesh.pp > 1 and kind != "W" and not start
        return self._blocks.alone(
            self._schedule.layer_passes[stage, kind][start:stop], follows_transfer
        )

    def _receive(self, key: Key) -> int:
        """Receives are posted early and in the sender's order, so a valid order cannot deadlock."""
        while key not in self._received:
            message = next(self._inbox[self._p2p.sender[key]])
            self._received[message.key] = self.add(message.receive, (), message.source)
        return self._received.pop(key)

    def _send(self, actions: tuple[Action, ...], blocked_slot: int | None) -> None:
        for action in actions:
            if message := self._p2p.sent.get(action):
                index = self.add(message.send, self.here(), action)
                if blocked_slot is not None:
                    self._waits[blocked_slot].append(index)

    def _write_sides(self, slot: int) -> None:
        for side in self._sides.get(slot, ()):
            after = () if side.op.stream == MAIN else self.here()
            index = self.add(
                side.op, (*after, len(self.instructions) - 1) if side.chained else after
            )
            if side.before is not None:
                self._waits[side.before].append(index)
