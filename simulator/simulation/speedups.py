"""Changes that may shorten a job's step, chosen by where its time goes. Only a replay can tell."""

from collections.abc import Iterator

from schedules.frameworks.choices import offers
from schedules.ops import AXES
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.changes import Settings, change_of

Speedups = Iterator[tuple[str, Settings]]  # each with its name

_NOTABLE = 0.02  # of the step, for a cost to be worth a replay


def usual_speedups(outcome: DescribedOutcome) -> Speedups:
    """The changes that are shown whether or not they help."""
    job = outcome.setup.job
    exposed = [axis for axis in AXES if outcome.mean_breakdown_s[axis] and axis not in job.overlap]
    keys = [f"training.overlap.{axis}" for axis in exposed if axis != "ep"]
    if usable := [key for key in keys if change_of(outcome, {key: True})]:
        yield "overlap on", dict.fromkeys(usable, True)
    if "ep" in exposed:  # hiding all-to-alls takes SMs and may not pay, so it is tried apart
        yield "expert overlap on", {"training.overlap.ep": True}
    if job.recompute != "none":
        yield "no recomputation", {"training.recompute": "none"}


def further_speedups(outcome: DescribedOutcome) -> Speedups:
    """The changes that are shown only if they help. All keep the GPUs, batch and numerics."""
    setup = outcome.setup
    assert setup
    job, times_s = setup.job, outcome.mean_breakdown_s | {"host": outcome.mean_host_wait_s}
    costs = {name for name, time_s in times_s.items() if time_s > _NOTABLE * outcome.step_time_s}
    if "bubble" in costs:
        yield from _on_the_bubble(setup)
    if not job.model.has_shape:  # a profile's times are as given
        return
    for axis in ("tp", "cp", "ep", "pp"):
        degree = getattr(job.mesh, axis)
        if degree % 2 == 0 and ("bubble" if axis == "pp" else axis) in costs:
            yield f"{axis} {degree // 2}", {f"parallel.{axis}": degree // 2}
    if job.zero != 1 and costs & {"dp", "optimizer"} and offers(job.framework, "ZeRO-1"):
        yield "ZeRO-1", {"parallel.zero": 1}
    if job.microbatches % 2 == 0:
        yield "larger microbatches", {"batch.micro": 2 * job.micro}
    for kind in ("selective", "per-op"):
        if job.recompute == "full" and offers(job.framework, kind):
            yield f"{kind} recomputation", {"training.recompute": kind}
    if job.offload:
        yield "no offload", {"training.offload": None}
    if not job.compile and offers(job.framework, "compile"):
        yield "torch.compile", {"training.compile": True}
    if "host" in costs and not job.cuda_graphs and offers(job.framework, "cuda_graphs"):
        yield "CUDA graphs", {"training.cuda_graphs": ["attention"]}
    if job.data and job.packing == "packed":
        yield "balanced packing", {"batch.packing": "balanced"}


def _on_the_bubble(setup: Setup) -> Speedups:
    job, pipeline, given = setup.job, setup.pipeline, setup.section.parallel
    # A list of layers is for one number of stages.
    split = {"parallel.layer_split": "balanced"} if isinstance(given.layer_split, list) else {}
    for name in ("1f1b", "zb-h1", "zb-v"):
        if name != pipeline.name and (name != "1f1b" or pipeline.name == "naive"):
            yield f"schedule {name}", {"parallel.schedule": name, **split}
    chunks = 2 * pipeline.chunks if pipeline.name == "interleaved" else 2
    interleaved = {"parallel.schedule": "interleaved", "parallel.virtual_stages": chunks}
    yield f"{chunks} interleaved chunks", interleaved | split
    if given.layer_split != "balanced":
        yield "balanced stages", {"parallel.layer_split": "balanced"}
    if job.micro % 2 == 0 and job.model.has_shape:
        yield "smaller microbatches", {"batch.micro": job.micro // 2}
