"""The published runs, each with what we predict for it when its family is left out of the fit.

benchmarks/fit_kernels.py writes the table. Post-training has a table of its own, of RL runs with
each model left out, which benchmarks/fit_rl.py writes.
"""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import log
from pathlib import Path

from simulator.outcome.trust.traits import Feature, Traits

_FIGURES = ("traffic_share", "predicted_s", "measured_s", "host_share")
_COLUMNS = "id family group gpu architecture framework gpus layout features"


@dataclass(frozen=True)
class MeasuredRun:
    """A real run, and a prediction that owes nothing to its family."""

    id: str
    family: str
    group: str  # joins the layouts of one job
    traits: Traits
    traffic_share: float
    predicted_s: float
    measured_s: float
    host_share: float = 0.0  # of the predicted step, in which the GPUs wait for their hosts

    @property
    def log_ratio(self) -> float:
        """Positive where the real run was slower than predicted."""
        return log(self.measured_s / self.predicted_s)


def _table(post_training: bool) -> Path:
    return Path(__file__).with_name("left_out_rl.csv" if post_training else "left_out.csv")


@cache
def measured_runs(post_training: bool = False) -> tuple[MeasuredRun, ...]:
    """All the rows of one table."""
    with _table(post_training).open(encoding="utf-8", newline="") as file:
        return tuple(map(_run, csv.DictReader(file)))


def _run(row: dict[str, str]) -> MeasuredRun:
    traits = Traits(
        row["gpu"],
        row["architecture"],
        row["framework"],
        int(row["gpus"]),
        tuple(map(int, row["layout"].split())),
        frozenset(Feature(*each.split(":")) for each in row["features"].split(";") if each),
    )
    figures = {name: float(row[name]) for name in _FIGURES if name in row}
    return MeasuredRun(row["id"], row["family"], row["group"], traits, **figures)


def write_measured_runs(runs: Iterable[MeasuredRun], post_training: bool = False) -> None:
    """Replace one table."""
    with _table(post_training).open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow([*_COLUMNS.split(), *_FIGURES])
        for run in runs:
            kind = run.traits
            table.writerow(
                [
                    *(run.id, run.family, run.group),
                    *(kind.gpu, kind.architecture, kind.framework, kind.gpus),
                    " ".join(map(str, kind.layout)),
                    ";".join(sorted(":".join(filter(None, each)) for each in kind.features)),
                    *(f"{run.traffic_share:.3f}", f"{run.predicted_s:.5g}", run.measured_s),
                    f"{run.host_share:.3f}",
                ]
            )
