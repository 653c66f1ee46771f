"""One rank's program: its pipeline order, with the ops of the policies put between the passes."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from schedules.build.blocks import Blocks
from schedules.build.p2p import Key, P2PPlan, key_of
from schedules.ops import MAIN, Block, InstructionList, Program
from schedules.parts import OpSequence
from schedules.pipelines.actions import Action
from schedules.policies.buckets import bucketed
from schedules.policies.fsdp import sharded
from schedules.policies.model_state import offloads_gradients, resident
from schedules.policies.offload import offloaded
from schedules.policies.passing_gradients import passing_gradients
from schedules.policies.rank_schedule import START, AsyncOp, RankSchedule
from schedules.policies.step_end import step_end


def program(
    schedule: RankSchedule,
    p2p: P2PPlan,
    blocks: Blocks,
    holders: Mapping[int, Sequence[int]],
    steps: int,
    by_layer: bool = False,
) -> Program:
    """One rank's ops for this many steps. `holders` has the pipeline ranks of each stage.

    With `by_layer`, each layer's pass is a block. Those repeat even if microbatches differ.
    """
    job = schedule.job
    async_ops: list[AsyncOp] = []
    is_replicated = job.mesh.replicas(False) > 1 or job.mesh.replicas(True) > 1
    if is_replicated or offloads_gradients(job) or "parameters" in job.offload:
        async_ops += sharded(schedule) if job.gathers_weights else bucketed(schedule)
    async_ops += offloaded(schedule)
    passing = passing_gradients(schedule)
    async_ops += passing.async_ops
    writer = _Writer(schedule, p2p, blocks, async_ops, by_layer)
    ending = step_end(schedule, holders, passing)
    step_ends = [writer.write_step(ending) for _ in range(steps)]
    return Program(tuple(writer.instructions), resident(job, schedule.weights()), tuple(step_ends))


class _Writer(InstructionList):
    def __init__(
        self,
        schedule: RankSchedule,
        p2p: P2PPlan,
        blocks: Blocks,
        async_ops: list[AsyncOp],
        by_layer: bool,
    ) -> None:
        super().__init__()
        self._schedule, self._p2p, self._blocks = schedule, p2p, blocks
        self._async_ops: dict[int, list[AsyncOp]] = defaultdict(list)
        for async_op in async_ops:
            self._async_ops[async_op.after].append(async_op)
        # A pass is cut into blocks only where a policy's op starts or is needed.
        needed = {async_op.before for async_op in async_ops if async_op.before is not None}
        self._cuts = sorted({async_op.after + 1 for async_op in async_ops} | needed)
        self._cuts = list(range(schedule.end + 1)) if by_layer else self._cuts
        self._block = cache(self._build_block)
        first_alike: dict[int, int] = {}  # microbatches of one shape share their blocks
        self._alike = [first_alike.setdefault(id(t), n) for n, t in enumerate(schedule.tables)]
        self._waits: dict[int, list[int]] = defaultdict(list)  # by the slot that waits
        self._received: dict[Key, int] = {}

    def write_step(self, ending: OpSequence) -> int:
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
                    block, base = self._block(kind, stage, alike, start - first, stop - first)
                else:
                    layer_passes = [v for a in actions for v in schedule.layer_passes(a)]
                    block, base = self._blocks.paired(tuple(layer_passes)), 0
                self.add(block, waits + self._waits.pop(start, []), step, "", base)
                if stop == end:
                    self._send(actions, end if blocking else None)
                if stop - 1 in self._async_ops:
                    self._write_async_ops(stop - 1)
                start, waits = stop, []
        waits = self._waits.pop(schedule.end, [])
        for ops in ending:
            start_after = (*waits, *self.here())
            issued = [(op, self.add(op, start_after)) for op in ops]
            waits = [i for op, i in issued if op.stream not in (MAIN, "shared")] or waits
        return len(self.instructions)

    def _build_block(
        self, kind: str, stage: int, microbatch: int, start: int, stop: int
    ) -> tuple[Block, int]:
        follows_transfer = self._schedule.job.mesh.pp > 1 and kind != "W" and not start
        return self._blocks.alone(
            self._schedule.layer_passes(Action(kind, stage, microbatch))[start:stop],
            follows_transfer,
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

    def _write_async_ops(self, slot: int) -> None:
        for op, _, before, chained in self._async_ops.get(slot, ()):
            after = () if op.stream == MAIN else self._last_main
            index = self.add(op, (*after, len(self.instructions) - 1) if chained else after)
            if before is not None:
                self._waits[before].append(index)
