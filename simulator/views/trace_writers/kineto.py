"""A trace for each rank, in the form of PyTorch's profiler, for Holistic Trace Analysis (HTA).

Further arguments let `clustersim trace` read it back: an op's `shares` of each kind of kernel, and
how long a transfer `waited_us` for its peers. A whole run's ops also say what they come `after`,
so that the trace can serve as a `recording`.
"""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from schedules.kernels import Attention, Gemm
from schedules.ops import MAIN, Compute, Op, Transfer
from simulator.engine.inputs import NS
from simulator.errors import printable
from simulator.measured.recordings.programs import RecordedKernel
from simulator.measured.traces.events import SIMULATED_STEPS
from simulator.outcome.outcome import Outcome
from simulator.scenario.read.files import prepare_folder, written_whole
from simulator.views.data.spans import KIND_NAMES, Window, whole_run
from simulator.views.trace_writers.needs import stated_arguments
from simulator.views.trace_writers.selection import Selection, Traced, traced

_FILE = re.compile(r"simulated-rank-\d+\.json\.gz")
_COPIES = {"to_host": "Memcpy DtoH", "from_host": "Memcpy HtoD"}
# HTA keeps times in the narrowest integer that holds the starts, which an end may overflow.
_OFFSET_US = 10**10
# HTA tells kernels apart by name, and would not count one of these as computing.
_NOT_COMPUTING = re.compile("Sync|Memcpy|Memset|Kernel|^dma")


def rank_traces(selection: Selection) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the contents of a trace file for each selected rank of the first job."""
    for each in selection.ranks:
        if each.job is selection.ranks[0].job:
            text = _trace(each, selection.window)
            yield f"simulated-rank-{each.rank}.json.gz", gzip.compress(text.encode(), 3, mtime=0)


def write_rank_traces(selection: Selection, folder: Path) -> None:
    """Write a trace for each selected rank of the first job.

    Other files in the folder stay, but an earlier run's traces are removed.
    """
    prepare_folder(folder)
    written = set()
    for name, contents in rank_traces(selection):
        with written_whole(folder / name) as partial:
            partial.write_bytes(contents)
        written.add(folder / name)
    for path in set(folder.iterdir()) - written:
        if _FILE.fullmatch(path.name) and path.is_file():
            path.unlink()


def whole_trace(outcome: Outcome, rank: int) -> str:
    """The trace of one rank's whole run, however long it is."""
    window = whole_run(outcome)
    return _trace(traced(outcome, rank, window), window)


def _trace(each: Traced, window: Window) -> str:
    spans = each.spans
    names = dict.fromkeys([MAIN, *sorted(op.stream for op in spans.ops)])
    streams = {name: 7 + number for number, name in enumerate(names)}  # 7 is CUDA's default
    events = [
        json.dumps({"ph": "M", "name": "thread_name", "pid": 0, "tid": tid, "args": {"name": name}})
        for name, tid in streams.items()
    ]
    events.append(json.dumps(steps := _steps_event(each, window)))
    stated = {}
    if steps["args"]["steps"]:
        is_sent = np.array([isinstance(op, Transfer) for op in spans.ops])[spans.op]
        written = spans.entry[is_sent | (_us(spans.end_ns) > _us(spans.start_ns))]
        expansion, costs = each.job.timeline(each.rank).expansion, each.job.placed.cost_model
        stated = stated_arguments(expansion, set(written.tolist()), costs)
    heads: dict[tuple[int, int], str] = {}
    posted_ns = spans.start_ns - np.rint(spans.waited_s * NS).astype(np.int64)
    times_us = map(_us, (posted_ns, spans.start_ns, spans.end_ns))
    for entry, number, kind, posted_us, start_us, end_us in zip(
        *(column.tolist() for column in (spans.entry, spans.op, spans.kind, *times_us))
    ):
        op = spans.ops[number]
        if (number, kind) not in heads:
            heads[number, kind] = _head(each, op, KIND_NAMES[kind], streams[op.stream])
        waited = f', "waited_us": {start_us - posted_us}' * isinstance(op, Transfer)
        head = f'{heads[number, kind]}{waited}{stated.get(entry, "")}}}, "ts": {start_us}'
        if end_us > start_us:
            events.append(f'{head}, "ph": "X", "dur": {end_us - start_us}}}')
        elif waited:
            events.append(f'{head}, "ph": "i"}}')
    # HTA finds the rank with a pattern that needs the space after the colon.
    about = json.dumps({"backend": "nccl", "rank": each.rank, "world_size": each.job.gpus})
    device = json.dumps([{"id": 0, "name": each.job.figures(each.rank).gpu.name}])
    head = f'{{"schemaVersion": 1, "distributedInfo": {about}, "deviceProperties": {device},\n'
    head += '"traceEvents": [\n'
    return head + ",\n".join(events) + "\n]}\n"


