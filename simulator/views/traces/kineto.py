"""A trace for each rank, in the form of PyTorch's profiler, for Holistic Trace Analysis (HTA)."""

import gzip
import json
import re
from pathlib import Path

from schedules.ops import MAIN, Op, Transfer
from simulator.scenario.read.files import prepare_folder, written_whole
from simulator.views.data.spans import KIND_NAMES
from simulator.views.traces.selection import Selection, Traced
from simulator.views.words import printable

_FILE = re.compile(r"simulated-rank-\d+\.json\.gz")
_COPIES = {"to_host": "Memcpy DtoH", "from_host": "Memcpy HtoD"}
# HTA keeps times in the narrowest integer that holds the starts, which an end may overflow.
_OFFSET_US = 10**10
# HTA tells kernels apart by name, and would not count one of these as computing.
_NOT_COMPUTING = re.compile("Sync|Memcpy|Memset|Kernel|^dma")


def write_rank_traces(selection: Selection, folder: Path) -> None:
    """Write a trace for each selected rank of the first job.

    Other files in the folder stay, but an earlier run's traces are removed.
    """
    prepare_folder(folder)
    written = set()
    for each in selection.ranks:
        if each.job is selection.ranks[0].job:
            path = folder / f"simulated-rank-{each.rank}.json.gz"
            with written_whole(path) as partial:
                partial.write_bytes(gzip.compress(_trace(each).encode(), 3, mtime=0))
            written.add(path)
    for path in set(folder.iterdir()) - written:
        if _FILE.fullmatch(path.name) and path.is_file():
            path.unlink()


def _trace(each: Traced) -> str:
    spans = each.spans
    names = dict.fromkeys([MAIN, *sorted(op.stream for op in spans.ops)])
    streams = {name: 7 + number for number, name in enumerate(names)}  # 7 is CUDA's default
    events = [
        json.dumps({"ph": "M", "name": "thread_name", "pid": 0, "tid": tid, "args": {"name": name}})
        for name, tid in streams.items()
    ]
    heads: dict[tuple[int, int], str] = {}
    # HTA rounds fractions of a microsecond inwards, which would shorten every kernel.
    starts_us, ends_us = ((ns + 500) // 1000 + _OFFSET_US for ns in (each.start_ns, each.end_ns))
    for op, kind, start_us, end_us in zip(
        *(column.tolist() for column in (spans.op, spans.kind, starts_us, ends_us))
    ):
        if (op, kind) not in heads:
            heads[op, kind] = _head(spans.ops[op], KIND_NAMES[kind], streams[spans.ops[op].stream])
        if end_us > start_us:
            events.append(f'{heads[op, kind]}, "ts": {start_us}, "dur": {end_us - start_us}}}')
    # HTA finds the rank with a pattern that needs the space after the colon.
    about = json.dumps({"backend": "nccl", "rank": each.rank, "world_size": each.job.gpus})
    head = f'{{"schemaVersion": 1, "distributedInfo": {about},\n"traceEvents": [\n'
    return head + ",\n".join(events) + "\n]}\n"


def _head(op: Op, kind: str, stream: int) -> str:
    """An event without its times or its closing brace."""
    category, args = "kernel", {"device": 0, "stream": stream}
    if not isinstance(op, Transfer):
        name = printable(op.name if kind in (op.name, "compute") else f"{op.name} {kind}")
        if _NOT_COMPUTING.search(name):
            name = f"compute {name.lower()}"
    elif op.kind in _COPIES:
        category, name = "gpu_memcpy", _COPIES[op.kind]
    else:
        name = f"ncclDevKernel_{op.kind.title().replace('_', '')}_{op.axis}"
    if isinstance(op, Transfer):
        args["bytes"] = round(op.size_bytes)
    event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "args": args}
    return json.dumps(event).removesuffix("}")
