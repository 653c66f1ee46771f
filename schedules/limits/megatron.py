"""What Megatron-LM refuses to run, as of megatron-core 0.21.

The rules are those of its `validate_args`, its configs' own checks and its expert layer.
"""

from collections.abc import Iterator

from schedules.job import Job
from schedules.layers.dispatch import dispatcher_name
from schedules.layers.experts import Experts
from schedules.limits.rule import Rule


def rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """The rules that a job must keep. Each cause follows the words "megatron cannot"."""
    if not job.model.has_shape:
        return
    mesh, has_experts = job.mesh, job.model.uses("experts")
    yield (
        "training.overlap.pp",
        schedule == "interleaved" and mesh.pp == 2 and "pp" not in job.overlap,
        "interleave two ranks without overlapping their transfers",
        "set it to true",
    )
    yield (
        "parallel.sequence_parallel",
        has_experts and mesh.tp > 1 and not job.sequence_parallel,
        "train experts under tp without sequence parallelism",
        "set it to true",
    )
    yield (
        "parallel.expert_tp",
        has_experts and mesh.expert_tp > 1 and job.model.keys["mlp_bias"],
        "split experts that have biases",
        "use 1",
    )
    yield (
        "parallel.zero",
        job.zero > 1 and job.optimizer == "muon",
        "run Muon under its FSDP",
        "use 1",
    )
    yield (
        "training.offload",
        "activations" in job.offload and (mesh.pp > 1 or job.recompute != "none"),
        "offload whole layers' activations under a pipeline or with recomputation",
        "remove activations",
    )
    yield (
        "training.offload",
        "optimizer" in job.offload and not job.zero,
        "offload an optimizer that is not sharded",
        "set parallel.zero: 1",
    )
    can_delay = job.precision == "fp8" and job.fp8_scaling == "tensor" and not job.bf16_layers
    can_delay &= not (job.recomputes("norm") or job.recomputes("activation"))
    yield (
        "training.fp8_gather",
        job.fp8_gather and "optimizer" in job.offload and not can_delay,
        "gather quantized weights from an offloaded optimizer, except under delayed scaling",
        "remove it",
    )
    # These two are from its parallel_state.py.
    is_across = mesh.pp > 1 and mesh.order[-1] != "pp"
    yield (
        "parallel.order",
        has_experts and is_across and mesh.replicas(True) != mesh.dp,
        "put dp outside pp, unless experts have as many replicas as dp",
        "remove it",
    )
    yield (
        "parallel.shard_group",
        has_experts
        and job.zero
        and mesh.replicas(True) % (mesh.cp * mesh.dp // mesh.shards(False)),
        "keep more copies of the optimizer's state than the experts' replicas divide into",
        "use a larger group, or remove it",
    )
    is_short = job.master_dtype != "fp32" and job.activation_dtype != "fp32"
    yield (
        "training.moment_dtype" if job.moment_dtype != "fp32" else "training.master_dtype",
        (is_short or job.moment_dtype != "fp32") and (not job.zero or job.optimizer == "muon"),
        "shorten the optimizer's state, except under a sharded Adam",
        "use fp32, or Adam with parallel.zero: 1",
    )
    if has_experts and mesh.ep > 1:
        routing = job.model.sizes_of(Experts).routing
        is_deepep = dispatcher_name(job, routing.groups, routing.max_groups) == "deepep"
        yield (
            "training.capacity_factor",
            is_deepep and job.capacity_factor,
            "pad experts to a capacity under DeepEP",
            "remove it, or use another dispatcher",
        )
    if "ep" in job.overlap and mesh.ep > 1:
        obstacles = {
            "with these layers recomputed": job.recompute == "full" or job.recomputes("moe"),
            "under the all-gather dispatcher": job.dispatcher == "all-gather",
            "in fp32": job.activation_dtype == "fp32",
            "in a model with Mamba layers": job.model.uses("mamba"),
            "with several MTP modules": job.model.mtp_layers > 1,
        }
        for when, holds in obstacles.items():
            yield "training.overlap.ep", holds, f"overlap all-to-alls {when}", "set it to false"
    graphs = job.cuda_graphs
    by_layer = graphs and "step" not in graphs
    recomputed = {name for name in ("attention", "mlp", "moe") if job.recomputes(name)}
    obstacles_to_graphs = {
        "parts of layers that are recomputed whole": by_layer and job.recompute == "full",
        "parts of layers whose activations are offloaded": by_layer
        and "activations" in job.offload,
        "the router of a recomputed expert layer": "router" in graphs and job.recomputes("moe"),
        "dropout that is recomputed": job.dropout and recomputed and graphs & {"step", *recomputed},
    }
    for what, is_there in obstacles_to_graphs.items():
        yield "training.cuda_graphs", is_there, f"capture {what}", "remove one of them"
