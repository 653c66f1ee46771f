"""What `clustersim trace` finds in a profiler trace."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from simulator.measured.traces.labels import KERNEL, KERNEL_KINDS
from simulator.measured.traces.matching import Match
from simulator.measured.traces.parts import PARTS
from simulator.measured.traces.run import TracedRun

_KERNELS_LISTED = 10
_OF_RANKS = ("step_time_s", "compute_s", "exposed_traffic_s", "exposed_copy_s", "idle_s")


def trace_summary(run: TracedRun) -> dict[str, Any]:
    """A traced run's figures. Times are of one step, and of the mean rank unless they say which."""
    return {
        "version": 1,
        "name": run.name,
        "status": "ok",
        "gpus": run.world_size or len(run.ranks),
        "world_size": run.world_size,
        "steps": max(trace.step_count for trace in run.traces) or 1,
        "step_time_s": run.step_time_s,
        "ranks": [
            {"rank": rank}
            | {key: getattr(figures, key) for key in _OF_RANKS}
            | {"breakdown_s": dict(figures.parts_s)}
            for rank, figures in zip(run.ranks, run.figures)
        ],
        "late_rank": None if run.late is None else run.ranks[run.late],
        "breakdown_s": {p: float(np.mean([x.parts_s[p] for x in run.figures])) for p in PARTS},
        "collectives": _collectives(run),
        "kernels": _kernels(run),
        "warnings": run.notes,
    }


def _collectives(run: TracedRun) -> list[dict[str, Any]]:
    """A row for each axis and kind, whether or not compute hid it."""
    alike: dict[tuple[str, str], list[Match]] = defaultdict(list)
    for match in run.matches:
        alike[match.collective.axis, match.collective.kind].append(match)
    rows = []
    for (axis, kind), matches in alike.items():
        totals = np.zeros(4)
        for match in matches:
            for place, entry in match.members:
                trace, size_bytes = run.traces[place], match.collective.size_bytes
                waiting_ns = trace.end_ns[entry] - trace.start_ns[entry] - match.transfer_ns
                size = np.nan if size_bytes is None else size_bytes
                each = 1, size, match.transfer_ns, waiting_ns
                totals += np.divide(each, (trace.step_count or 1) * len(run.traces))
        count, size_bytes, transfer_ns, waiting_ns = totals.tolist()
        rows.append(
            {
                "axis": axis,
                "kind": kind,
                "count": round(count, 6),
                "size_bytes": None if np.isnan(size_bytes) else round(size_bytes),
                "transfer_s": transfer_ns / 1e9,
                "waiting_s": waiting_ns / 1e9,
            }
        )
    return sorted(rows, key=lambda row: -row["transfer_s"] - row["waiting_s"])


def _kernels(run: TracedRun) -> list[dict[str, Any]]:
    """The kernels that take longest in all."""
    times_s: dict[tuple[str, str], float] = defaultdict(float)
    for trace in run.traces:
        for label, time_ns in zip(trace.labels, trace.label_ns()):
            if label.work == KERNEL and time_ns:
                kind = KERNEL_KINDS[int(np.argmax(label.shares))]
                times_s[label.name, kind] += trace.per_step_s(time_ns) / len(run.traces)
    longest = Counter(times_s).most_common(_KERNELS_LISTED)
    return [{"name": name, "kind": kind, "time_s": time_s} for (name, kind), time_s in longest]
