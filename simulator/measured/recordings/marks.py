"""What a recording says beyond its kernels: the stand-in's calls, events, and the host's ops.

Times are in microseconds, on the file's own clock.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from simulator.measured.traces.file import refusal

_EVENT = re.compile(r"event-(record|wait) (-?\d+) (-?\d+)$")
_SPANS = {
    "Optimizer.step#": "optimizer",
    "autograd::engine::evaluate_function": "backward",
    "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad": "gradient",
    "DistributedDataParallel.forward": "ddp",
    "standin {": "standin",
    "standin-wait ": "standin-wait",
    "stream ": "stream",
    "nccl:": "nccl",
    "c10d::": "nccl",
}
_PREFIXES = tuple(_SPANS)


class Span(NamedTuple):
    """An operator or an annotation on one of the host's threads."""

    start_us: float
    end_us: float
    name: str


class Call(NamedTuple):
    """A call of the CUDA runtime."""

    time_us: float
    thread: Any
    name: str


class Stated(NamedTuple):
    """What an op of a trace that we wrote says of itself."""

    needs: tuple[int, ...]
    alone_s: float  # with nothing beside it; or a transfer's delay before its data moves
    host_s: float
    synced: tuple[int, ...] | None  # the ops for which the host waits first, if it waits


class Marks:
    """A collector of one file's marks, which may come in any order."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.calls: dict[int, Call] = {}  # by correlation
        self.operators_us: list[float] = []
        self.step_starts_us: dict[str, float] = {}
        self.events: list[tuple[float, str, int, int]] = []  # time, verb, event, PyTorch's stream
        self.stream_waits: dict[int, tuple[Any, int, int, int]] = {}  # see `_stream_wait`
        self.streams: dict[int, Any] = {}  # that each call launched on, by correlation
        self.blocks: dict[int, int] = {}  # of NCCL's kernels, each of which holds an SM
        self.stated: dict[int, Stated] = {}  # by a simulated op's number
        self._spans: dict[tuple[str, Any], list[Span]] = defaultdict(list)

    def take(self, event: Any) -> None:
        """Keep what is needed of one event."""
        try:
            self._take(event, event.get("cat"), event.get("args") or {})
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, IndexError):
            cause = "has an event with a missing or malformed name, time or argument"
            raise refusal(self.file, cause) from None

    def _take(self, event: Mapping[str, Any], category: Any, args: Mapping[str, Any]) -> None:
        if category in ("cpu_op", "user_annotation", "Operator") and event["ph"] == "X":
            self._operator(event["name"], float(event["ts"]), event)
        elif category in ("cuda_runtime", "cuda_driver", "Runtime") and "correlation" in args:
            call = Call(float(event["ts"]), event.get("tid"), str(event["name"]))
            self.calls[int(args["correlation"])] = call
        elif category == "cuda_sync" and event["name"] == "Stream Wait Event":
            self.stream_waits[int(args["correlation"])] = _stream_wait(args)
        elif category in ("kernel", "gpu_memcpy", "gpu_memset") and "op" in args:
            synced = tuple(map(int, args["sync_after"])) if "sync_after" in args else None
            alone_s, host_s = (max(float(args.get(x, 0)), 0) / 1e6 for x in ("alone_us", "host_us"))
            needs = tuple(map(int, args.get("after", ())))
            self.stated[int(args["op"])] = Stated(needs, alone_s, host_s, synced)
        elif category in ("kernel", "gpu_memcpy", "gpu_memset") and "correlation" in args:
            self.streams[int(args["correlation"])] = event.get("tid")
            if "grid" in args and "nccl" in event["name"]:
                self.blocks[int(args["correlation"])] = int(args["grid"][0])

    def _operator(self, name: str, start_us: float, event: Mapping[str, Any]) -> None:
        self.operators_us.append(start_us)
        if name.startswith(_PREFIXES):
            span = Span(start_us, start_us + float(event["dur"]), name)
            for prefix, kind in _SPANS.items():
                if name.startswith(prefix):
                    self._spans[kind, event.get("tid")].append(span)
        elif name.startswith("ProfilerStep#"):
            self.step_starts_us[name.partition("#")[2][:20]] = start_us
        elif found := _EVENT.match(name):
            self.events.append((start_us, found[1], int(found[2]), int(found[3])))

    def close(self) -> None:
        """Put the marks in order, and keep only the outermost of nested spans of one kind."""
        self.operators_us.sort()
        for key, spans in self._spans.items():
            outer: list[Span] = []
            for span in sorted(spans):
                if not outer or span.end_us > outer[-1].end_us:
                    outer.append(span)
            self._spans[key] = outer

    def around(self, kind: str, call: Call | None) -> Span | None:
        """The span of this kind inside which a call was made."""
        if call is None or not (spans := self._spans.get((kind, call.thread))):
            return None
        place = bisect_right(spans, call.time_us, key=lambda span: span.start_us)
        return spans[place - 1] if place and spans[place - 1].end_us >= call.time_us else None

    def spans(self, kind: str) -> Iterable[tuple[Any, Span]]:
        """Every span of this kind, with its thread."""
        return ((t, span) for (k, t), spans in self._spans.items() if k == kind for span in spans)

    def standin(self, span: Span) -> dict[str, Any]:
        """What the stand-in says of one of its collectives."""
        try:
            said = json.loads(span.name.removeprefix("standin ").replace("'", '"'))
            counts = {name: int(said[name]) for name in ("ranks", "stride", "id", "bytes")}
            if min(counts.values()) < 0 or max(counts.values()) > 1e15:
                raise ValueError
            return {**said, **counts, "kind": str(said["kind"]), "group": str(said["group"])}
        except (ValueError, KeyError, TypeError, OverflowError):
            cause = "has a malformed mark of a collective"
            raise refusal(self.file, cause, "record it again") from None


def _stream_wait(args: Mapping[str, Any]) -> tuple[Any, int, int, int]:
    """The stream that waits; and the event's number, stream and record call, each -1 if unknown."""
    names = ("wait_on_cuda_event_id", "wait_on_stream", "wait_on_cuda_event_record_corr_id")
    event, stream, record = (int(args.get(name, -1)) for name in names)
    return int(args["stream"]), event, stream, record
