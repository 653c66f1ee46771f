"""What the views of a whole training run show beside its summary."""

from dataclasses import dataclass
from typing import NamedTuple

Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class RunSettings:
    """The settings of a training run, with every default filled in."""

    name: str
    gpus: int
    step_s: float
    step_tokens: int
    work_s: float  # healthy training time to finish; infinite if the run has a fixed duration
    interval_s: float  # between checkpoints; infinite if there are none
    interval_is_auto: bool
    policy: str
    detect_s: float
    restart_s: float
    repair_s: float
    spares: float
    racks: list[tuple[int, int]]  # the nodes that the job uses in each, and those that are free


class TrialProgress(NamedTuple):
    """One trial, as the plot of progress draws it."""

    curve: Curve  # seconds of training kept, against wall time
    interruptions: int
    goodput: float
