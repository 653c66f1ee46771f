"""Settings that cannot go together under any framework."""

from collections.abc import Iterator

from schedules.build.layers import distinct_layers
from schedules.job import Job
from schedules.keys import Flaw
from schedules.optimizers.registry import OPTIMIZERS
from schedules.policies.model_state import updates_on_cpu


def refusals(job: Job) -> Iterator[Flaw]:
    """What no framework can do."""
    if job.optimizer_in_backward and (job.microbatches > 1 or job.mesh.pp > 1):
        cause = "frees each gradient at once, so it cannot accumulate microbatches or use pp"
        fix = f"use pp 1 and batch.micro: {job.micro * job.microbatches}, or remove it"
        yield Flaw("training.optimizer_in_backward", cause, fix)
    if job.optimizer_in_backward and "optimizer" in job.offload:
        cause = "is not modelled together with an offloaded optimizer"
        yield Flaw("training.optimizer_in_backward", cause, "remove one of them")
    if "parameters" in job.offload and job.zero < 3:
        cause = "parameters needs weights that are gathered layer by layer"
        yield Flaw("training.offload", cause, "set parallel.zero: 3")
    if updates_on_cpu(job) and not OPTIMIZERS[job.optimizer].runs_on_cpu:
        cause = f"{job.optimizer} on the CPU is not modelled"
        yield Flaw("training.offload", cause, "remove optimizer")
    if job.fp8_gather and job.zero and job.precision == "fp8" and job.fp8_scaling == "row":
        cause = "needs one scale for all shards of a weight, which row scaling lacks"
        yield Flaw("training.fp8_gather", cause, "use fp8_scaling: tensor, or remove it")
    if job.lora and not job.model.has_shape:
        fix = "give the model's shape, or time the layer with its adapters"
        yield Flaw("training.lora", "a profiled model has no matrices to adapt", fix)
    elif job.lora and not trains_weights(job):
        cause = "names no projection that a layer has, so nothing would train"
        yield Flaw("training.lora.targets", cause, "list some of q, k, v, out and mlp")


def trains_weights(job: Job) -> bool:
    """Whether any weight of any layer is trained."""
    return any(weight.trained for layer in distinct_layers(job) for weight in layer.weights)
