"""One rank's program: its pipeline order, with the ops of the policies put between the passes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from schedules.build.blocks import Blocks
from schedules.build.p2p import Key, Mail, key_of
from schedules.ops import MAIN, Block, Issues, Op, Program
from schedules.pipelines.actions import Action
from schedules.policies import optimizer
from schedules.policies.buckets import bucketed
from schedules.policies.fsdp import sharded
from schedules.policies.offload import offloaded
from schedules.policies.rank_schedule import START, Side, Walk


def program(
    walk: Walk, mail: Mail, blocks: Blocks, holders: Mapping[int, Sequence[int]], steps: int
) -> Program:
    job = walk.job
    sides: list[Side] = []
    if job.mesh.replicas(False) > 1 or job.mesh.replicas(True) > 1:
        sides += sharded(walk) if job.gathers_weights else bucketed(walk)
    if "activations" in job.offload:
        sides += offloaded(walk)
    writer = _Writer(walk, mail, blocks, sides)
    ending = optimizer.finish(walk, holders)
    step_ends = [writer.write_step(ending) for _ in range(steps)]
    return Program(tuple(writer.issues), optimizer.resident(walk), tuple(step_ends))


class _Writer(Issues):
    def __init__(self, walk: Walk, mail: Mail, blocks: Blocks, sides: list[Side]) -> None:
        super().__init__()
        self._walk, self._mail, self._blocks = walk, mail, blocks
        self._sides: dict[int, list[Side]] = defaultdict(list)
        for side in sides:
            self._sides[side.after].append(side)
        # A pass is cut into blocks only where a side op starts or is needed.
        needed = {side.before for side in sides if side.before is not None}
        self._cuts = sorted({side.after + 1 for side in sides} | needed)
        self._block = cache(self._build_block)
        self._waits: dict[int, list[int]] = defaultdict(list)  # by the slot that waits
        self._received: dict[Key, int] = {}

    def write_step(self, ending: list[list[Op]]) -> int:
        walk, mail, cuts = self._walk, self._mail, self._cuts
        self._inbox = {a: iter(queue) for (a, b), queue in mail.queues.items() if b == walk.rank}
        blocking = "pp" not in walk.job.overlap
        self._write_sides(START)
        for step, first, end in zip(walk.order, walk.starts, walk.starts[1:]):
            actions, waits = step.actions, []
            for action in actions:
                if (key := key_of(action)) in mail.sender and action.kind != "W":
                    waits.append(self._receive(key))
            start = first
            for stop in (*cuts[bisect_left(cuts, first + 1) : bisect_left(cuts, end)], end):
                if isinstance(step, Action):
                    block, base = self._block(step.stage, step.kind, start - first, stop - first)
                else:
                    visits = [v for a in actions for v in walk.visits[a.stage, a.kind]]
                    block, base = self._blocks.paired(tuple(visits)), 0
                self.add(block, waits + self._waits.pop(start, []), step, "", base)
                if stop == end:
                    self._send(actions, end if blocking else None)
                if stop - 1 in self._sides:
                    self._write_sides(stop - 1)
                start, waits = stop, []
        waits = self._waits.pop(walk.end, [])
        for ops in ending:
            start_after = (*waits, *self.here())
            issued = [(op, self.add(op, start_after)) for op in ops]
            waits = [i for op, i in issued if op.stream not in (MAIN, "shared")] or waits
        return len(self.issues)

    def _build_block(self, stage: int, kind: str, start: int, stop: int) -> tuple[Block, int]:
        follows_transfer = self._walk.job.mesh.pp > 1 and kind != "W" and not start
        return self._blocks.alone(self._walk.visits[stage, kind][start:stop], follows_transfer)

    def _receive(self, key: Key) -> int:
        """Receives are posted early and in the sender's order, so a valid order cannot deadlock."""
        while key not in self._received:
            message = next(self._inbox[self._mail.sender[key]])
            self._received[message.key] = self.add(message.receive, (), message.source)
        return self._received.pop(key)

    def _send(self, actions: tuple[Action, ...], blocked_slot: int | None) -> None:
        for action in actions:
            if message := self._mail.sent.get(action):
                index = self.add(message.send, self.here(), action)
                if blocked_slot is not None:
                    self._waits[blocked_slot].append(index)

    def _write_sides(self, slot: int) -> None:
        for side in self._sides.get(slot, ()):
            after = () if side.op.stream == MAIN else self.here()
            index = self.add(side.op, (*after, len(self.issues) - 1) if side.chained else after)
            if side.before is not None:
                self._waits[side.before].append(index)
