"""The kind of a job: what decides which measured runs are like it."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from schedules.build.loads import is_balanced, spread_matters
from schedules.frameworks.registry import FRAMEWORKS
from schedules.kernels import QUANTIZED
from schedules.ops import AXES
from simulator.scenario.resolve.setup import Setup
from topologies.hardware.cluster import Cluster
from topologies.hardware.gpus import GPUS

_COMMON_SUBLAYERS = {"attention", "mlp", "wide_mlp", "experts", "layer_embedding"}
# The ratio of peaks within which two GPUs are one chip, as a B200 and a GB200 are.
_SAME_CHIP = 1.15
_SLOWED_LINKS = 1.15  # a calibration's factor on links beyond this is more than noise
_FAR_S = 100e-6  # the latency of 20 km of fibre
_SLOW_BYTES_PER_S = 5e9


# The kinds of feature, each with its words. Calibrations store the words, so they must not change.
_WORDS = {
    "experts": "experts",
    "precision": "{}",
    "optimizer": "{}",
    "lora": "LoRA",
    "cp": "context parallelism",
    "documents": "uneven documents",
    "power": "a power limit",
    "offload": "offloaded {}",
    "sublayer": "{} layers",
    "flops": "a peak FLOP/s of your own",
    "routing": "natural routing",
    "far": "links between distant sites",
    "slow": "links under 40 Gb/s",
    "method": "{}",
    "generator": "generation by {}",
    "pool": "GPUs that only generate",
    "stale": "generation that runs ahead",
}
# The features that can decide a step's time alone, so that runs must agree in them to be alike.
_DECISIVE = ("offload", "routing", "far", "slow", "pool", "stale")
_METHODS = {"dpo": "DPO", "grpo": "GRPO", "ppo": "PPO"}


class Feature(NamedTuple):
    """A mechanism that only some jobs use, such as the `precision` named fp8."""

    kind: str
    name: str = ""

    @property
    def words(self) -> str:
        return _WORDS[self.kind].format(self.name)


@dataclass(frozen=True)
class Traits:
    """What a job runs on, and the mechanisms that its step time rests on."""

    gpu: str
    architecture: str
    framework: str
    gpus: int
    layout: tuple[int, ...]  # tp, cp, ep, pp and the ZeRO stage
    features: frozenset[Feature]
    slowed_links: bool = False  # by a calibration, which cannot tell NVLink from the NICs

    @property
    def kin(self) -> str:
        """Frameworks that run the same kernels, such as two releases of one, check each other."""
        return FRAMEWORKS[self.framework].kin

    @property
    def has_experts(self) -> bool:
        return Feature("experts") in self.features

    @property
    def post_trains(self) -> bool:
        return any(each.kind == "method" for each in self.features)

    @property
    def generates(self) -> bool:
        return any(each.kind == "generator" for each in self.features)

    @property
    def decisive(self) -> frozenset[Feature]:
        return frozenset(each for each in self.features if each.kind in _DECISIVE)

    @property
    def is_quantized(self) -> bool:
        return any(Feature("precision", name) in self.features for name in QUANTIZED)


def traits_of(setup: Setup) -> Traits:
    """The kind of this job."""
    job, gpu, mesh = setup.job, setup.cost_model.gpu, setup.job.mesh
    latency_s, bandwidth = _worst_link(setup)
    uses = {
        Feature("routing"): spread_matters(job) and not is_balanced(job),
        Feature("far"): latency_s > _FAR_S,
        Feature("slow"): bandwidth < _SLOW_BYTES_PER_S,
        Feature("experts"): job.model.uses("experts"),
        Feature("precision", job.precision): job.precision not in ("bf16", "fp16"),
        Feature("optimizer", job.optimizer): job.optimizer != "adam",
        Feature("lora"): job.lora is not None,
        Feature("cp"): mesh.cp > 1,
        Feature("documents"): bool(job.data and job.data.mean(job.seq_len) < job.seq_len),
        Feature("power"): gpu.clock_share < 1,
        **{Feature("offload", what): True for what in job.offload},
        **{Feature("sublayer", s.name): s.name not in _COMMON_SUBLAYERS for s in job.model.used},
        Feature("flops"): not _near(gpu.flops, GPUS.get(gpu.name, gpu).flops),
    }
    if post := job.post_training:
        uses[Feature("method", _METHODS.get(post.method, post.method))] = True
        uses |= {Feature("pool"): post.generator_gpus > 0, Feature("stale"): post.staleness > 0}
        if post.generation:
            uses[Feature("generator", post.generation.engine)] = True
    return Traits(
        gpu.name,
        gpu.architecture,
        job.framework.name,
        len(setup.gpus),
        (mesh.tp, mesh.cp, mesh.ep, mesh.pp, job.zero),
        frozenset(feature for feature, is_used in uses.items() if is_used),
        max(setup.calibration.network, setup.calibration.scale_up) > _SLOWED_LINKS,
    )


def _worst_link(setup: Setup) -> tuple[float, float]:
    """The highest latency and the lowest bandwidth between the cluster's scale-up domains."""
    cluster = setup.hardware.described
    if not setup.axes_across_domains and not setup.axes_across_sites:
        return 0, inf
    if isinstance(cluster, Cluster) and setup.axes_across_sites:
        link, limit = cluster.sites.link, cluster.sites.flow_limit
        return link.latency_s, min(link.bandwidth, limit, cluster.nic.bandwidth)
    if isinstance(cluster, Cluster):
        return cluster.nic.latency_s, cluster.nic.bandwidth
    return cluster.latency_s.max(), cluster.bandwidth.min()


def is_same_chip(a: Traits, b: Traits) -> bool:
    """Whether two jobs' GPUs compute alike, as two TPUs of one architecture may not."""
    if a.architecture != b.architecture:
        return False
    return a.gpu not in GPUS or b.gpu not in GPUS or _near(GPUS[a.gpu].flops, GPUS[b.gpu].flops)


def _near(a: float, b: float) -> bool:
    return a <= _SAME_CHIP * b and b <= _SAME_CHIP * a


def traffic_share(breakdown_s: Mapping[str, float]) -> float:
    """The share of the step in which the GPUs wait for the network."""
    return sum(breakdown_s[axis] for axis in AXES) / (sum(breakdown_s.values()) or 1)
