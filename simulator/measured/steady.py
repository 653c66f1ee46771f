"""Finds the steady step among the times that a log gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median_low
from typing import NamedTuple

_STEADY_WITHIN = 0.1  # of the median; further off is warm-up, a checkpoint or an evaluation
_SAME_BATCH_WITHIN = 0.05
RESTARTED = "The run starts again, so only its last part counts."


@dataclass(frozen=True)
class TrainingLog:
    """What a training log measured."""

    format: str  # megatron, torchtitan or transformers
    step_time_s: float  # the steady step: without warm-up and outliers
    steps: int  # how many logged step times that is the mean of
    peak_memory_bytes: float | None  # allocated
    reserved_memory_bytes: float | None
    notes: list[str]


class Reading(NamedTuple):
    """A clock's time after a step, and what else the run had done by then."""

    step: int
    time_s: float
    rounding_s: float = 0
    evaluated_s: float = 0
    checkpoints: int = 0


class Stretch(NamedTuple):
    """The time that some steps took together."""

    time_s: float
    steps: int = 1
    rounding_s: float = 0
    has_checkpoint: bool = False


def stretches(readings: Iterable[Reading]) -> list[Stretch]:
    """Take the times between readings, without evaluations and without the first step."""
    return [
        Stretch(
            end.time_s - start.time_s - (end.evaluated_s - start.evaluated_s),
            end.step - start.step,
            end.rounding_s,
            end.checkpoints > start.checkpoints,
        )
        for start, end in pairwise(readings)
        if end.step > start.step > 0 and end.time_s >= start.time_s
    ]


def other_batch(logged: float | None, given: float | None, unit: str) -> list[str]:
    """Return a note if the log's batch is not the scenario's."""
    if logged and given and abs(logged / given - 1) > _SAME_BATCH_WITHIN:
        return [f"The log has {logged:,.0f} {unit}, but the scenario has {given:,.0f}."]
    return []


def steady(
    framework: str,
    found: Sequence[Stretch],
    notes: list[str],
    allocated_bytes: float | None = None,
    reserved_bytes: float | None = None,
) -> TrainingLog | None:
    """Average the stretches that are near the median, as far as their rounding can tell."""
    if not found:
        return None
    if not (clean := [each for each in found if not each.has_checkpoint]):
        notes = [*notes, "Every logged step time includes a checkpoint. Log more often."]
    usual_s = median_low(each.time_s / each.steps for each in clean or found)
    kept = [
        each
        for each in clean or found
        if abs(each.time_s - usual_s * each.steps)
        <= _STEADY_WITHIN * usual_s * each.steps + each.rounding_s
    ]
    if _mean_s(kept) <= 0:
        return None
    if left_out := len(found) - len(kept):
        notes = [
            *notes,
            f"Left out, as checkpoints or over {_STEADY_WITHIN:.0%} from the median: {left_out:,} "
            f"of {len(found):,} step times. The mean of all is {_mean_s(found):.4g} s.",
        ]
    return TrainingLog(framework, _mean_s(kept), len(kept), allocated_bytes, reserved_bytes, notes)


def _mean_s(found: Sequence[Stretch]) -> float:
    return fmean(each.time_s / each.steps for each in found) if found else 0
