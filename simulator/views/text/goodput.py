"""A whole run's summary for a terminal: how much is kept, and where the rest goes."""

from collections.abc import Iterator
from math import inf

from rich.console import RenderableType
from rich.text import Text

from simulator.errors import printable
from simulator.units import format_bytes, format_count, format_time
from simulator.views import ranges
from simulator.views.data.description import Summary
from simulator.views.data.facts import memory_line
from simulator.views.data.goodput import RunSettings
from simulator.views.text.run import TONES, Bar, bars, labelled, notes, spaced
from simulator.views.words import counted

_CAUSES_SHOWN = 6
_LOSSES = {
    "checkpoints": "saving checkpoints",
    "rework": "work rolled back",
    "corruption": "corrupted work",
    "detect": "detecting failures",
    "spares": "waiting for nodes",
    "restart": "restarting",
    "load": "loading",
    "slowdown": "running slowly",
    "fewer_replicas": "on fewer replicas",
}


def goodput_view(run: RunSettings, summary: Summary) -> RenderableType:
    """Lay out a whole run's goodput, its settings, and where the lost time goes."""
    return spaced(
        Text(printable(summary["name"]), "bold"),
        labelled(_answers(run, summary)),
        labelled((label, Text(" · ".join(parts))) for label, parts in _given(run, summary)),
        _assumed(run, summary),
        _losses(summary),
        _causes(summary),
        notes("Warnings", summary["warnings"], "bold yellow"),
    )


def _answers(run: RunSettings, summary: Summary) -> Iterator[tuple[str, Text]]:
    if summary["memory_verdict"] not in ("fits", None):
        memory = memory_line(summary)
        yield "Memory", Text.assemble((memory.lead, TONES[memory.tone]), memory.text)
    if summary["status"] == "no_progress":
        yield "Goodput", Text("the run makes no progress: failures come too often", "bold red")
        return
    if summary["memory_verdict"] == "over":
        yield "Time", Text("none, as the job cannot run. What follows supposes that it could")
    elif summary["duration_s"] is None:
        yield "Time", Text("unfinished when the simulation was cut short", "bold red")
    else:
        yield from _forecast(run, summary)
    yield "Goodput", Text(f"{summary['goodput']:.1%}", "bold")
    yield "Stops", Text(f"{_count(summary['interruptions'])} interruptions")
    if luck := _luck(run, summary):
        yield "Luck", Text(f"failures alone give {luck}, in 9 trials of 10", "dim")


def _forecast(run: RunSettings, summary: Summary) -> Iterator[tuple[str, Text]]:
    time = ranges.with_range(summary["duration_s"], summary["duration_range_s"], format_time)
    hours = summary["gpu_hours"], summary["gpu_hours_range"]
    yield "Time", Text.assemble((time, "bold"), " to finish" * (run.work_s < inf))
    yield "", Text(ranges.with_range(*hours, ranges.amount, " GPU-hours"))
    if summary["tokens"] is not None:
        tokens = ranges.with_range(summary["tokens"], summary["tokens_range"], format_count)
        if run.work_s < inf:
            ideal = ranges.estimate(run.work_s, ranges.time_range(run.work_s, summary), format_time)
            tokens += f", or {ideal} if nothing were lost"
        yield "Tokens", Text(tokens)
    if summary["step_time_range_s"]:
        yield "Range", Text(f"from a step of {ranges.step_span(summary)}, {ranges.ODDS}")
        yield "Basis", Text(printable(summary["evidence"]))


def _luck(run: RunSettings, summary: Summary) -> str:
    """The spread of the trials, which is no measure of the forecast's error."""
    figures: list[tuple[str, ranges.Shown, str]] = [
        ("goodput", "{:.1%}".format, " goodput"),
        ("interruptions", _count, " stops"),
    ]
    if run.work_s < inf and summary["duration_s"] and not summary["duration_range_s"]:
        figures += [("duration_s", format_time, "")] * (summary["memory_verdict"] != "over")
    parts = []
    for name, shown, unit in figures:
        low, high = (shown(summary["spread"][name][each]) for each in ("p5", "p95"))
        parts += [f"{low} to {high}{unit}"] * (low != high)
    return " and ".join(parts)


def _assumed(run: RunSettings, summary: Summary) -> RenderableType | None:
    if not summary["assumed"]:
        return None
    keys = ", ".join(key.removeprefix("reliability.") for key in summary["assumed"])
    what = "Goodput and the interval rest" if run.interval_is_auto else "Goodput rests"
    text = f"{what} on defaults from other clusters. Under reliability, set your own {keys}."
    return notes("Assumed", [text], "bold")


def _count(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def _given(run: RunSettings, summary: Summary) -> Iterator[tuple[str, list[str]]]:
    upload_s, load_s = summary["checkpoint_upload_s"], summary["checkpoint_load_s"]
    job = [counted(summary["gpus"], "GPU"), f"a step of {format_time(run.step_s)}"]
    if summary["slowed_step_time_s"]:
        job[-1] += f", or {format_time(summary['slowed_step_time_s'])} when slowed"
    mtbf_s = summary["job_mtbf_s"]
    yield "Job", [*job, f"MTBF {format_time(mtbf_s)}" if mtbf_s else "nothing fails"]
    auto = " (auto)" if run.interval_is_auto else ""
    saves = [f"never{auto}"]
    if run.interval_s < inf:
        saves = [
            f"every {format_time(run.interval_s)}{auto}",
            format_bytes(summary["checkpoint_bytes"]),
            f"pause {format_time(summary['checkpoint_pause_s'])}",
            *([f"upload {format_time(upload_s)}"] if upload_s else []),
        ]
    yield "Saves", saves
    times_s = {"detect": run.detect_s, "restart": run.restart_s, "load": load_s}
    yield "Outage", [f"{name} {format_time(time_s)}" for name, time_s in times_s.items()]
    size, noun = 1, "spare node"
    if run.racks:
        (size, free), noun = max(run.racks), "spare rack"
        yield (
            "Racks",
            [f"{len(run.racks):,}", f"{counted(size, 'node')} used and {free} spare in each"],
        )
    spares = ["unlimited spare racks" if run.racks else "unlimited spares"]
    if run.spares < inf:
        spares = [counted(int(run.spares) // size, noun)]
        spares.append(f"repair {format_time(run.repair_s)}")
    yield "Policy ", [run.policy, *spares]


def _losses(summary: Summary) -> RenderableType | None:
    lost_s = {cause: time_s for cause, time_s in summary["lost_s"].items() if time_s > 1e-6}
    rows = [
        (_LOSSES[cause], format_time(time_s), Bar(time_s / sum(lost_s.values()), "yellow"), "")
        for cause, time_s in sorted(lost_s.items(), key=lambda item: -item[1])
    ]
    total = (
        f"{format_time(sum(lost_s.values()))}, the mean of {counted(summary['trials'], 'trial')}"
    )
    return bars("Where the lost time goes", total, rows)


def _causes(summary: Summary) -> RenderableType | None:
    counts = [(cause, n) for cause, n in summary["interruptions_by_cause"].items() if n]
    if rest := counts[_CAUSES_SHOWN + 1 :] and counts[_CAUSES_SHOWN:]:
        counts[_CAUSES_SHOWN:] = [(counted(len(rest), "other cause"), sum(n for _, n in rest))]
    rows = [(cause, _count(n), Bar(n / summary["interruptions"], "red"), "") for cause, n in counts]
    return bars("What interrupts it", "in the mean trial", rows if len(rows) > 1 else [])
