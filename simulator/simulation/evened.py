"""The same job with even microbatches, against which the cost of uneven data is measured."""

from dataclasses import replace

from schedules.build.batches import mean_shape
from schedules.build.workload import build_workload
from schedules.layers.experts import Experts
from schedules.ops import Workload
from simulator.scenario.resolve.setup import Setup


def evened_workload(setup: Setup, steps: int) -> Workload:
    """Every microbatch has the step's mean tokens, attention and expert loads."""
    job, model = setup.job, setup.job.model
    even = {
        id(each): replace(each, routing=replace(each.routing, spread=None))
        for each in model.used
        if isinstance(each, Experts)
    }
    sublayers = tuple(
        tuple(even.get(id(each), each) for each in layer) for layer in model.sublayers
    )
    data = [[mean_shape(job)] * job.microbatches] * job.mesh.dp
    job = replace(job, model=replace(model, sublayers=sublayers))
    return build_workload(job, setup.pipeline.orders, setup.pipeline.split, steps, data)
