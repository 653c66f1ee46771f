"""A trace's kernels and marks, as the work of each step."""

from bisect import bisect_right
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from schedules.ops import MAIN
from simulator.measured.recordings.edges import Launch, needs_of
from simulator.measured.recordings.groups import Groups
from simulator.measured.recordings.host import own_times_s
from simulator.measured.recordings.marks import Marks, Span
from simulator.measured.recordings.recording import Work
from simulator.measured.traces.labels import COLLECTIVE, KERNEL
from simulator.measured.traces.rank_trace import TOLERANCE_NS, UNKNOWN, RankTrace
from topologies.network import Floats

_QUEUED_US = 5  # a launch takes longer, so a shorter gap is the GPU's own


def real_steps(trace: RankTrace, marks: Marks, groups: Groups, sms: int) -> Iterator[list[Work]]:
    """The steps of a trace with launch calls."""
    names, main = _stream_names(trace)
    alone_s = _alone_s(trace, marks, names, sms)
    launches, work, steps = _launched(trace, marks, groups, names, alone_s)
    needs = needs_of(launches, marks, marks.streams.get(int(trace.correlation[main])))
    work = _with_standins_beside(_with_gaps(work, launches), launches)
    for number, step in enumerate(trace.steps):
        if own := [n for n, each in enumerate(steps) if each == number]:
            start_us = marks.step_starts_us.get(step.name, launches[own[0]].call.time_us)
            span_us = start_us, trace.origin_us + step.host_end_ns / 1000
            yield _with_host(
                [(n, launches[n], work[n], needs[n]) for n in own], span_us, trace, marks
            )


def _stream_names(trace: RankTrace) -> tuple[dict[int, str], int]:
    """Each stream's name, and an entry on the stream that computes most.

    Streams that multiply matrices, and carry no collective, all count as the main one.
    """
    durations_ns = (trace.end_ns - trace.start_ns) * (trace.work == KERNEL)
    main = int(np.bincount(trace.stream, durations_ns + 1e-3).argmax())
    is_heavy = np.array([sum(label.shares[:2]) > 0 for label in trace.labels])[trace.label]
    mains = {main} | set(trace.stream[is_heavy]) - set(trace.stream[trace.work == COLLECTIVE])
    others = [each for each in np.unique(trace.stream).tolist() if each not in mains]
    names = dict.fromkeys(mains, MAIN) | {s: f"stream {n}" for n, s in enumerate(others, 2)}
    return names, int(np.flatnonzero(trace.stream == main)[-1])


def _alone_s(trace: RankTrace, marks: Marks, names: dict[int, str], sms: int) -> Floats:
    """Each entry's time, without what NCCL's kernels took from it. The replay adds that again."""
    on_main = np.array([names[each] == MAIN for each in trace.stream.tolist()])
    start_ns, end_ns = trace.start_ns.copy(), trace.end_ns
    # Kernels that ran side by side are replayed in turn, so they share their common time.
    before_ns = np.append(0, np.maximum.accumulate(end_ns[on_main])[:-1])
    start_ns[on_main] = np.clip(before_ns, start_ns[on_main], end_ns[on_main])
    time_ns = (end_ns - start_ns).astype(float)
    held = np.zeros(len(time_ns))
    for entry in np.flatnonzero((trace.work == COLLECTIVE) & ~on_main).tolist() if sms else ():
        both_ns = np.minimum(end_ns, end_ns[entry]) - np.maximum(start_ns, start_ns[entry])
        share = min(marks.blocks.get(int(trace.correlation[entry]), 0) / sms, 0.5)
        held = np.maximum(held, share * both_ns)
    return np.asarray((time_ns - held * on_main) / 1e9)


def _launched(
    trace: RankTrace, marks: Marks, groups: Groups, names: dict[int, str], alone_s: Floats
) -> tuple[list[Launch], list[Work], list[int]]:
    """The steps' launches in order, with their work and steps. A stand-in's call makes only one."""
    launches: list[Launch] = []
    work: list[Work] = []
    steps: list[int] = []
    latest: Span | None = None
    entries = trace.launched(np.flatnonzero(trace.step != UNKNOWN))
    starts_us, ends_us = (
        trace.origin_us + x[entries] / 1000 for x in (trace.start_ns, trace.end_ns)
    )
    columns = (trace.correlation, trace.label, trace.stream, trace.step, alone_s)
    rows = zip(*(x[entries].tolist() for x in columns), starts_us.tolist(), ends_us.tolist())
    for correlation, number, lane, step, time_s, start_us, end_us in rows:
        call, label, stream = marks.calls[correlation], trace.labels[number], names[lane]
        launch = Launch(call, marks.streams.get(correlation), start_us, end_us)
        purpose = "optimizer" if marks.around("optimizer", call) else "compute"
        each = Work(label.name, stream, time_s, shares=label.shares, purpose=purpose)
        if span := marks.around("standin", call):
            if span is latest and launches[-1].standin_id is not None:
                launches[-1] = launches[-1]._replace(end_us=end_us)
                work[-1] = work[-1]._replace(time_s=work[-1].time_s + time_s)
                continue
            said, latest = marks.standin(span), span
            launch = launch._replace(standin_id=said["id"])
            collective = groups.of_standin(said, stream == MAIN)
            each = Work(said["kind"], stream, time_s * bool(collective), collective=collective)
        elif label.collective and (collective := groups.of_kernel(label, stream == MAIN)):
            each = Work(collective.kind, stream, collective=collective, purpose=purpose)
        elif (named := marks.around("stream", call)) and named.name[7:].isdecimal():
            continue
        launches.append(launch)
        work.append(each)
        steps.append(step)
    return launches, work, steps


