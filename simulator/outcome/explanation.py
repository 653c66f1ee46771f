"""Why the step takes as long as it does, in a few sentences."""

from collections.abc import Iterator

from schedules.job import Job
from schedules.ops import AXES
from simulator.outcome.outcome import Outcome

_NOTABLE = 0.03  # of the step
_SENTENCES = 4
_WORK = ("compute", "recompute", "optimizer")
_TRAFFIC = {"tp": "Tensor", "cp": "Context", "ep": "Expert", "pp": "Pipeline", "dp": "Data"}
_FILLING = {
    "naive": "any other schedule",
    "gpipe": "more microbatches, interleaving or a zero-bubble schedule",
    "1f1b": "more microbatches, interleaving or a zero-bubble schedule",
    "interleaved": "more microbatches, more chunks or a zero-bubble schedule",
}

Loss = tuple[float, str]  # a share of the step, and a sentence on it


def explain(outcome: Outcome) -> list[str]:
    """The critical path's make-up, then the largest losses, each with what would help."""
    step_s = outcome.step_time_s
    if outcome.abort or not step_s:
        return []
    path = {cause: time_s / step_s for cause, time_s in outcome.critical_path_s.items()}
    traffic = round(100 * sum(path[axis] for axis in AXES))
    make_up = f"{100 - traffic}% computing and {traffic}% communication"
    opening = f"The critical path is {make_up if traffic else 'all computing'}."
    outside = [loss for loss in _outside_losses(outcome) if loss[0] >= _NOTABLE]
    # Beside a fault or a neighbour, advice on the layout would blame the wrong thing.
    own = [*_traffic_losses(outcome, path, advises=not outside), *_work_losses(outcome, path)]
    losses = outside + sorted((loss for loss in own if loss[0] >= _NOTABLE), reverse=True)
    return [opening, *(text for _, text in losses)][:_SENTENCES]


def _outside_losses(outcome: Outcome) -> Iterator[Loss]:
    for cause, without_s in (
        ("Faults add", outcome.healthy_step_s),
        ("Sharing links with other jobs adds", outcome.alone_step_s),
    ):
        if without_s:
            added = outcome.step_time_s / without_s - 1
            yield added, f"{cause} {added:.0%} to the step."


def _traffic_losses(outcome: Outcome, path: dict[str, float], advises: bool) -> Iterator[Loss]:
    job = outcome.setup.job if outcome.setup else None
    for axis in AXES:
        name = f"{_TRAFFIC[axis]}-parallel traffic" if job else f"Traffic on {axis}"
        remedy = f"; {_remedy(axis, job)}" if job and advises else ""
        if axis == "dp" and job and job.offload:
            alone = job.mesh.replicas(False) == 1
            name, remedy = "Offload traffic" if alone else "Data-parallel and offload traffic", ""
        # The two differ where compute runs beside the path, or where ranks differ.
        exposed = outcome.mean_breakdown_s[axis] / outcome.step_time_s
        text = f"{name} is {path[axis]:.0%} of the path"
        if abs(path[axis] - exposed) >= 0.02:
            waits = f"{exposed:.0%}" if exposed >= 0.01 else "under 1%"
            text += f", and the mean rank waits {waits} of the step for it"
        yield path[axis], f"{text}{remedy}."


def _work_losses(outcome: Outcome, path: dict[str, float]) -> Iterator[Loss]:
    redone, optimizer = path["recompute"], path["optimizer"]
    yield redone, f"Recomputation is {redone:.0%} of the path, and saves memory."
    yield optimizer, f"The optimizer is {optimizer:.0%} of the path; a larger batch dilutes it."

    def work(breakdown_s: dict[str, float]) -> float:
        return sum(breakdown_s[kind] for kind in _WORK) / outcome.step_time_s

    busiest = max(outcome.classes, key=lambda rank: work(outcome.breakdown_s(rank)))
    most, mean = work(outcome.breakdown_s(busiest)), work(outcome.mean_breakdown_s)
    text = f"rank {busiest.actor.rank} computes for {most:.0%} of the step"
    yield most - mean, f"The load is uneven: {text}, and the mean rank for {mean:.0%}."
    if outcome.setup and outcome.workload.pipelined:
        # The path's compute beyond the busiest rank's is done while that rank waits for others.
        fill = sum(path[kind] for kind in _WORK) - most
        bubble = outcome.mean_breakdown_s["bubble"] / outcome.step_time_s
        text = f"Filling and draining the pipeline takes {fill:.0%} of the step"
        if bubble - fill >= 0.01:
            text += f", within a bubble of {bubble:.0%}"
        remedy = _FILLING.get(outcome.setup.pipeline.name, "more microbatches")
        yield fill, f"{text}; {remedy} would lower that."


def _remedy(axis: str, job: Job) -> str:
    can_overlap = {
        "tp": job.sequence_parallel,
        "cp": job.cp_style == "ring",
        "dp": job.mesh.replicas(False) > 1 and (job.zero > 0 or not job.framework.reduces_in_full),
    }
    if axis == "ep" and axis not in job.overlap:
        return "dualpipe, or interleaved with training.overlap.ep, gives up SMs to hide it"
    if axis not in job.overlap and can_overlap.get(axis, True):
        return f"turning on training.overlap.{axis} would hide more of it"
    return {
        "dp": "more tokens in each microbatch would hide more of it",
        "pp": "fewer stages or chunks would mean fewer hops",
    }.get(axis, f"a smaller {axis} would send less")
