"""Writes a rank's pipeline order, with the ops of the policies put between the passes."""

from collections import defaultdict
from functools import cache
from itertools import chain

from schedules.build.laid_out import Share
from schedules.build.p2p import Key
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
        cuts = {async_op.after + 1 for async_op in async_ops}.union(needed, schedule.starts)
        every = range(1, schedule.end + 1)
        self._cuts = every if share.by_layer else sorted(filter(every.__contains__, cuts))
        self._block, self._pair = cache(self._build_block), cache(self._build_pair)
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
        add, alike, waiting = self._out.add, self._alike, self._waits
        self._write_async_ops(START)
        stops = iter(cuts)
        for step, first, end in zip(schedule.order, schedule.starts, schedule.starts[1:]):
            actions, waits = step.actions, []
            for kind, stage, microbatch in actions:
                if kind != "W" and (key := (kind == "F", stage, microbatch)) in p2p.sender:
                    waits.append(self._receive(key))
            start = first
            while start < end:
                stop = next(stops)
                if len(actions) == 1:
                    blocks, base = self._block(
                        kind, stage, alike[microbatch], start - first, stop - first
                    )
                else:
                    blocks, base = self._pair(*[(k, s, alike[m]) for k, s, m in actions]), 0
                if start in waiting:
                    waits += waiting.pop(start)
                for block in blocks:
                    add(block, waits, step, "", base)
                    waits = []
                for action in actions if stop == end else ():
                    if message := p2p.sent.get(action):
                        sent = add(message.send, self._out.here(), action)
                        if blocking:
                            waiting[end].append(sent)
                if stop - 1 in self._async_ops:
                    self._write_async_ops(stop - 1)
                start = stop
        return waiting.pop(schedule.end, [])

    def _build_pair(self, *actions: tuple[str, int, int]) -> tuple[Block, ...]:
        passes = (self._schedule.layer_passes(Action(*action)) for action in actions)
        return (self._blocks.paired(tuple(chain(*passes))),)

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

    def _write_async_ops(self, slot: int) -> None:
        for op, _, before, chained in self._async_ops.get(slot, ()):
            after = () if op.stream == MAIN else self._out.here()
            index = self._out.add(
                op, (*after, len(self._out.instructions) - 1) if chained else after
            )
            if before is not None:
                self._waits[before].append(index)
