"""What a job must be like for a key to have an effect. Keys list these under `applies`."""

from schedules.keys import Condition

SHAPE = Condition(lambda job: job.model.has_shape, "on a profiled model")
WEIGHTS = Condition(
    lambda job: job.model.has_weights, "on a profiled model without parameters", quiet=True
)
REPLICAS = Condition(
    lambda job: max(job.mesh.replicas(False), job.mesh.replicas(job.model.uses("experts"))) > 1,
    "without data-parallel replicas",
    quiet=True,
)
TP = Condition(lambda job: job.mesh.tp > 1, "without tp")
CP = Condition(lambda job: job.mesh.cp > 1, "without cp")
PP = Condition(lambda job: job.mesh.pp > 1, "without pp")
EP = Condition(lambda job: job.mesh.ep > 1, "without ep")
ZERO = Condition(lambda job: job.zero, "without ZeRO")
SEQUENCE_PARALLEL = Condition(lambda job: job.sequence_parallel, "without sequence parallelism")
RING = Condition(lambda job: job.mesh.cp > 1 and job.cp_style == "ring", "without ring attention")
SHARDED_WEIGHTS = Condition(lambda job: job.gathers_weights, "unless weights are sharded")
BUCKETS = Condition(lambda job: not job.gathers_weights, "where each layer is its own bucket")
GATHERS_BUCKETS = Condition(
    lambda job: (
        job.zero
        and not job.gathers_weights
        and job.sharding.updated_weights == "buckets"
        and "dp" in job.overlap
    ),
    "unless ZeRO gathers updated weights in buckets, with overlap.dp",
)
SELECTIVE = Condition(lambda job: job.recompute == "selective", "without recompute: selective")
FULL_RECOMPUTE = Condition(lambda job: job.recompute == "full", "without recompute: full")


def sublayer(*names: str, otherwise: str = "") -> Condition:
    """The condition that some layer has a sublayer of one of these kinds."""
    otherwise = otherwise or f"where no layer has {names[0]}"
    return Condition(lambda job: any(map(job.model.uses, names)), otherwise)


def quiet(condition: Condition) -> Condition:
    """The same condition, with no warning for a key that is only set to its default."""
    return condition._replace(quiet=True)
