"""A rank's memory over time, from what its ops take and free."""

from typing import NamedTuple

import numpy as np

from schedules.ops import Compute, Memory
from simulator.errors import refuse
from simulator.outcome.timeline import Timeline
from topologies.network import Ints

RUNTIME_BYTES = 1.3e9  # the CUDA context and NCCL's buffers
ALLOCATOR_SLACK = 0.06  # the share of a GPU's memory that is reserved but cannot be allocated
_MAX_BYTES = 10**17  # sums of a few such sizes still fit 64 bits


class MemoryCurve(NamedTuple):
    time_ns: Ints
    held_bytes: Ints  # from each time on, a column for each category

    @property
    def peak_index(self) -> int:
        return int(self.held_bytes.sum(axis=1).argmax())

    @property
    def peak(self) -> Memory:
        return Memory(*self.held_bytes[self.peak_index].tolist())


def memory_curve(timeline: Timeline, resident: Memory) -> MemoryCurve:
    workspace = [op.workspace_bytes if isinstance(op, Compute) else 0 for op in timeline.ops]
    _check(max([*resident, *workspace, *(max(op.takes + op.frees) for op in timeline.ops)]))
    changes = np.array([(op.takes, op.frees) for op in timeline.ops], np.int64)
    changes = changes.reshape(-1, 2, len(Memory._fields))
    changes[:, :, Memory._fields.index("buffers")] += np.array(workspace, np.int64)[:, None]
    changes[:, 1] *= -1
    changes = changes.reshape(-1, len(Memory._fields))
    # Each op is two events. Those of one instant keep their order in the program.
    events = np.stack([2 * timeline.op, 2 * timeline.op + 1], axis=1).ravel()
    times_ns = np.stack([timeline.posted_ns, timeline.end_ns], axis=1).ravel()
    matters = np.count_nonzero(changes, axis=1)[events] > 0
    events, times_ns = events[matters], times_ns[matters]
    order = np.argsort(times_ns, kind="stable")
    held = np.vstack([np.array(resident, np.int64), changes[events[order]]]).cumsum(axis=0)
    _check(held.max())
    return MemoryCurve(np.concatenate([[0], times_ns[order]]), held)


def _check(size_bytes: float) -> None:
    if size_bytes > _MAX_BYTES:
        cause = "a GPU would hold over 100 PB, which is the limit of what is counted"
        raise refuse("", cause, "check the model's sizes and batch.micro")
