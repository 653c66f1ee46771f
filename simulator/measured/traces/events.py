"""Gathers the events of one file that matter, in compact columns, and makes a `RankTrace`."""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulator.measured.traces.file import refusal
from simulator.measured.traces.labels import COLLECTIVE, Collective, Label, described, label_of
from simulator.measured.traces.rank_trace import UNKNOWN, RankTrace, Step
from topologies.network import Floats, Ints

_ON_GPU = {"kernel": "kernel", "gpu_memcpy": "copy", "gpu_memset": "copy"}
_ON_GPU |= {"Kernel": "kernel", "Memcpy": "copy", "Memset": "copy"}  # before PyTorch 1.13
_CALLS = ("cuda_runtime", "cuda_driver", "Runtime")
_ON_HOST = ("user_annotation", "cpu_op", "Operator")
_SYNCS = re.compile(r"Synchronize$|^(cuda|hip)Memcpy(WithStream)?$")
_LONG_CALL_NS = 50_000  # some ten times a launch
_STEP = "ProfilerStep#"
_MOST_US = 1e12  # eleven days
SIMULATED_STEPS = "simulated steps"  # the name of an instant event in the traces that we write


class Events:
    """A collector of one file's events, which may come in any order."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._labels: dict[Label, int] = {}
        self._lanes: dict[tuple[Any, Any], int] = {}  # streams and threads
        self._work = array("d")  # start, duration, wait, label, stream, correlation
        self._calls = array("d")  # start, duration, thread, correlation, whether it synchronises
        self._steps: list[tuple[float, float, str]] = []
        self._described: dict[int, list[tuple[float, float, Collective]]] = defaultdict(list)
        self._simulated: tuple[float, float, int] | None = None

    def take(self, event: Any) -> None:
        """Keep what is needed of one event."""
        try:
            self._take(event, event.get("cat"), event.get("args") or {})
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            cause = "has an event with a missing or malformed name, time or argument"
            raise refusal(self._file, cause) from None

    def _take(self, event: Mapping[str, Any], category: Any, args: Mapping[str, Any]) -> None:
        if category in _ON_GPU and (event["ph"] == "X" or "waited_us" in args):
            label = label_of(_ON_GPU[category], event["name"], args)
            number = self._labels.setdefault(label, len(self._labels))
            times = float(event["ts"]), float(event.get("dur", 0)), args.get("waited_us", UNKNOWN)
            correlation = args.get("correlation", args.get("op", UNKNOWN))
            self._work.extend((*times, number, self._lane(event), correlation))
        elif event.get("name") == SIMULATED_STEPS:
            self._simulated = float(event["ts"]), float(args["dur"]), int(args["steps"])
        elif event.get("ph") != "X":
            return
        elif category in _CALLS:
            call = (
                self._lane(event),
                args.get("correlation", -2),
                bool(_SYNCS.search(event["name"])),
            )
            self._calls.extend((float(event["ts"]), float(event["dur"]), *call))
        elif category in _ON_HOST:
            name, start_us = event["name"], float(event["ts"])
            if name.startswith(_STEP):
                self._steps.append((start_us, start_us + float(event["dur"]), name[len(_STEP) :]))
            elif name.startswith("nccl:") or args.get("Collective name", "wait") != "wait":
                span = start_us, start_us + float(event["dur"]), described(name, args)
                self._described[self._lane(event)].append(span)

    def _lane(self, event: Mapping[str, Any]) -> int:
        return self._lanes.setdefault((event.get("pid"), event.get("tid")), len(self._lanes))

    def trace(self, distributed: Mapping[str, Any]) -> RankTrace:
        """The rank's trace, given its file's `distributedInfo`."""
        if not self._work:
            fix = "profile with ProfilerActivity.CUDA; for a simulated run, give its traces/ folder"
            raise refusal(self._file, "has no GPU kernels", fix)
        work = np.frombuffer(self._work).reshape(-1, 6)
        calls = np.frombuffer(self._calls).reshape(-1, 5)
        calls = calls[np.argsort(calls[:, 3], kind="stable")]
        posted_us = work[:, 0] - np.maximum(work[:, 2], 0)
        order = np.lexsort((work[:, 5], work[:, 1], posted_us))
        firsts_us = [posted_us.min(), *np.sort(calls[:, 0])[:1], *(s[0] for s in self._steps)]
        origin_us = float(min(firsts_us + list(self._simulated or ())[:1]))

        def ns(times_us: Any, since_us: float = origin_us) -> Ints:
            relative_us = np.asarray(times_us, float) - since_us
            if not ((relative_us >= 0) & (relative_us < _MOST_US)).all():
                raise refusal(self._file, "has negative durations, or times that are days apart")
            return np.asarray(np.rint(relative_us * 1000), np.int64)

        duration_ns = ns(work[order, 1], 0)
        start_ns, end_ns = ns(posted_us[order]), ns(work[order, 0]) + duration_ns
        call = _calls_of(work[order, 5], calls[:, 3])
        launch_ns = np.append(ns(calls[:, 0]), UNKNOWN)[call]
        label = self._described_labels(work[order, 3].astype(np.int64), call, calls)
        calls_ns = np.column_stack([ns(calls[:, 0]), ns(calls[:, 0]) + ns(calls[:, 1], 0)])
        notes, count = self._notes(work[:, 4]), None
        if (call == UNKNOWN).all():
            first_us, span_us, count = self._simulated or (origin_us, end_ns.max() / 1000, 1)
            first_ns, last_ns = ns([first_us, first_us + span_us]).tolist()
            steps, step = [Step("all", first_ns, last_ns, 0)], np.where(end_ns > first_ns, 0, -1)
            if not self._simulated:
                notes.append("It has no launch calls, so all of it counts as one step.")
        else:
            spans = [(int(ns(a)), int(ns(b)), name) for a, b, name in sorted(self._steps)]
            if not spans:
                notes.append("It has no ProfilerStep, so all of it counts as one step.")
                used = calls_ns[call[call != UNKNOWN]]
                spans = [(int(used[:, 0].min()), int(used[:, 1].max()) + 1, "all")]
            steps, step = _steps_of(spans, launch_ns, start_ns, end_ns)
        if not steps or steps[-1].end_ns <= steps[0].start_ns:
            raise refusal(self._file, "has no step that launches any work", "profile a whole step")
        rank, world_size = (_count(distributed.get(key)) for key in ("rank", "world_size"))
        return RankTrace(
            self._file,
            rank,
            world_size,
            origin_us,
            list(self._labels),
            label,
            work[order, 4].astype(np.int64),
            start_ns,
            end_ns,
            launch_ns,
            work[order, 5].astype(np.int64),
            np.where(work[order, 2] >= 0, duration_ns, UNKNOWN),
            step,
            steps,
            len(steps) if count is None else count,
            _waits_ns(calls_ns, calls[:, 4] > 0, end_ns),
            notes,
        )

    def _notes(self, lanes: Floats) -> list[str]:
        used = set(np.unique(lanes).tolist())
        devices = {device for (device, _), lane in self._lanes.items() if lane in used}
        return [f"It has work on {len(devices)} GPUs, which count as one."] * (len(devices) > 1)

    def _described_labels(self, label: Ints, call: Ints, calls: Floats) -> Ints:
        """Older kernels carry no description. The operator round their launch call does."""
        labels = list(self._labels)
        bare = [
            x.work == COLLECTIVE and not (x.collective and x.collective.size_bytes) for x in labels
        ]
        for spans in self._described.values():
            spans.sort(key=lambda span: span[0])
        for index in np.flatnonzero(np.array(bare)[label] & (call != UNKNOWN)).tolist():
            time_us, _, thread = calls[call[index], :3]
            spans = self._described[int(thread)]
            place = bisect_right(spans, time_us, key=lambda span: span[0])
            around = [each for _, end, each in spans[max(place - 2, 0) : place] if end >= time_us]
            if around:
                fullest = max(around, key=lambda each: each.group_size or 0)
                new = labels[label[index]]._replace(collective=fullest)
                label[index] = self._labels.setdefault(new, len(self._labels))
        return label


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _calls_of(correlations: Floats, known: Floats) -> Ints:
    """The place of each piece of work's launch call among the sorted `known`, or UNKNOWN."""
    place = known.searchsorted(correlations)
    return np.where(np.append(known, np.nan)[place] == correlations, place, UNKNOWN)


