"""What a rank can do with its share of a job in one phase of a step."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from schedules.build.laid_out import Share
from schedules.build.program import PassWriter
from schedules.ops import MAIN, NOTHING, InstructionList, Memory
from schedules.parts import OpSequence, Weight
from schedules.policies import outer_step
from schedules.policies.buckets import bucketed
from schedules.policies.fsdp import sharded
from schedules.policies.host_state import host_state_bytes
from schedules.policies.model_state import offloads_gradients, resident
from schedules.policies.offload import most_offloaded_bytes, offloaded
from schedules.policies.passing_gradients import Passing, passing_gradients
from schedules.policies.rank_schedule import AsyncOp, PassTable
from schedules.policies.step_end import step_end
from schedules.training import Sync


class Work(NamedTuple):
    """A phase as one rank runs it."""

    # Adds the ops behind these instructions, and returns those that the next phase must wait for.
    write: Callable[[list[int]], list[int]]
    resident: Memory = NOTHING  # the model state that it needs
    host_bytes: int = 0  # the most that it keeps in host memory
    claimed_bytes: int = 0  # what a generator sets aside at once, beyond all that is resident


Mode = Callable[[InstructionList, Share], Work]


def train(out: InstructionList, share: Share, beside: Sequence[AsyncOp] = ()) -> Work:
    """The forwards and backwards of all microbatches, with the reduction of their gradients."""
    state, copies = share.by_weights(_trained_state), offloaded(share.schedule)
    async_ops = [*state.traffic, *copies, *share.by_weights(_passing).async_ops, *beside]
    on_host = state.host_bytes + most_offloaded_bytes(copies)
    return Work(PassWriter(out, share, async_ops).write, state.resident, on_host)


def update(out: InstructionList, share: Share) -> Work:
    """The last sums of the gradients that `train` made, and the optimizer's update."""
    return in_turn(out, share.by_weights(_step_end))


def forward_only(out: InstructionList, share: Share) -> Work:
    """The forwards of all microbatches, which need only the weights and what is in flight."""
    whole = share.schedule
    table_of = {id(table): _without_saving(table) for table in whole.tables}
    order = [action for _, action in whole.actions("F")]
    schedule = replace(whole, order=order, tables=[table_of[id(each)] for each in whole.tables])
    share = replace(share, schedule=schedule, p2p=share.p2p.forwards_only())
    state = share.by_weights(_frozen_state)
    return Work(PassWriter(out, share, state.traffic).write, state.resident, state.host_bytes)


def start_sync(sync: Sync, out: InstructionList, share: Share) -> Work:
    """Sends a fragment's progress to the other sites. Only `finish_sync` waits for it."""
    job, weights = share.schedule.job, share.schedule.weights()
    before = in_turn(out, outer_step.difference(job, sync, weights))
    transfers = outer_step.averaging(job, sync, weights)

    def write(waits: list[int]) -> list[int]:
        before.write(waits)
        for op in transfers:
            out.add(op, out.here())
        return []

    return Work(write)


def finish_sync(sync: Sync, out: InstructionList, share: Share) -> Work:
    """Waits for the fragment that is in flight, and applies it."""
    after = in_turn(
        out, outer_step.outer_update(share.schedule.job, sync, share.schedule.weights())
    )

    def write(waits: list[int]) -> list[int]:
        latest = reversed(range(len(out.instructions)))
        sent = (n for n in latest if out.instructions[n].op.stream == outer_step.STREAM)
        return after.write([*waits, *islice(sent, 1)])

    return Work(write)


def in_turn(out: InstructionList, sequence: OpSequence) -> Work:
    """Work that runs these ops one after another, as an update or a synchronisation does."""

    def write(waits: list[int]) -> list[int]:
        pending = waits
        for ops in sequence:
            start_after = (*waits, *out.here())
            issued = [(op, out.add(op, start_after)) for op in ops]
            pending = [index for op, index in issued if op.stream not in (MAIN, "shared")]
            waits = pending or waits
        return pending

    return Work(write)


class _State(NamedTuple):
    """The model state that a mode moves between replicas, and holds on the GPU and the host."""

    traffic: list[AsyncOp]
    resident: Memory
    host_bytes: int


def _trained_state(share: Share) -> _State:
    schedule, job, weights = share.schedule, share.schedule.job, share.schedule.weights()
    policy = sharded if job.gathers_weights else bucketed
    traffic = policy(schedule) if _moves_state(share) else []
    return _State(traffic, resident(job, weights), host_state_bytes(job, weights))


def _frozen_state(share: Share) -> _State:
    schedule, job, frozen = share.schedule, share.schedule.job, Counter[Weight]()
    for weight, count in schedule.weights().items():
        frozen[weight._replace(trained=False)] += count
    gathers = sharded(schedule) if job.gathers_weights and _moves_state(share) else []
    return _State(gathers, resident(job, frozen), host_state_bytes(job, frozen))


def _passing(share: Share) -> Passing:
    return passing_gradients(share.schedule)


def _step_end(share: Share) -> OpSequence:
    return step_end(share.schedule, share.holders, share.by_weights(_passing))


def _without_saving(table: PassTable) -> PassTable:
    """The table's forwards, with nothing saved, kept or checkpointed."""
    return {
        key: tuple(each._replace(saves=False, checkpoint=False, keeps=False) for each in passes)
        for key, passes in table.items()
        if key[1] == "F"
    }


def _moves_state(share: Share) -> bool:
    """Whether weights or gradients travel to other replicas, or to the host."""
    job = share.schedule.job
    is_replicated = job.mesh.replicas(False) > 1 or job.mesh.replicas(True) > 1
    return is_replicated or offloads_gradients(job) or "parameters" in job.offload
