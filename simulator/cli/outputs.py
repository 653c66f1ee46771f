"""The files that `--out` writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from simulator.cli.common import json_text
from simulator.outcome.outcome import Outcome
from simulator.outcome.summary import summary_of
from simulator.result import Result
from simulator.scenario.files import written_whole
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


def write_outputs(outcome: Outcome, folder: Path, progress: Progress) -> list[str]:
    """Each file appears whole or not at all. Returns their names."""
    for name, write in WRITERS.items():
        progress(f"writing {name}", None)
        with written_whole(folder / name) as partial:
            write(outcome, partial)
    return list(WRITERS)
