"""A rank's memory over time, from what its ops take and free."""

from typing import NamedTuple

import numpy as np

from schedules.ops import Memory
from simulator.engine.lower import check_bytes
from simulator.outcome.timeline import Timeline
from topologies.network import Ints

RUNTIME_BYTES = 1.3e9  # the CUDA context and NCCL's buffers
XLA_RUNTIME_BYTES = 2**28  # a TPU v5e's 16 GiB leave 15.75 for a program
ALLOCATOR_SLACK = 0.06  # the share of a GPU's memory that is reserved but cannot be allocated


class MemoryCurve(NamedTuple):
    """A rank's memory as steps over time."""

    time_ns: Ints
    held_bytes: Ints  # from each time on, a column for each category

    @property
    def peak_index(self) -> int:
        return int(self.held_bytes.sum(axis=1).argmax())

    @property
    def peak(self) -> Memory:
        return Memory(*self.held_bytes[self.peak_index].tolist())


def memory_curve(timeline: Timeline, resident: Memory) -> MemoryCurve:
    """What the rank holds after each op that takes or frees memory."""
    changes, events, times_ns = _events(timeline, resident)
    held = np.vstack([np.array(resident, np.int64), changes[events]]).cumsum(axis=0)
    return MemoryCurve(np.concatenate([[0], times_ns]), held)


def peak_memory(timeline: Timeline, resident: Memory) -> Memory:
    """The peak of `memory_curve`, without the memory that the whole curve takes."""
    changes, events, _ = _events(timeline, resident)
    totals = np.append(0, changes.sum(axis=1)[events]).cumsum()
    counts = np.bincount(events[: totals.argmax()], minlength=len(changes))
    peak = Memory(*(resident + counts @ changes).tolist())
    check_bytes(max(peak))
    return peak


def _events(timeline: Timeline, resident: Memory) -> tuple[Ints, Ints, Ints]:
    """The distinct changes in bytes; then, in order of time, which one happens and when."""
    check_bytes(max(resident))
    takes, frees, _ = timeline.expansion.memory
    changes = np.stack([takes, -frees], axis=1).reshape(-1, len(resident))
    # Each op is two events. Those of one instant keep their order in the program.
    event = np.flatnonzero(changes.any(axis=1).reshape(-1, 2)[timeline.op])
    entry, is_end = event >> 1, event & 1
    times_ns = np.where(is_end, timeline.end_ns[entry], timeline.posted_ns[entry])
    order = np.argsort(times_ns, kind="stable")
    return changes, (2 * timeline.op[entry] + is_end)[order], times_ns[order]