def _with_gaps(work: list[Work], launches: list[Launch]) -> list[Work]:
    """Work that waited for something would have left the usual gap, had it been queued."""
    free_us: dict[Any, float] = {}
    gaps_us = []
    for launch in launches:
        gaps_us.append(max(launch.start_us - free_us.get(launch.stream, 0), 0))
        free_us[launch.stream] = launch.end_us
    usual_us = median([gap for gap in gaps_us if gap < _QUEUED_US] or [0])
    return [
        each._replace(gap_s=(gap if gap < _QUEUED_US else usual_us) / 1e6 * (not each.collective))
        for each, gap in zip(work, gaps_us)
    ]


def _with_standins_beside(work: list[Work], launches: list[Launch]) -> list[Work]:
    """Notes for how long each launch shared the GPU with the stand-in's copies."""
    start_us, end_us = np.array([(x.start_us, x.end_us) for x in launches]).reshape(-1, 2).T
    beside_us = np.zeros(len(work))
    for each, launch in zip(work, launches):
        if launch.standin_id is not None and each.stream != MAIN:
            both_us = np.minimum(end_us, launch.end_us) - np.maximum(start_us, launch.start_us)
            beside_us += both_us.clip(0, each.time_s * 1e6)
    return [
        each._replace(beside_standin_s=min(us / 1e6, each.time_s)) if us else each
        for each, us in zip(work, beside_us.tolist())
    ]


def _with_host(
    rows: list[tuple[int, Launch, Work, set[int]]],
    span_us: tuple[float, float],
    trace: RankTrace,
    marks: Marks,
) -> list[Work]:
    """A step's work, with the host's time before each, and the points at which it synchronises."""
    waits_us = [(a, b) for a, b in (trace.origin_us + trace.syncs_ns / 1000).tolist()]
    waits_us = [wait for wait in waits_us if span_us[0] <= wait[0] < span_us[1]]
    on_device_us = [c.time_us for c in marks.calls.values() if "DeviceSynchronize" in c.name]
    launches_us = [launch.call.time_us - 0.01 for _, launch, _, _ in rows]
    after: dict[int, list[tuple[float, float]]] = {}
    for wait in waits_us:
        after.setdefault(bisect_right(launches_us, wait[0]) - 1, []).append(wait)
    found: list[Work] = []
    times_us, places = [span_us[0]], dict[int, int]()
    last: dict[str, tuple[int, float]] = {}  # the place and the end of each stream's latest work
    for row, (number, launch, work, needs) in enumerate(rows):
        places[number] = len(found)
        last[work.stream] = len(found), launch.end_us
        found.append(work._replace(needs=tuple(sorted(places[n] for n in needs if n in places))))
        times_us.append(max(launch.call.time_us, times_us[-1]))
        for start_us, end_us in after.get(row, ()):
            # A wait for older work, as when the queue is full, does not leave the GPU idle.
            if MAIN in last and last[MAIN][1] <= end_us + TOLERANCE_NS / 1000:
                is_whole = any(abs(start_us - each) < 1 for each in on_device_us)
                awaited = tuple(place for place, _ in last.values() if is_whole)
                found.append(Work("synchronise", needs=awaited, syncs_host=True))
                times_us.append(max(start_us, times_us[-1]))
    found.append(Work("end of step"))
    own_s = own_times_s([*times_us, max(span_us[1], times_us[-1])], waits_us, marks.operators_us)
    return [work._replace(host_s=host_s) for work, host_s in zip(found, own_s)]


def simulated_steps(trace: RankTrace, marks: Marks, groups: Groups) -> Iterator[list[Work]]:
    """All the steps of a trace that we wrote, whose ops state their needs and their own times."""
    names = _stream_names(trace)[0]
    entries = np.flatnonzero(trace.step != UNKNOWN)
    found: list[Work] = []
    places: dict[int, int] = {}

    def known(numbers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(places[each] for each in numbers if each in places)

    for entry in entries[trace.correlation[entries].argsort()].tolist():
        label, stream = trace.labels[trace.label[entry]], names[trace.stream[entry]]
        needs, alone_s, host_s, synced = marks.stated[number := int(trace.correlation[entry])]
        if synced is not None:
            found.append(Work("synchronise", needs=known(synced), syncs_host=True))
        purpose = next((p for p in ("optimizer", "recompute") if label.name.endswith(p)), "compute")
        work = Work(
            label.name, stream, alone_s, 0, host_s, known(needs), label.shares, None, purpose
        )
        if label.collective and (collective := groups.of_kernel(label, stream == MAIN)):
            work = work._replace(name=collective.kind, gap_s=alone_s, collective=collective)
        elif trace.transfer_ns[entry] != UNKNOWN:  # a copy, or a collective in a group of one
            work = work._replace(time_s=int(trace.transfer_ns[entry]) / 1e9)
        places[number] = len(found)
        found.append(work)
    yield found