def _waits_ns(calls_ns: Ints, synchronises: NDArray[np.bool_], end_ns: Ints) -> Ints:
    """The calls that waited for the GPU, in order.

    A copy to pageable memory does, and so does a launch into a full queue. Such a call is long, and
    returns just after some work has ended.
    """
    ends_ns = np.sort(end_ns)
    after_ns = calls_ns[:, 1] - ends_ns[ends_ns.searchsorted(calls_ns[:, 1], "right") - 1]
    is_long = calls_ns[:, 1] - calls_ns[:, 0] > _LONG_CALL_NS
    waits_ns = calls_ns[synchronises | (is_long & (after_ns >= 0) & (after_ns < _LONG_CALL_NS))]
    return waits_ns[waits_ns[:, 0].argsort()]


def _steps_of(
    spans: list[tuple[int, int, str]], launch_ns: Ints, start_ns: Ints, end_ns: Ints
) -> tuple[list[Step], Ints]:
    """The steps that launch any work, from their spans on the host; and each entry's step."""
    steps: list[Step] = []
    step, order = np.full(len(launch_ns), UNKNOWN), launch_ns.argsort(kind="stable")
    ordered_ns = launch_ns[order]
    for host_start_ns, host_end_ns, name in spans:
        own = order[slice(*ordered_ns.searchsorted([host_start_ns, host_end_ns]))]
        if not len(own):
            continue
        if steps:
            free_ns = steps[-1].end_ns
        else:  # the GPU may still be busy with what was launched before the recording began
            is_orphan = launch_ns == UNKNOWN
            earlier = np.where(is_orphan, start_ns < start_ns[own].min(), launch_ns < host_start_ns)
            free_ns = int(end_ns[earlier].max(initial=0))
        first_ns = max(host_start_ns, free_ns)
        last_ns = max(host_end_ns, int(end_ns[own].max()), first_ns)
        step[own] = len(steps)
        steps.append(Step(name[:20], first_ns, last_ns, host_end_ns))
    return steps, step
