"""What a recording stores. Only the fields that are listed here leave the profiler's trace."""

import gzip
import json
import re
from collections import Counter
from math import prod
from typing import Any

VERSION = 1

_TOP = (
    *("schemaVersion", "deviceProperties", "record_shapes", "displayTimeUnit"),
    *("cuda_driver_version", "cuda_runtime_version", "cupti_version"),
)
_FIELDS = ("ph", "cat", "name", "pid", "tid", "ts", "dur", "id", "bp")
_ARGUMENTS = {
    *("External id", "correlation", "Sequence number", "Fwd thread id", "Input Dims", "Input type"),
    *("device", "context", "stream", "grid", "block", "bytes", "cbid", "cuda_sync_kind"),
    *("wait_on_stream", "wait_on_cuda_event_id", "wait_on_cuda_event_record_corr_id"),
}
_OF_CUDA = {"kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime", "cuda_driver", "cuda_sync"}
_OF_PROFILER = {"ac2g", "fwdbwd", "overhead"}
# A script can put any text in a label, so only ours and PyTorch's are kept.
_ANNOTATION = re.compile(
    r"standin(-host)? \{.*\}|(standin-wait|event-record|event-wait|stream)( -?\d+)+"
    r"|ProfilerStep#\d+|(Optimizer\.\w+|enumerate\(DataLoader\))#[\w.]+"
    r"|DistributedDataParallel\.forward|FSDP::\w+( for [\w.]+)?( \([\w., ]*\))?"
)
_PAIRED = re.compile(r"standin \{.*'kind': '(send|recv)'")
_OP = re.compile(r"(autograd::engine::evaluate_function: )?[\w:.<>]+")


def recording_of(trace: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    """Put the facts of a run before its trace, and leave out whatever could be private."""
    events = [_stripped(event) for event in trace["traceEvents"] if _is_kept(event)]
    header = {"version": VERSION, **facts, "tokens": _tokens(events)}
    header["gpu_times"] = any(event["cat"] == "kernel" for event in events)
    if has_sends(events):
        header["parameters"] = None  # a stage of a pipeline does not see the whole model
    named = {
        each.get("pg_name"): each.get("pg_desc", "")
        for each in trace.get("distributedInfo", {}).get("pg_config", [])
    }
    groups = [
        {
            "pg_name": name,
            "pg_desc": _role(named.get(name, "")),
            "pg_size": len(ranks),
            "ranks": ranks,
        }
        for name, ranks in header.pop("groups").items()
    ]
    world = {"backend": "standin", "rank": facts["rank"], "world_size": facts["gpus"]}
    for key in ("parameters", "tokens"):
        if not header[key]:
            del header[key]
    return {
        "clustersim": header,
        **{key: trace[key] for key in _TOP if key in trace},
        "distributedInfo": world | {"pg_count": len(groups), "pg_config": groups},
        "traceEvents": events,
    }


def has_sends(events: list[dict[str, Any]]) -> bool:
    """Say whether the rank sent to one peer or received from one, which cannot be replayed."""
    return any(_PAIRED.match(event["name"]) for event in events)


def packed(recording: dict[str, Any]) -> bytes:
    """Return the file's bytes, which hold no name or date."""
    return gzip.compress(json.dumps(recording).encode(), compresslevel=6, mtime=0)


def _is_kept(event: dict[str, Any]) -> bool:
    category, name = event.get("cat"), event.get("name", "")
    if category in ("user_annotation", "gpu_user_annotation"):
        return bool(_ANNOTATION.fullmatch(name))
    return (
        bool(_OP.fullmatch(name)) if category == "cpu_op" else category in _OF_CUDA | _OF_PROFILER
    )


def _stripped(event: dict[str, Any]) -> dict[str, Any]:
    kept = {field: event[field] for field in _FIELDS if field in event}
    arguments = {key: value for key, value in event.get("args", {}).items() if key in _ARGUMENTS}
    return kept | {"args": arguments} if arguments else kept


def _role(description: str) -> str:
    """Keep a name such as DeviceMesh's `mesh_tp`, and no free text."""
    return description if re.fullmatch(r"\w+", description) else "undefined"


def _tokens(events: list[dict[str, Any]]) -> int | None:
    """Count this rank's tokens, as the lookups in its largest embedding table."""
    lookups: Counter[int] = Counter()
    ends_us: dict[int, float] = {}
    calls = (event for event in events if event["name"] == "aten::embedding")
    for event in sorted(calls, key=lambda event: event["ts"]):
        shapes = event.get("args", {}).get("Input Dims")
        if shapes and event["ts"] >= ends_us.get(event["tid"], 0):  # DTensor nests a second call
            lookups[prod(shapes[0])] += prod(shapes[1])
            ends_us[event["tid"]] = event["ts"] + event["dur"]
    return lookups[max(lookups)] if lookups else None
