"""The files that `--out` writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from simulator.cli.common import json_text
from simulator.cli.zoom import Zoom
from simulator.engine.inputs import NS
from simulator.errors import refuse
from simulator.outcome.summary import summary_of
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import AnyOutcome
from simulator.units import format_time

if TYPE_CHECKING:
    from simulator.cli.destination import Destination
    from simulator.views.plots.pictures import Pictures
    from simulator.views.trace_writers.selection import Selection

DETAIL, RANK_TRACES = "timeline-detail.png", "traces/"


@dataclass(frozen=True, eq=False)
class RunOutput:
    """What `run` found, and the parts that several of its files share."""

    outcome: AnyOutcome
    zoom: Zoom
    what_ifs: list[dict[str, Any]] | None = None

    @property
    def summary(self) -> dict[str, Any]:
        changes = {} if self.what_ifs is None else {"what_if": self.what_ifs}
        return summary_of(self.outcome) | changes

    @cached_property
    def pictures(self) -> Pictures:
        from simulator.views.plots.pictures import Pictures

        return Pictures(self.outcome)

    @cached_property
    def traced(self) -> Selection:
        from simulator.views.trace_writers.selection import select

        return select(self.outcome, *self.zoom)


def _report(answer: RunOutput) -> bytes:
    from simulator.views.html.report import run_report

    return run_report(answer.pictures, answer.what_ifs).encode()


def _trace(answer: RunOutput) -> bytes:
    from simulator.views.trace_writers.perfetto import perfetto_trace

    return perfetto_trace(answer.outcome, answer.traced).encode()


Writer = Callable[[RunOutput], bytes]

WRITERS: Mapping[str, Writer] = {
    "summary.json": lambda answer: json_text(answer.summary).encode(),
    "timeline.png": lambda answer: answer.pictures.timeline,
    "utilization.png": lambda answer: answer.pictures.utilization,
    "memory.png": lambda answer: answer.pictures.memory,
    "links.png": lambda answer: answer.pictures.links,
    "report.html": _report,
    "trace.json": _trace,
}
NAMES = (*WRITERS, DETAIL, f"{RANK_TRACES}simulated-rank-*.json.gz")


def _detail(outcome: AnyOutcome, zoom: Zoom) -> dict[str, Writer]:
    """A zoomed timeline, if one is asked for or the whole one is too dense to read."""
    from simulator.views.data.detail import detail_ranks, detail_window
    from simulator.views.plots.pictures import png
    from simulator.views.plots.timeline import plot_timeline

    if zoom.time_s and zoom.time_s[0] >= (end_s := outcome.record.end_ns / NS):
        raise refuse("--time", "starts after the run's end", f"stay within {format_time(end_s)}")
    ranks = zoom.ranks or detail_ranks(outcome)
    time_s = zoom.time_s or detail_window(outcome, ranks)
    if not (time_s or zoom.ranks):
        return {}
    return {DETAIL: lambda _: png(plot_timeline(outcome, None, ranks, time_s, critical_path=True))}


def write_outputs(answer: RunOutput, folder: Destination, progress: Progress) -> list[str]:
    """Write a run's files to a folder, and return their names."""
    from simulator.views.trace_writers.kineto import rank_traces

    files = {}
    for name, contents in {**WRITERS, **_detail(answer.outcome, answer.zoom)}.items():
        if name == "memory.png" and not answer.outcome.follows_memory:
            continue
        progress(f"writing {name}", None)
        files[name] = contents(answer)
    progress(f"writing {RANK_TRACES}", None)
    folder.write(files | {RANK_TRACES + name: data for name, data in rank_traces(answer.traced)})
    return [*files, RANK_TRACES]
