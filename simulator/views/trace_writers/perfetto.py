"""trace.json, in the Chrome trace format: a process for each rank and a thread for each stream.

Ops are written as text, since a mapping for each would take several times as long. Times are
microseconds with three decimals, cut from whole nanoseconds: Perfetto drops a slice that overlaps
its neighbour by a rounding error.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np

from schedules.ops import MAIN, Memory, Op, Passes, Transfer
from simulator.errors import printable
from simulator.outcome.memory import MemoryCurve
from simulator.outcome.outcome import Outcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.views.data import phases
from simulator.views.data.bars import pass_starts
from simulator.views.data.ranks import rank_title
from simulator.views.data.series import thinned
from simulator.views.data.spans import KIND_NAMES, PHASES, Spans, Window
from simulator.views.trace_writers.selection import Selection, Traced

_MEMORY_SLOTS = 400

End = tuple[int, int, int]  # of an arrow: a process, a thread and a time in nanoseconds


def perfetto_trace(outcome: Outcome, selection: Selection) -> str:
    """Return the selected ranks' ops as the text of a Chrome trace."""
    # The first job's processes are numbered as its ranks, and the others' follow on.
    first_pid = dict(zip(outcome.jobs, accumulate((j.gpus for j in outcome.jobs), initial=0)))
    events: list[str] = []
    ends: dict[tuple[object, ...], tuple[list[End], list[End]]] = defaultdict(lambda: ([], []))
    for place, each in enumerate(selection.ranks):
        pid = first_pid[each.job] + each.rank
        lanes = [phases.LANE] * bool(each.job.phases)
        streams = dict.fromkeys([*lanes, MAIN, *sorted(op.stream for op in each.spans.ops)])
        tids = dict(zip(streams, count(1)))
        job_name = f"{each.job.name} · " if outcome.neighbours else ""
        events += _names(job_name + rank_title(each.job, each.rank), place, pid, tids)
        events += _phases(each, selection.window, pid, tids) if lanes else []
        events += _passes(each, pid, tids[MAIN])
        events += _ops(each.spans, pid, tids)
        if isinstance(each.job, SimulatedOutcome):
            events += _memory(each.job.memory(each.rank), pid, selection.window)
        for key, op, start_ns in _messages(each):
            ends[key][op.receives].append((pid, tids[op.stream], start_ns))
    events += _arrows([pair for sends, receives in ends.values() for pair in zip(sends, receives)])
    events += _faults(outcome, selection.window)
    about = {"name": outcome.title, "gpus": sum(job.gpus for job in outcome.jobs)}
    about |= {"warning": selection.warning} if selection.warning else {}
    head = f'{{"displayTimeUnit":"ns","otherData":{_text(about)},"traceEvents":[\n'
    return head + ",\n".join(events) + "\n]}\n"


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _names(title: str, place: int, pid: int, tids: dict[str, int]) -> Iterator[str]:
    def metadata(what: str, tid: int, **args: Any) -> str:
        return _text({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args})

    yield metadata("process_name", 0, name=printable(title))
    yield metadata("process_sort_index", 0, sort_index=place)
    for stream, tid in tids.items():
        yield metadata("thread_name", tid, name=printable(stream))
        yield metadata("thread_sort_index", tid, sort_index=tid)


def _passes(each: Traced, pid: int, tid: int) -> Iterator[str]:
    """A slice round the ops of each pass, which is what can be read before zooming in."""
    computing = np.array([op.stream == MAIN for op in each.spans.ops], bool)
    spans = each.spans.where(computing[each.spans.op])
    if not len(spans):
        return
    start_ns, end_ns = spans.start_ns, spans.end_ns
    for first, stop in pairwise([*pass_starts(spans).tolist(), len(spans)]):
        if spans.step[first] >= 0:
            actions = spans.steps[int(spans.step[first])].actions
            name = " + ".join(f"{PHASES[action.kind]} {action.microbatch}" for action in actions)
            yield (
                f'{{"ph":"X","pid":{pid},"tid":{tid},"name":"{name}","cat":"pass",'
                f'"ts":{start_ns[first] / 1e3:.3f},'
                f'"dur":{(end_ns[stop - 1] - start_ns[first]) / 1e3:.3f}}}'
            )