def _us(time_ns: Any) -> Any:
    """HTA rounds fractions of a microsecond inwards, which would shorten every kernel."""
    return (time_ns + 500) // 1000 + _OFFSET_US


def _steps_event(each: Traced, window: Window) -> dict[str, Any]:
    """The span of the measured steps, and their number: 0 unless the trace holds them all."""
    job, start_ns = each.job, each.job.figures(each.rank).start_ns
    end_ns, steps = start_ns + job.span_ns, job.steps
    if job.abort or window[0] > start_ns / NS or window[1] < min(end_ns, job.record.end_ns) / NS:
        start_ns, end_ns, steps = round(window[0] * NS), round(window[1] * NS), 0
    args = {"dur": _us(end_ns) - _us(start_ns), "steps": steps}
    return {"ph": "i", "name": SIMULATED_STEPS, "pid": 0, "ts": _us(start_ns), "args": args}


def _head(each: Traced, op: Op, kind: str, stream: int) -> str:
    """An event without its times, and with its arguments left open."""
    category = "kernel"
    args: dict[str, Any] = {"device": 0, "stream": stream}
    if not isinstance(op, Transfer):
        name = printable(op.name if kind in (op.name, "compute") else f"{op.name} {kind}")
        if _NOT_COMPUTING.search(name):
            name = f"compute {name.lower()}"
        args["shares"] = _shares(each, op)
    elif op.kind in _COPIES:
        category, name = "gpu_memcpy", _COPIES[op.kind]
    elif op.activity == "compute":  # a recording's work on another stream
        category, name = "gpu_memcpy", "Memcpy DtoD (Device -> Device)"
    else:
        name = f"ncclDevKernel_{op.kind.title().replace('_', '')}_{op.axis}"
        groups = each.job.placed.workload.groups[op.role]
        among = groups[:, int(op.receives), None] if op.kind == "send_recv" else groups
        group = int((among == each.rank).any(axis=1).argmax())
        args |= {"Process Group Name": f"{op.role} {group}", "Group size": groups.shape[1]}
        if op.is_collective:
            ranks = groups[group].tolist()
            is_even = len(ranks) > 3 and len(set(np.diff(ranks))) == 1
            shown = f"[{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}]" if is_even else str(ranks)
            args["Process Group Ranks"] = shown
    if isinstance(op, Transfer):
        args["bytes"] = round(op.size_bytes)
    event = {"cat": category, "name": name, "pid": 0, "tid": stream, "args": args}
    return json.dumps(event).removesuffix("}}")


def _shares(each: Traced, op: Op) -> list[float]:
    """The op's shares of GEMMs, attention and element-wise work. A given time counts as GEMMs."""
    if isinstance(op, RecordedKernel):
        return list(op.shares)
    times_s = [op.time_s if isinstance(op, Compute) else 0, 0.0, 0.0]
    if isinstance(op, Compute):
        costs = each.job.placed.cost_model.on(each.job.figures(each.rank).gpu)
        for kernel in op.kernels:
            times_s[{Gemm: 0, Attention: 1}.get(type(kernel), 2)] += costs.kernel_s(kernel)
    return [round(time_s / (sum(times_s) or 1), 4) for time_s in times_s]
