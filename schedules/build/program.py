"""Writes a rank's pipeline order, with the ops of the policies put between the passes."""

from bisect import bisect_left
from collections import defaultdict
from functools import cache

from schedules.build.laid_out import Share
from schedules.build.p2p import Key, key_of
from schedules.ops import MAIN, Block, InstructionList
from schedules.pipelines.actions import Action
from schedules.policies.rank_schedule import START, AsyncOp


class PassWriter:
    """Adds one rank's passes to its program, once for each step that runs them."""

    def __init__(self, out: InstructionList, share: Share, async_ops: list[AsyncOp]) -> None:
        schedule = share.schedule
        self._out, self._schedule, self._p2p, self._blocks = out, schedule, share.p2p, share.blocks
        self._async_ops: dict[int, list[AsyncOp]] = defaultdict(list)
        for async_op in async_ops:
            self._async_ops[async_op.after].append(async_op)
        # A pass is cut into blocks only where a policy's op starts or is needed.
        needed = {async_op.before for async_op in async_ops if async_op.before is not None}
        cuts = {async_op.after + 1 for async_op in async_ops} | needed
        self._cuts = sorted(range(schedule.end + 1) if share.by_layer else cuts)
        self._block = cache(self._build_block)
        first_alike: dict[int, int] = {}  # microbatches of one shape share their blocks
        self._alike = [first_alike.setdefault(id(t), n) for n, t in enumerate(schedule.tables)]
        self._waits: dict[int, list[int]] = defaultdict(list)  # by the slot that waits
        self._received: dict[Key, int] = {}

    def write(self, waits: list[int]) -> list[int]:
        """The first pass follows `waits`. Returns what the next phase must wait for."""
        self._waits[0] += waits
        schedule, p2p, cuts = self._schedule, self._p2p, self._cuts
        self._inbox = {a: iter(queue) for (a, b), queue in p2p.queues.items() if b == schedule.rank}
        blocking = "pp" not in schedule.job.overlap
        self._write_async_ops(START)
        for step, first, end in zip(schedule.order, schedule.starts, schedule.starts[1:]):
            actions, waits = step.actions, []
            for action in actions:
                if (key := key_of(action)) in p2p.sender and action.kind != "W":
                    waits.append(self._receive(key))
            start = first
            for stop in (*cuts[bisect_left(cuts, first + 1) : bisect_left(cuts, end)], end):
                if isinstance(step, Action):
                    kind, stage, microbatch = step
                    alike = self._alike[microbatch]
                    blocks, base = self._block(kind, stage, alike, start - first, stop - first)
                else:
                    layer_passes = [v for a in actions for v in schedule.layer_passes(a)]
                    blocks, base = (self._blocks.paired(tuple(layer_passes)),), 0
                waits += self._waits.pop(start, ())
                for block in blocks:
                    self._out.add(block, waits, step, "", base)
                    waits = []
                if stop == end:
                    self._send(actions, end if blocking else None)
                if stop - 1 in self._async_ops:
                    self._write_async_ops(stop - 1)
                start = stop
        return self._waits.pop(schedule.end, [])

    def _build_block(
        self, kind: str, stage: int, microbatch: int, start: int, stop: int
    ) -> tuple[tuple[Block, ...], int]:
        follows_transfer = self._schedule.job.mesh.pp > 1 and kind != "W" and not start
        return self._blocks.pieces(
            self._schedule.layer_passes(Action(kind, stage, microbatch))[start:stop],
            follows_transfer,
        )

    def _receive(self, key: Key) -> int:
        """Receives are posted early and in the sender's order, so a valid order cannot deadlock."""
        while key not in self._received:
            message = next(self._inbox[self._p2p.sender[key]])
            self._received[message.key] = self._out.add(message.receive, (), message.source)
        return self._received.pop(key)

    def _send(self, actions: tuple[Action, ...], blocked_slot: int | None) -> None:
        for action in actions:
            if message := self._p2p.sent.get(action):
                index = self._out.add(message.send, self._out.here(), action)
                if blocked_slot is not None:
                    self._waits[blocked_slot].append(index)

    def _write_async_ops(self, slot: int) -> None:
        for op, _, before, chained in self._async_ops.get(slot, ()):
            after = () if op.stream == MAIN else self._out.here()
            index = self._out.add(
                op, (*after, len(self._out.instructions) - 1) if chained else after
            )
            if before is not None:
                self._waits[before].append(index)
