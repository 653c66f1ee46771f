"""The values that are worth trying for each key. docs/planning.md names the keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from schedules.frameworks.registry import beyond_the_framework, offers
from schedules.job import Job
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.idle_keys import unused_keys
from simulator.scenario.resolve.layout import divisors
from simulator.scenario.schema.sections import CP_STYLES
from topologies.hardware.gpus import Gpu

POOL = "post_training.generation.gpus"
_POOL_PARTS = 8  # a generator's own GPUs are some eighths of the job's
_MOST_TP = 16  # or a whole scale-up domain
_LEAST_CP_TOKENS = 1024  # of a sequence, on one rank
_BLACKWELL = {"blackwell", "blackwell-ultra"}
# The scopes of `training.cuda_graphs`, each with the sublayer that it needs.
_GRAPH_SCOPES = {"mlp": "mlp", "router": "experts", "mamba": "mamba"}


def domain_gpus(hardware: Hardware) -> int:
    """Return how many GPUs share a scale-up domain."""
    return getattr(hardware.described, "gpus_per_domain", None) or max(map(len, hardware.nodes))


def examples(job: Job, sequences: int) -> int:
    """Return so many sequences as the batch's keys count them, which under DPO is in pairs."""
    return sequences // (job.post_training.sequences_per_example if job.post_training else 1)


def degrees(job: Job, domain: int, gpus: int) -> dict[str, list[int]]:
    """Return the degrees of each axis that divide so many GPUs, the smallest first."""
    model = job.model
    experts = model.keys["experts"] if model.uses("experts") else 1
    most = {
        "tp": max(_MOST_TP, domain) if model.has_shape else 1,
        "cp": max(2, job.seq_len // _LEAST_CP_TOKENS) if model.has_shape else 1,
        "pp": model.layers + 2,
    }
    every = divisors(gpus)
    found = {axis: [n for n in every if n <= limit] for axis, limit in most.items()}
    return found | {"ep": [n for n in every if experts % n == 0]}


def pools(job: Job, gpus: int, runs_ahead: bool) -> list[int]:
    """Return how many of these GPUs a generator may have to itself.

    With 0 it shares them all, and cannot run ahead, which would change what is learnt.
    """
    generation = job.post_training and job.post_training.generation
    parts = _POOL_PARTS if generation and generation.engine == "vllm" else 1
    return sorted({gpus * n // parts for n in range(parts)} - ({0} if runs_ahead else set())) or [0]


def generator_degrees(job: Job, domain: int, gpus: int) -> dict[str, list[int]]:
    """Return the degrees of a generator on so many GPUs, the smallest first."""
    assert job.post_training and job.post_training.generation
    if job.post_training.generation.engine != "vllm":
        return {"tp": [1], "ep": [1]}
    every, heads = degrees(job, domain, gpus), job.model.keys.get("heads", 1)
    return {"tp": [n for n in every["tp"] if heads % n == 0], "ep": every["ep"]}


def light_recomputations(job: Job, any_layout: bool = False) -> Iterator[Overrides]:
    """Yield the kinds of recomputation that redo less than whole layers, the lightest first."""
    if not job.model.has_shape:
        return

    def is_native(module: str) -> bool:
        alone = replace(job, recompute="selective", recompute_modules=frozenset([module]))
        return all(x.key != "training.recompute_modules" for x in beyond_the_framework(alone, None))

    cheap = ["norm", "activation", *["mla"] * any(map(job.model.uses, ("mla", "dsa")))]
    cheap = [module for module in cheap if any_layout or is_native(module)]
    # A fused attention kernel keeps next to nothing, so there is nothing to gain by redoing it.
    for modules in (
        [["attention"], ["attention", *cheap]] if job.attention == "unfused" else [cheap]
    ):
        if modules:
            yield {"training.recompute": "selective", "training.recompute_modules": modules}
    yield {"training.recompute": "per-op"}


def recomputed_layers(layers: int, parts: int) -> list[int]:
    """Return the counts that cut so many layers into equal parts, without none and all."""
    return sorted({layers * n // parts for n in range(1, parts)} - {0})


def switches(job: Job, gpus: Sequence[Gpu], domain: int) -> dict[str, list[Any]]:
    """Return the values of each key that is independent of the layout, the usual best first.

    None is the key's default. A key that can do nothing in this job is left out.
    """
    mesh, model = job.mesh, job.model
    if not model.has_shape:
        return {}
    architectures = {gpu.architecture for gpu in gpus}
    libraries = ["hybridep", "deepep"] * (architectures <= {"hopper", *_BLACKWELL})
    scopes = ["attention", *(scope for scope, kind in _GRAPH_SCOPES.items() if model.uses(kind))]
    graphs = [None, scopes, *[["step"]] * (not job.data or job.packing != "padded")]
    # A fused norm costs nothing, so every layout has it if the framework can be told to.
    is_fused = "norm" in job.framework.layers.fusions or job.is_compiled or model.norm != "rmsnorm"
    norm = ["norm"] * (not is_fused and offers(job.framework, "training.fusions", "norm"))
    experts = [["experts", *norm]] * (model.uses("experts") and architectures <= _BLACKWELL)
    losses = dict.fromkeys(["fused", job.framework.layers.loss, "chunked", "fused-linear"])
    values: dict[str, list[Any]] = {
        "training.dispatcher": [*libraries, "all-to-all", "all-gather"] * (mesh.ep > 1),
        "training.overlap.tp": [True, None] * (mesh.tp <= domain),  # it copies within a domain
        "training.loss": list(losses) * job.framework.real,
        "parallel.order": [None, "tp-cp-pp-dp"] * (min(mesh.pp, mesh.dp) > 1),
        "parallel.cp_style": [None, *(x for x in CP_STYLES if x != job.cp_style)] * (mesh.cp > 1),
        "training.overlap.dp": [None, False],
        "training.overlap.cp": [None, False],
        "training.overlap.pp": [None, False] * (mesh.pp > 1),
        "training.cuda_graphs": graphs * (not job.on_ideal_gpu),
        "training.fusions": [norm or None, *experts],
    }
    unused = unused_keys(job)
    return {key: each for key, each in values.items() if each and key not in unused}
