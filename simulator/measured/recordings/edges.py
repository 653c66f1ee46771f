"""Which work on other streams each launch waits for.

A recording marks its events. A trace with `cuda_sync` records says which stream waits, and for
which event. Any other trace shows only that the host asked for some wait, so its times must tell.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from simulator.measured.recordings.marks import Call, Marks

_TOLERANCE_US = 3  # by which neighbours can overlap, as their times are recorded


class Launch(NamedTuple):
    """A kernel, a copy or a whole collective, on the file's own clock."""

    call: Call
    stream: Any
    start_us: float
    end_us: float
    standin_id: int | None = None


class _Event(NamedTuple):
    """The host records an event on a stream, or makes a stream wait for it."""

    time_us: float
    verb: str
    event: object
    stream: Any  # None stands for the stream of the latest launch


def needs_of(launches: Sequence[Launch], marks: Marks, main: Any) -> list[set[int]]:
    """The earlier launches for which each one waits. They come in the host's order."""
    events = list(_marked(marks)) or list(_from_sync_records(marks))
    inferred = None if events else _inferred(launches, marks, main)
    events = events or list(_standin_waits(marks, main))
    ordered = sorted(_with_late_ddp_waits(events, launches, marks), key=lambda e: -e.time_us)
    reached: dict[Any, set[int]] = defaultdict(set)  # what a stream's next work comes after
    recorded: dict[object, set[int]] = {}
    found = []
    for place, launch in enumerate(launches):
        while ordered and ordered[-1].time_us <= launch.call.time_us:
            _, verb, event, stream = ordered.pop()
            stream = launches[max(place - 1, 0)].stream if stream is None else stream
            if verb == "record":
                recorded[event] = set(reached[stream])
            else:
                reached[stream] |= recorded.get(event, set())
        needs = reached[launch.stream] | (inferred[place] if inferred else set())
        found.append({need for need in needs if launches[need].stream != launch.stream})
        reached[launch.stream] = {place}
        recorded["standin", launch.standin_id] = {place}
    return found


def _marked(marks: Marks) -> Iterator[_Event]:
    """The recorder launches a kernel on each of PyTorch's streams, under a mark that names it."""
    streams = {}
    for correlation, stream in marks.streams.items():
        if span := marks.around("stream", marks.calls.get(correlation)):
            streams[span.name] = stream
    for time_us, verb, event, number in marks.events if streams else ():
        yield _Event(time_us, verb, event, streams.get(f"stream {number}", f"idle {number}"))


def _from_sync_records(marks: Marks) -> Iterator[_Event]:
    """A wait names its record call, or under CUDA 13 only its event's number."""
    numbered = _records_by_number(marks)
    for call, (stream, event, source, record) in marks.stream_waits.items():
        record = record if record in marks.calls else numbered.get(event, -1)
        if call in marks.calls and record in marks.calls:
            yield _Event(
                marks.calls[record].time_us, "record", record, None if source < 0 else source
            )
            yield _Event(marks.calls[call].time_us, "wait", record, stream)


def _records_by_number(marks: Marks) -> dict[int, int]:
    """The call that recorded each event.

    Events are numbered as they are first recorded, though some calls record an old one again. A
    wait for a new number, with no launch since the last record, is for that record, as in
    `wait_stream`. The numbers after it go to the records after it.
    """
    records: list[int] = []
    anchors: dict[int, int] = {}  # an event's place among the records
    newest, is_fresh = -1, False
    for number, call in sorted(marks.calls.items(), key=lambda item: item[1].time_us):
        if "EventRecord" in call.name:
            records.append(number)
            is_fresh = True
        elif number in marks.streams:
            is_fresh = False
        elif number in marks.stream_waits and (event := marks.stream_waits[number][1]) > newest:
            newest = event
            anchors |= {event: len(records) - 1} if is_fresh else {}
    known, found = list(anchors), {}
    for _, event, _, _ in marks.stream_waits.values():
        if before := bisect_right(known, event):
            place = anchors[known[before - 1]] + event - known[before - 1]
            found[event] = records[min(place, len(records) - 1)]
    return found


def _standin_waits(marks: Marks, main: Any) -> Iterator[_Event]:
    for _, span in marks.spans("standin-wait"):
        if (number := span.name.partition(" ")[2]).isdecimal():
            yield _Event(span.start_us, "wait", ("standin", int(number[:18])), main)


def _with_late_ddp_waits(
    events: list[_Event], launches: Sequence[Launch], marks: Marks
) -> list[_Event]:
    """DDP asks for a bucket's future at once, and a stand-in may wait then. NCCL does not.

    Under NCCL, the main stream waits for the buckets only when the backward pass has ended.
    """
    early = sorted(
        span
        for thread, span in marks.spans("standin-wait")
        if marks.around("gradient", Call(span.start_us, thread, ""))
    )
    if not early or not any(marks.spans("ddp")):
        return events
    outside_us = [x.call.time_us for x in launches if not marks.around("backward", x.call)] + [inf]

    def moved(event: _Event) -> _Event:
        place = bisect_right(early, event.time_us, key=lambda span: span.start_us)
        if event.verb != "wait" or not place or early[place - 1].end_us < event.time_us:
            return event
        return event._replace(time_us=outside_us[bisect_right(outside_us, event.time_us)])

    return list(map(moved, events))


def _inferred(launches: Sequence[Launch], marks: Marks, main: Any) -> list[set[int]]:
    """Work follows the latest work on other streams that had ended when it started.

    That rule invents edges, so it applies to the main stream only after the host has asked for a
    wait, other than those with which NCCL starts a collective.
    """
    waits = [call for call in marks.calls.values() if "StreamWaitEvent" in call.name]
    asked_us = sorted(call.time_us for call in waits if not marks.around("nccl", call))
    is_marked = any(marks.spans("standin-wait"))
    earlier: dict[Any, list[int]] = defaultdict(list)
    found, waits_seen = [], 0
    for place, launch in enumerate(launches):
        needs = set()
        waits_now = bisect_right(asked_us, launch.call.time_us)
        if launch.stream != main or waits_now > waits_seen or not waits:
            for places in earlier.values():
                by_us = launch.start_us + _TOLERANCE_US
                if ended := bisect_right(places, by_us, key=lambda n: launches[n].end_us):
                    needs.add(places[ended - 1])
        if launch.stream == main:
            waits_seen = waits_now
            needs = {n for n in needs if not is_marked or launches[n].standin_id is None}
        found.append(needs)
        earlier[launch.stream].append(place)
    return found
