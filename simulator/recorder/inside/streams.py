"""Marks CUDA events in the trace, whose own records do not say what a stream waits for."""

from itertools import count
from typing import Any

import torch
from torch.profiler import record_function

from .patches import Function, patch


class EventMarks:
    """Writes `event-record EVENT STREAM` and `event-wait EVENT STREAM` while it is on."""

    def __init__(self) -> None:
        self.on = False
        self.numbers = count()
        self.streams: dict[int, Any] = {}
        patch("torch.cuda.streams", "Event.record", self._record)
        patch("torch.cuda.streams", "Event.wait", self._wait)

    def name_streams(self) -> None:
        """Launch a kernel on each stream under `stream STREAM`, which ties it to the trace's."""
        for number, seen in list(self.streams.items()):
            stream = torch.cuda.Stream(
                stream_id=number, device_index=seen.device_index, device_type=seen.device_type
            )
            with record_function(f"stream {number}"), torch.cuda.stream(stream):
                torch.zeros(1, device="cuda")

    def _record(self, call: Function, event: Any, stream: Any = None) -> Any:
        event.number = next(self.numbers)
        return self._marked("record", call, event, stream)

    def _wait(self, call: Function, event: Any, stream: Any = None) -> Any:
        return self._marked("wait", call, event, stream)

    def _marked(self, verb: str, call: Function, event: Any, stream: Any) -> Any:
        if not self.on:
            return call(event, stream)
        stream = torch.cuda.current_stream() if stream is None else stream
        self.streams[stream.stream_id] = stream
        with record_function(f"event-{verb} {getattr(event, 'number', -1)} {stream.stream_id}"):
            return call(event, stream)
