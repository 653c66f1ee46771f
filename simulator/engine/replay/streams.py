"""The core of the replay: ops wait for their stream, transfers for their peers."""

from collections.abc import Callable

from schedules.ops import Transfer
from simulator.engine.host import ENTRY, NO_SYNC
from simulator.engine.rates import FULL_SPEED, gpu_speed
from simulator.engine.replay.clock import Clock, Work
from simulator.engine.replay.sharing import Contention, Sharing
from simulator.engine.replay.state import Code, ProgramState, RankState
from simulator.engine.system import Channel, TransferPlan, terms_of

Posting = tuple[ProgramState, int]


class Streams:
    """Runs programs. The hooks let a whole replay add fusing, faults and an end."""

    def __init__(self, contention: Contention, link_state: int) -> None:
        self.clock = Clock()
        self.on_block: Callable[[ProgramState, int], None] = self.expand
        self.on_stall: Callable[[int], None] = lambda flow_set: None
        self.on_step: Callable[[ProgramState], None] = lambda state: None
        self.on_end: Callable[[ProgramState], None] = lambda state: None
        self.step_ends: dict[ProgramState, int] = {}  # `on_step` is called when this op ends
        self.sharing = Sharing(
            self.clock, contention, link_state, lambda flow_set: self.on_stall(flow_set)
        )
        self.arrived: dict[Channel, list[Posting]] = {}
        self.unfused_ops = 0

    def begin(self, state: ProgramState, _: None = None) -> None:
        for index in state.code.roots:
            self._post(state, index)

    def expand(self, state: ProgramState, index: int) -> None:
        """Run a block op by op."""
        code = state.code.tasks[index]
        assert isinstance(code, Code)
        inner = ProgramState(code, state.rank, state, index)
        state.inner[index] = inner
        self.unfused_ops += inner.left
        self.begin(inner)

    def finish(self, state: ProgramState, index: int) -> None:
        state.end[index] = self.clock.now
        if self.step_ends and self.step_ends.get(state) == index:
            self.on_step(state)
        waiting = state.waiting
        for freed in state.code.dependents[index]:
            waiting[freed] -= 1
            if not waiting[freed]:
                self._post(state, freed)
        state.left -= 1
        if not state.left:
            if state.parent:
                self.finish(state.parent, state.index)
            else:
                self.on_end(state)

    def update_speed(self, rank: RankState) -> None:
        """Set the rank's speed after its health, or the SMs that its collectives hold, changed."""
        borrowed_sms = max(rank.borrowed, default=0)
        rank.speed = gpu_speed(rank.health, borrowed_sms, rank.representative.gpu.sms)
        if rank.computing:
            self.clock.set_rate(rank.computing, rank.speed)

    def _post(self, state: ProgramState, index: int) -> None:
        clock, code = self.clock, state.code
        now = clock.now
        if code.launches:
            anchor, offset_ns = code.launches[index]
            launched_ns = offset_ns + (state.rank.host_ns if anchor == ENTRY else state.end[anchor])
            if launched_ns > now:
                clock.at(launched_ns, self._post, state, index)
                return
        state.posted[index] = now
        task = code.tasks[index]
        if type(task) is int:
            state.start[index] = now
            state.rank.computing = work = Work(task * FULL_SPEED, self._computed, state, index)
            clock.set_rate(work, state.rank.speed)
        elif type(task) is tuple:
            channel = state.rank.representative.channels[task]
            arrived = self.arrived.setdefault(channel, [])
            arrived.append((state, index))
            if len(arrived) == len(channel.members):
                del self.arrived[channel]
                self._transfer(channel, arrived)
        else:
            state.start[index] = now
            if code.sync_ns:
                self._advance_host(state, index)
            self.on_block(state, index)

    def _advance_host(self, program: ProgramState, index: int) -> None:
        """Move the host's clock through the rank's last block, to the entry of this one."""
        rank, sync_ns = program.rank, program.code.sync_ns[index]
        if sync_ns != NO_SYNC:
            rank.host_ns = self.clock.now + sync_ns
        elif last := program.inner.get(rank.block):
            anchor, offset_ns = last.code.launches[-1]
            if anchor != ENTRY:
                rank.host_ns = last.end[anchor] + (0 if last.parent else program.start[rank.block])
            rank.host_ns += offset_ns
        rank.block = index

    def _computed(self, state: ProgramState, index: int) -> None:
        state.rank.computing = None
        self.finish(state, index)

    def _transfer(self, channel: Channel, members: list[Posting]) -> None:
        now = self.clock.now
        state, index = members[0]
        op = state.code.ops[index]
        assert isinstance(op, Transfer)
        for state, index in members:
            other = state.code.ops[index]
            if other is not op and isinstance(other, Transfer) and terms_of(other) > terms_of(op):
                op = other
        plan = channel.plans.get(op) or channel.plan(op)
        for state, index in members:
            state.start[index] = now
            if plan.sms and state.code.borrows_sms[index]:
                state.rank.borrowed.append(plan.sms)
                self.update_speed(state.rank)
        if plan.delay_ns or not plan.phases:
            self.clock.at(now + plan.delay_ns, self._advance, (op, plan, members), 0)
        else:
            self._advance((op, plan, members), 0)

    def _advance(self, transfer: tuple[Transfer, TransferPlan, list[Posting]], phase: int) -> None:
        op, plan, members = transfer
        if phase < len(plan.phases):
            self.sharing.start(plan.phases[phase], op.axis, self._advance, transfer, phase + 1)
            return
        for state, index in members if op.is_collective else ():
            if not state.code.on_main[index]:
                state.rank.collectives_done += state.parent is None
                if plan.sms and state.code.borrows_sms[index]:
                    state.rank.borrowed.remove(plan.sms)
                    self.update_speed(state.rank)
        for state, index in members:
            self.finish(state, index)
