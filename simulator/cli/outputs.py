"""The files that `--out` writes."""

from collections.abc import Callable, Mapping
from pathlib import Path

from simulator.cli.common import json_text
from simulator.outcome.outcome import Outcome
from simulator.outcome.summary import summary_of
from simulator.scenario.files import written_whole
from simulator.simulation import Progress


def _summary(outcome: Outcome, path: Path) -> None:
    path.write_text(json_text(summary_of(outcome)), encoding="utf-8")


WRITERS: Mapping[str, Callable[[Outcome, Path], None]] = {
    "summary.json": _summary,
}


def write_outputs(outcome: Outcome, folder: Path, progress: Progress) -> list[str]:
    """Each file appears whole or not at all. Returns their names."""
    for name, write in WRITERS.items():
        progress(f"writing {name}", None)
        with written_whole(folder / name) as partial:
            write(outcome, partial)
    return list(WRITERS)
