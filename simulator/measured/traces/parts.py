"""Where a traced rank's time goes. Each instant of its steps is charged to one part."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schedules.ops import AXES
from simulator.measured.traces.labels import COLLECTIVE, COPY, KERNEL, KERNEL_KINDS
from simulator.measured.traces.rank_trace import TOLERANCE_NS, RankTrace
from topologies.network import Ints

Mask = NDArray[np.bool_]

TRANSFERS = tuple(f"{axis} transfer" for axis in AXES)
LAST_WAIT = "finished"  # a simulated rank that has no work left, while others still have
WAITS = (*(f"{axis} waiting" for axis in AXES), LAST_WAIT)
PARTS = (*KERNEL_KINDS, "copies", "host", *TRANSFERS, *WAITS)


class Figures(NamedTuple):
    """A rank's mean step. The four times after the first add up to it, and so do the parts."""

    step_time_s: float
    compute_s: float  # some kernel computes
    exposed_traffic_s: float  # only collectives run, if only to wait for their peers
    exposed_copy_s: float  # only copies and memsets run
    idle_s: float  # nothing runs
    parts_s: dict[str, float]  # by cause
    kernels_s: dict[str, float]  # the sums of the kernels' durations, by kind
    transfers_s: dict[str, float]  # the same of transfers, hidden or not, by axis


def figures_of(trace: RankTrace, transfer_ns: Ints) -> Figures:
    """A rank's figures, given how much of each collective's duration is its transfer."""
    windows_ns = np.array([step[1:3] for step in trace.steps])
    is_collective = trace.work == COLLECTIVE
    moving_ns = trace.end_ns[is_collective] - transfer_ns[is_collective]
    edges_ns = np.unique(
        np.concatenate([trace.start_ns, trace.end_ns, moving_ns, windows_ns.ravel()])
    )

    def covered(starts_ns: Ints, ends_ns: Ints) -> Mask:
        """Whether any of these spans covers the time from each edge to the next."""
        opened, closed = (
            np.bincount(edges_ns.searchsorted(each), minlength=len(edges_ns))
            for each in (starts_ns, ends_ns)
        )
        return np.asarray((opened - closed).cumsum()[:-1] > 0)

    def running(chosen: Mask) -> Mask:
        return covered(trace.start_ns[chosen], trace.end_ns[chosen])

    lengths_ns = np.diff(edges_ns) * covered(windows_ns[:, 0], windows_ns[:, 1])

    def time_s(mask: Mask) -> float:
        return trace.per_step_s(lengths_ns.sum(where=mask))

    computes, copies, talks = (running(trace.work == each) for each in (KERNEL, COPY, COLLECTIVE))
    idle = ~(computes | copies | talks)
    # In this order, the first that applies takes an instant.
    masks = {
        LAST_WAIT: (edges_ns[:-1] >= trace.end_ns.max()) & (not trace.has_launches),
        "host": idle | (covered(*_launch_gaps_ns(trace)) & ~copies),
        "copies": copies,
    }
    axis = np.array([AXES.index(x.collective.axis) if x.collective else -1 for x in trace.labels])
    of_axis = [axis[trace.label[is_collective]] == number for number in range(len(AXES))]
    ends_ns = trace.end_ns[is_collective]
    for names, starts_ns in ((TRANSFERS, moving_ns), (WAITS, trace.start_ns[is_collective])):
        masks |= {n: covered(starts_ns[m], ends_ns[m]) for n, m in zip(names, of_axis) if m.any()}
    kernels_ns = trace.label_ns() @ np.array([each.shares for each in trace.labels], float)
    shares = kernels_ns / (kernels_ns.sum() or 1)
    parts_s = dict.fromkeys(PARTS, 0.0)
    parts_s |= dict(zip(KERNEL_KINDS, (shares * time_s(computes)).tolist()))
    left = ~computes
    for name, mask in masks.items():
        parts_s[name], left = time_s(left & mask), left & ~mask
    return Figures(
        trace.step_time_s,
        time_s(computes),
        time_s(talks & ~computes),
        time_s(copies & ~computes & ~talks),
        time_s(idle),
        parts_s,
        dict(zip(KERNEL_KINDS, map(trace.per_step_s, kernels_ns))),
        {n: trace.per_step_s((ends_ns - moving_ns)[m].sum()) for n, m in zip(TRANSFERS, of_axis)},
    )


def _launch_gaps_ns(trace: RankTrace) -> tuple[Ints, Ints]:
    """The gap before each kernel, since anything on the GPU last ended.

    Nothing there released the kernel, so the host did, whatever collective was running meanwhile.
    """
    starts_ns, ends_ns = trace.start_ns[trace.work == KERNEL], np.sort(trace.end_ns)
    last = ends_ns.searchsorted(starts_ns + TOLERANCE_NS, "right") - 1
    is_gap = (last >= 0) & (ends_ns[last] < starts_ns)
    return ends_ns[last][is_gap], starts_ns[is_gap]
