"""The files that `--out` writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from simulator.cli.common import json_text
from simulator.cli.zoom import Zoom
from simulator.engine.inputs import NS
from simulator.errors import refuse
from simulator.outcome.outcome import Outcome
from simulator.outcome.summary import summary_of
from simulator.result import Result
from simulator.scenario.files import written_whole
from simulator.scenario.units import format_time
from simulator.simulation import Progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _summary(outcome: Outcome, path: Path) -> None:
    path.write_text(json_text(summary_of(outcome)), encoding="utf-8")


def _picture(plot: Callable[[Result], Axes]) -> Callable[[Outcome, Path], None]:
    def write(outcome: Outcome, path: Path) -> None:
        # Whatever the user's settings say, this needs no display.
        os.environ["MPLBACKEND"] = "agg"
        from simulator.views.style import save

        save(plot(Result(outcome)), path)

    return write


WRITERS: Mapping[str, Callable[[Outcome, Path], None]] = {
    "summary.json": _summary,
    "timeline.png": _picture(Result.plot_timeline),
    "utilization.png": _picture(Result.plot_utilization),
    "memory.png": _picture(Result.plot_memory),
    "links.png": _picture(Result.plot_links),
}


DETAIL = "timeline-detail.png"


def _detail(outcome: Outcome, zoom: Zoom) -> dict[str, Callable[[Outcome, Path], None]]:
    """A zoomed timeline, if one is asked for or the whole one is too dense to read."""
    from simulator.views.detail import detail_ranks, detail_window

    if zoom.time_s and zoom.time_s[0] >= (end_s := outcome.record.end_ns / NS):
        raise refuse("--time", "starts after the run's end", f"stay within {format_time(end_s)}")
    ranks = zoom.ranks or detail_ranks(outcome)
    time_s = zoom.time_s or detail_window(outcome, ranks)
    if not (time_s or zoom.ranks):
        return {}
    return {DETAIL: _picture(lambda result: result.plot_timeline(ranks=ranks, time_s=time_s))}


def write_outputs(
    outcome: Outcome, folder: Path, progress: Progress, zoom: Zoom | None = None
) -> list[str]:
    """Each file appears whole or not at all. Returns their names."""
    writers = {**WRITERS, **_detail(outcome, zoom or Zoom())}
    for name, write in writers.items():
        progress(f"writing {name}", None)
        with written_whole(folder / name) as partial:
            write(outcome, partial)
    if DETAIL not in writers and (folder / DETAIL).is_file():
        (folder / DETAIL).unlink()  # an earlier run's would pass for this one's
    return list(writers)
