"""Reads a recording: what `clustersim record` writes, or one rank's profiler trace."""

from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from simulator.measured.recordings.groups import Groups
from simulator.measured.recordings.host import scaled_to
from simulator.measured.recordings.marks import Marks
from simulator.measured.recordings.recording import Header, Origin, Recording
from simulator.measured.recordings.steps import real_steps, simulated_steps
from simulator.measured.traces.events import Events
from simulator.measured.traces.file import ARCHIVES, header_value, read_events, refusal, traces_in
from simulator.measured.traces.programs import MOST_OPS
from simulator.scenario.read.files import unreadable
from simulator.units import shown

FORMAT_VERSION = 1
# A real job keeps the pace of its slowest host, which one rank's trace does not show. So the host's
# times are scaled towards the traced step, but by no more than this. The eight hosts of
# modded-nanogpt's public trace lie within about 10% of their mean.
_SLOWEST_HOST = 1.1
_AGAIN = "record it again with `clustersim record`"


def read_recording(path: Path) -> Recording:
    """Read a recording. The last few stay in memory, for a study that runs one many times."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not path.is_file() or path.name.lower().endswith(ARCHIVES):
        raise refusal(path, "is not one rank's file", "name a recording, or one rank's trace")
    return _read(path, status.st_ino, status.st_mtime_ns, status.st_size)


@lru_cache(4)
def _read(path: Path, *_identity: int) -> Recording:
    file, own = str(path), header_value(path, "clustersim")
    header = _header(file, own)
    events, marks = Events(file), Marks(file)

    def take(event: Any) -> None:
        events.take(event)
        marks.take(event)

    (distributed,) = [read_events(each, take) for each in traces_in(path, lambda _: None)]
    marks.close()
    if own and not marks.streams:
        cause = "was recorded without a GPU, so it has no kernels to replay"
        raise refusal(file, cause, "record it on one GPU")
    own = own or {}
    distributed |= {"world_size": int(own["gpus"])} if own.get("gpus") else {}
    distributed |= {"rank": int(own["rank"])} if own.get("rank") else {}
    trace, device = events.trace(distributed), _device(path)
    if len(trace.label) > MOST_OPS:
        raise refusal(file, f"has over {MOST_OPS:,} kernels", "record fewer steps or microbatches")
    if trace.world_size is None and any(label.collective for label in trace.labels):
        raise refusal(file, "does not say how many ranks ran", "profile with a later PyTorch")
    groups, sms = Groups(file, trace.world_size or 1, distributed), device.get("numSms")
    origin: Origin = "stand-in" if own or any(marks.spans("standin")) else "profiler"
    # A real job's trace stands for the run that was traced, profiler and all.
    used_nccl = distributed.get("backend") == "nccl" or any(x.collective for x in trace.labels)
    is_real_job = origin == "profiler" and used_nccl
    if keeps_profiler := is_real_job and trace.has_launches:
        marks.operators_us.clear()
    if trace.has_launches:
        steps = list(real_steps(trace, marks, groups, sms if type(sms) is int else 0))
    elif trace.step_count and set(trace.correlation.tolist()) <= marks.stated.keys():
        steps, origin = list(simulated_steps(trace, marks, groups)), "simulator"
    else:
        cause = "has no launch calls, or only a part of a step, so the order of its work is unknown"
        fix = "profile with ProfilerActivity.CPU too; write a simulated trace again, whole"
        raise refusal(file, cause, fix)
    if not steps:
        raise refusal(file, "has no step that launches any work", "profile a whole step")
    if header.step_s:
        steps = scaled_to(steps, header.step_s)
    elif keeps_profiler:
        steps = scaled_to(
            steps, trace.step_time_s, most=_SLOWEST_HOST if trace.world_size != 1 else 1
        )
    return Recording(
        file,
        origin,
        trace.world_size or 1,
        trace.rank or 0,
        str(own.get("device") or device.get("name") or "")[:80],
        header,
        tuple(map(tuple, steps)),
        trace.step_count if origin == "simulator" else len(steps),
        keeps_profiler,
    )


def _header(file: str, own: Any) -> Header:
    if own is None:
        return Header()
    if not isinstance(own, dict) or own.get("version") != FORMAT_VERSION:
        version = shown(own.get("version") if isinstance(own, dict) else own)
        fix = f"this release reads version {FORMAT_VERSION}; a later version needs a later release"
        raise refusal(file, f"is a recording of format version {version}", fix)
    for name in ("gpus", "rank", *Header._fields):
        value = own.get(name)
        if value is not None and not (type(value) in (int, Decimal) and 0 <= value < 1e16):
            raise refusal(file, f"has {shown(value)} for its {name}", _AGAIN)
    return Header(*(float(own.get(name) or 0) or None for name in Header._fields))


def _device(path: Path) -> dict[str, Any]:
    """The first GPU's properties. A node's GPUs are all alike."""
    listed = header_value(path, "deviceProperties")
    return listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], dict) else {}
