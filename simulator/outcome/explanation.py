"""Why the step takes as long as it does, in a few sentences."""

from collections.abc import Iterator

from schedules.job import Job
from schedules.ops import AXES
from simulator.outcome.outcome import Outcome

_NOTABLE = 0.03  # of the step
_SENTENCES = 4
_TRAFFIC = {"tp": "Tensor", "cp": "Context", "ep": "Expert", "pp": "Pipeline", "dp": "Data"}


def explain(outcome: Outcome) -> list[str]:
    """The critical path's make-up, then the largest losses on it, each with what would help."""
    step_s = outcome.step_time_s
    if outcome.abort or not step_s:
        return []
    path = {cause: time_s / step_s for cause, time_s in outcome.critical_path_s.items()}
    traffic = sum(path[axis] for axis in AXES)
    opening = f"The critical path is {1 - traffic:.0%} computing and {traffic:.0%} communication."
    losses = sorted((loss for loss in _losses(outcome, path) if loss[0] >= _NOTABLE), reverse=True)
    return [opening, *(text for _, text in losses)][:_SENTENCES]


def _losses(outcome: Outcome, path: dict[str, float]) -> Iterator[tuple[float, str]]:
    job, step_s = outcome.setup.job if outcome.setup else None, outcome.step_time_s
    for axis in AXES:
        overlap = outcome.mean_overlap_s[axis]
        hidden = overlap["hidden_s"] / overlap["traffic_s"] if overlap["traffic_s"] else 0
        name = f"{_TRAFFIC[axis]}-parallel traffic" if job else f"Traffic on {axis}"
        text = f"{name} takes {path[axis]:.0%} of it, with {hidden:.0%} of that traffic hidden"
        yield path[axis], f"{text}{_remedy(axis, job)}."
    yield path["recompute"], f"Recomputation takes {path['recompute']:.0%} of it, to save memory."
    yield (
        path["optimizer"],
        f"The optimizer takes {path['optimizer']:.0%} of it; a larger batch would spread that.",
    )

    # The path's compute beyond the busiest rank's is done while that rank waits for others.
    work = ("compute", "recompute", "optimizer")
    busy = {
        rank.actor.rank: sum(outcome.breakdown_s(rank)[w] for w in work) / step_s
        for rank in outcome.classes
    }
    busiest = max(busy, key=busy.__getitem__)
    excess = busy[busiest] - sum(outcome.mean_breakdown_s[w] for w in work) / step_s
    text = f"The load is uneven: rank {busiest} computes for {busy[busiest]:.0%} of the step"
    yield excess, f"{text}, and the mean rank for {busy[busiest] - excess:.0%}."
    if outcome.workload.pipelined:
        fill = sum(path[w] for w in work) - busy[busiest]
        remedy = "more microbatches, more chunks or a zero-bubble schedule would shorten that"
        yield fill, f"Filling and draining the pipeline takes {fill:.0%} of it; {remedy}."


def _remedy(axis: str, job: Job | None) -> str:
    if job is None:
        return ""
    can_overlap = {
        "tp": job.sequence_parallel,
        "cp": job.cp_style == "ring",
        "dp": job.mesh.replicas(False) > 1 and (job.zero > 0 or not job.framework.reduces_in_full),
    }
    if axis == "ep" and axis not in job.overlap:
        return "; dualpipe, or interleaved with training.overlap.ep, would hide more"
    if axis not in job.overlap and can_overlap.get(axis, True):
        return f"; training.overlap.{axis} would hide more"
    return (
        "; more tokens a GPU would hide more" if axis == "dp" else f"; a smaller {axis} sends less"
    )