def _phases(each: Traced, window: Window, pid: int, tids: dict[str, int]) -> Iterator[str]:
    """A track that names the phases, and a slice for each wait behind the longest response."""
    for spans_of in (phases.phase_spans, phases.tail_spans):
        yield from _ops(spans_of(each.job, each.rank, window), pid, tids)


def _size(op: Op) -> str:
    if isinstance(op, Passes):
        batch = f'"batch":{phases.batch_of(op):.0f},' * bool(phases.batch_of(op))
        return f'{batch}"passes":{op.passes},"tokens":{op.tokens:.0f},'
    return f'"bytes":{op.size_bytes:.0f},' if isinstance(op, Transfer) else ""


def _ops(spans: Spans, pid: int, tids: dict[str, int]) -> Iterator[str]:
    heads = [
        f'{{"ph":"X","pid":{pid},"tid":{tids[op.stream]},"name":{_text(printable(op.name))}'
        for op in spans.ops
    ]
    sizes = list(map(_size, spans.ops))
    # The last entry is for -1, which is outside any pass.
    labels = [*(f'"stage":{a.stage},"microbatch":{a.microbatch},' for a in spans.actions), ""]
    columns = spans.op, spans.kind, spans.action, spans.layer, spans.start_ns, spans.end_ns
    for op, kind, action, layer, start_ns, end_ns in zip(*(c.tolist() for c in columns)):
        args = sizes[op] + labels[action] + (f'"layer":{layer}' if layer >= 0 else "")
        yield (
            f'{heads[op]},"cat":"{KIND_NAMES[kind]}","ts":{start_ns / 1e3:.3f},'
            f'"dur":{(end_ns - start_ns) / 1e3:.3f},"args":{{{args.rstrip(",")}}}}}'
        )


def _memory(curve: MemoryCurve, pid: int, window: Window) -> Iterator[str]:
    times_s, held = thinned(curve, window, _MEMORY_SLOTS)
    used = [(name, column) for column, name in enumerate(Memory._fields) if held[:, column].any()]
    for time_s, sizes in zip(times_s.tolist(), held.tolist() if used else ()):
        args = ",".join(f'"{name}":{sizes[column]}' for name, column in used)
        yield f'{{"ph":"C","pid":{pid},"name":"memory","ts":{time_s * 1e6:.3f},"args":{{{args}}}}}'


def _messages(each: Traced) -> Iterator[tuple[tuple[object, ...], Transfer, int]]:
    """Each send and receive, with a key that its other end shares."""

    def channel(op: Op) -> int | None:
        if not isinstance(op, Transfer) or op.kind != "send_recv":
            return None
        pairs = each.job.placed.workload.groups[op.role]  # a row for each sender and its receiver
        return int(np.argmax(pairs[:, int(op.receives)] == each.rank))

    channels = [channel(op) for op in each.spans.ops]
    sent = np.array([row is not None for row in channels], bool)[each.spans.op]
    for number, start_ns in zip(each.spans.op[sent].tolist(), each.spans.start_ns[sent].tolist()):
        op = each.spans.ops[number]
        assert isinstance(op, Transfer)
        yield (each.job, op.role, channels[number], start_ns), op, start_ns


def _arrows(pairs: list[tuple[End, End]]) -> Iterator[str]:
    for number, pair in enumerate(pairs, 1):
        for phase, (pid, tid, time_ns) in zip(('"s"', '"f","bp":"e"'), pair):
            yield (
                f'{{"ph":{phase},"id":{number},"name":"message","cat":"message",'
                f'"pid":{pid},"tid":{tid},"ts":{time_ns / 1e3:.3f}}}'
            )


def _faults(outcome: Outcome, window: Window) -> Iterator[str]:
    for fault, effect in outcome.struck:
        for time_s, name in ((fault.at, effect.label), (fault.until, f"end of: {effect.label}")):
            if time_s is not None and window[0] <= time_s <= window[1]:
                mark = {"ph": "i", "s": "g", "cat": "fault", "name": printable(name)}
                yield _text(mark | {"pid": 0, "tid": 0, "ts": round(time_s * 1e6, 3)})
