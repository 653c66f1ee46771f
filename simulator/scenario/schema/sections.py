"""The sections of a scenario, from which docs/scenario.md is generated.

The keys of `model` and `training` are declared in `schedules`, beside the code that reads them.
"""

from typing import Annotated, Any

from schedules import conditions as when
from schedules import post_training_keys, training
from schedules.documents import PACKINGS
from schedules.frameworks.registry import FRAMEWORKS, SHARDINGS
from schedules.keys import Condition
from schedules.layers.backbone import MAX_LAYERS, Backbone
from schedules.layers.registry import SUBLAYERS
from schedules.layers.timed import Timed
from schedules.pipelines.registry import AUTO, SCHEDULES
from simulator import units
from simulator.errors import refuse
from simulator.scenario.schema import chips, forms
from simulator.scenario.schema.calibration import Calibration
from simulator.scenario.schema.declared import Fields, extended, fields_of, section_of
from simulator.scenario.schema.faults import Fault
from simulator.scenario.schema.fields import (
    Bandwidth,
    Capacity,
    Count,
    Duration,
    Factor,
    Flag,
    Flops,
    Index,
    Listed,
    Loosely,
    Reads,
    Section,
    Text,
    Time,
    key,
    one_of,
    ranged,
    shorthand,
)
from simulator.scenario.schema.reliability import Reliability
from topologies.collectives.plans import ALGORITHMS
from topologies.hardware.gpus import GPUS
from topologies.hardware.presets import CLUSTERS, FABRICS

FORMAT_VERSION = 1
CP_STYLES = ("ring", "all-gather", "ulysses")
MAX_GPUS = 262_144

Layers = Annotated[int, ranged(units.whole, 1, MAX_LAYERS, "integer")]
Gpus = Annotated[int, ranged(units.whole, 1, MAX_GPUS, "integer")]
PerNode = Annotated[int, ranged(units.whole, 1, 1024, "integer")]


def _version(value: Any) -> int:
    if units.whole(value) != FORMAT_VERSION:
        fix = f"this release reads version {FORMAT_VERSION}; a later version needs a later release"
        raise refuse("", f"format version {value} is not known", fix)
    return FORMAT_VERSION


def _model_fields() -> Fields:
    """The keys of the backbone and of every kind of sublayer. A preset supplies their defaults."""
    fields = fields_of(Backbone, with_defaults=False)
    for name, kind in SUBLAYERS.items():
        if kind.has_table:
            summary = (kind.__doc__ or "").splitlines()[0].rstrip(".")
            users = [other for other, each in SUBLAYERS.items() if name in each.builds_on]
            used = when.sublayer(name, *users, otherwise=f"unless model.layer_types names {name}")
            fields[name] = section_of(kind, with_defaults=False) | None, key(None, summary, (used,))
        else:
            fields |= fields_of(kind, with_defaults=False)
    tables: Any = list[section_of(Timed)]  # type: ignore[misc]
    description = "measured layers instead of a shape: one table, or a list with one a layer"
    return fields | {"profile": (Annotated[tables, Listed] | None, key(None, description))}


@extended(_model_fields())
class Model(Section):
    preset: Text | None = key(None, "a preset's name, or the path of a Hugging Face config")


class Gpu(Section):
    name: Annotated[str, Reads(chips.gpu_name, enum=list(GPUS))] | None = key(
        None, "a known GPU (the preset's)"
    )
    flops: Flops | None = key(None, "dense 16-bit peak", (when.quiet(when.SHAPE),))
    memory: Capacity | None = key(None, "capacity")
    memory_bandwidth: Bandwidth | None = key(None, "peak", (when.WEIGHTS,))
    power_limit: Annotated[float, ranged(units.watts, 1, 1e5)] | None = key(
        None,
        "a cap, such as 500W, which slows GEMMs and attention (the GPU's rating)",
        (when.SHAPE,),
    )


class Fabric(Section):
    kind: Annotated[str, one_of(*FABRICS)] | None = key(None, "(the preset's)")
    oversubscription: Annotated[list[Factor], Listed] | None = key(
        None, "the top tier's, or a list for leaves and spines (1)"
    )
    switch_ports: Annotated[int, ranged(units.whole, 4, 4096, "integer")] = key(
        64, "a switch's radix"
    )
    planes: Annotated[int, ranged(units.whole, 1, 16, "integer")] = key(
        1, "copies of the fabric, among which each NIC is split"
    )
    nodes_per_leaf: Gpus | None = key(None, "(what the ports allow: 32 on rails, 4 on a fat tree)")
    nodes_per_pod: Gpus | None = key(
        None, "nodes under one set of spines, or in a dragonfly's group (what the ports allow)"
    )
    shape: Annotated[Any, Reads(forms.torus_shape, type=["array", "string"])] = key(
        None, "one pod of a torus, as in 8x16x32 (near a cube)"
    )
    routing: Annotated[str, one_of("adaptive", "ecmp", "valiant")] = key(
        "adaptive",
        "whether a flow is spread, hashed onto one path, or sent by a random group",
    )
    queue_pairs: PerNode = key(1, "pieces of a flow that ecmp hashes separately")
    lossless: Flag = key(True, "under ecmp, an incast pauses the links that feed it, as on RoCE")
    latency: Annotated[float, Reads(forms.hop_latency, type=["number", "string"])] | None = key(
        None, "one hop's time, or `infiniband`, `roce` or `efa` (the preset's)"
    )


class Sites(Section):
    count: Annotated[int, ranged(units.whole, 1, 64, "integer")] = key(
        1, "equal sites, among which `gpus` is divided"
    )
    bandwidth: Bandwidth | None = key(None, "the whole rate between two sites, in each direction")
    # The bound is twice a geostationary hop, and stops a bare 5 from meaning five seconds.
    latency: Annotated[float, ranged(units.seconds, 0, 0.5)] = key(
        0, "one way; fibre adds 4.9 us a km"
    )
    flow_limit: Bandwidth | None = key(None, "the most that one flow gets between sites (no limit)")


Price = Annotated[float, ranged(units.price, 0, 1e12)]


class Prices(Section):
    gpu: Price | None = key(None, "with its share of the server and NICs (left out)")
    switch_port: Price | None = key(None, "a switch's price over its ports (left out)")
    cable: Price | None = key(None, "with the optics at both ends (left out)")


class Cluster(Section):
    preset: Annotated[str, Reads(chips.preset_name, enum=list(CLUSTERS))] | None = key(
        None, "the kind of node and fabric, from `clustersim list`"
    )
    gpus: Gpus | None = key(None, "how many GPUs there are; part of a node will do")
    gpus_per_node: PerNode | None = key(None, "(the preset's)")
    gpus_per_domain: Gpus | None = key(
        None, "GPUs under one NVLink switch (a node; on NVL72, enough of a rack for whole groups)"
    )
    nics_per_node: PerNode | None = key(None, "(in the preset's proportion to GPUs)")
    nic_bandwidth: Bandwidth | None = key(None, "one NIC's line rate (the preset's)")
    scale_up_bandwidth: Bandwidth | None = key(None, "one GPU's NVLink or the like")
    host_memory: Capacity | None = key(None, "a node's memory, for offload (the preset's)")
    gpu: Annotated[Gpu, shorthand("name")] = key(
        Gpu, "another GPU's name, or changes to the preset's"
    )
    fabric: Annotated[Fabric, shorthand("kind")] = key(Fabric, "the network between nodes")
    sites: Sites = key(Sites, "several data centres, each with this fabric")
    prices: Prices = key(Prices, "purchase prices, in any one currency")
    collective_algorithm: Annotated[str, one_of(*ALGORITHMS, nvls="in-switch")] | None = key(
        None, "used wherever it applies (NCCL's choice)"
    )
    graph: Annotated[Any, Reads(forms.graph, type=["string", "object"])] = key(
        None, "your own, instead of a preset: GraphML, node-link JSON, or a networkx graph"
    )


class Placement(Section):
    gpus: Gpus | None = key(None, "the job's GPUs (all that are free)")
    nodes: Annotated[Any, Reads(forms.nodes, type=["string", "array"])] = key(
        "packed", "`packed`, `scattered` (at random, by the seed), or a list of node numbers"
    )


class Documents(Section):
    lengths: Annotated[Any, Reads(forms.lengths, type=["array", "string"])] = key(
        None, "a list of lengths, or a file with one a line"
    )
    median: Count | None = key(None, "the median of log-normal lengths")
    sigma: Annotated[float, ranged(units.number, 0, 10)] | None = key(
        None, "the standard deviation of their logarithm"
    )


_UNEVEN = Condition(lambda job: job.data or job.generated, "without batch.documents", quiet=True)
_DEALT = Condition(
    lambda job: job.packing != "balanced" or job.mesh.dp > 1 or job.microbatches > 1,
    "as balanced with one replica and one microbatch",
    quiet=True,
)


class Batch(Section):
    global_: Count | None = key(None, "sequences, not tokens, in a step", alias="global")
    micro: Count = key(1, "sequences in a microbatch")
    seq_len: Count | None = key(None, "tokens in a sequence")
    documents: Annotated[Documents, Loosely(forms.documents)] | None = key(
        None, "documents' lengths in tokens, cut at seq_len (one a sequence)", (when.SHAPE,)
    )
    packing: Annotated[str, one_of(*PACKINGS)] | None = key(
        None, "how documents become sequences (packed)", (when.SHAPE, _UNEVEN, _DEALT)
    )


_SHARDS = Condition(
    # Even one rank keeps its state another way when its weights are gathered layer by layer.
    lambda job: when.REPLICAS.holds(job) or job.zero >= 2,
    when.REPLICAS.otherwise,
    quiet=True,
)
_PREDICTS = Condition(lambda job: job.model.mtp_layers, "without model.mtp_layers")
_OVERLAPS_DP = Condition(lambda job: "dp" in job.overlap, "without overlap.dp", quiet=True)
_CAN_OVERLAP_DP = Condition(
    lambda job: job.zero or job.framework.sharding.overlaps_at_stage_0, "at stage 0 under deepspeed"
)
_SEVERAL_AXES = Condition(
    lambda job: sum(getattr(job.mesh, axis) > 1 for axis in job.mesh.order) > 1,
    "with only one axis",
    quiet=True,
)


class Parallel(Section):
    tp: Gpus = key(1, "tensor parallelism")
    cp: Gpus = key(1, "context parallelism")
    pp: Gpus = key(1, "pipeline parallelism")
    ep: Gpus = key(1, "expert parallelism; it reuses a stage's ranks")
    expert_tp: Gpus = key(1, "tensor parallelism within an expert")
    dp: Gpus | None = key(None, "data parallelism; checked if given (gpus / (tp × cp × pp))")
    zero: Annotated[int, ranged(units.whole, 0, 3, "integer")] | None = key(
        None,
        "ZeRO stage: 0 is DDP, 3 FSDP (the lowest that the framework needs)",
        (when.WEIGHTS, _SHARDS),
    )
    shard_group: Gpus | None = key(
        None,
        "shard over this many ranks and replicate beyond (all)",
        (when.ZERO, when.WEIGHTS, when.REPLICAS),
    )
    bucket_size: Capacity | None = key(
        None,
        "bytes of gradient in a bucket (the framework's)",
        (when.BUCKETS, when.WEIGHTS, when.REPLICAS),
    )
    prefetch: Annotated[int, ranged(units.whole, 0, 10_000, "integer")] = key(
        1,
        "layers that FSDP gathers ahead",
        (when.SHARDED_WEIGHTS, when.WEIGHTS, when.REPLICAS, _OVERLAPS_DP),
    )
    sequence_parallel: Flag | None = key(
        None, "split norms and residuals too (true, if the framework can)", (when.TP,)
    )
    cp_style: Annotated[str, one_of(*CP_STYLES)] | None = key(
        None, "how context-parallel ranks share attention (ring; ulysses on DeepSpeed)", (when.CP,)
    )
    order: Annotated[str, Reads(forms.axis_order, type="string")] = key(
        "tp-cp-dp-pp", "axes, innermost first", (_SEVERAL_AXES,)
    )
    schedule: Annotated[
        Any, Reads(forms.schedule, type=["string", "array"], examples=[*SCHEDULES, AUTO])
    ] = key(
        None,
        "a PyTorch CSV, a list of its rows, a function, or a name (1f1b, or interleaved)",
    )
    memory_limit: Capacity | None = key(
        None, "the peak that `schedule: auto` or a plan must stay within (what fits)"
    )
    virtual_stages: Layers | None = key(
        None, "stages on each pipeline rank (2 if the schedule interleaves, else 1)"
    )
    microbatch_group: Count | None = key(
        None, "microbatches interleaved together (the framework's)", (when.PP,)
    )
    layer_split: Annotated[Any, Reads(forms.layer_split, type=["string", "array"])] = key(
        "even", "`even`, `ends-lighter`, `balanced`, or the layers of each stage"
    )
    mtp_stage: Index | None = key(
        None,
        "the stage, from 0, that holds multi-token prediction (the last)",
        (_PREDICTS, when.PP),
    )


class Overlap(Section):
    dp: Flag = key(
        True,
        "gathers and reductions run beside compute",
        (_CAN_OVERLAP_DP, when.WEIGHTS, when.REPLICAS),
    )
    weights: Flag = key(
        True,
        "ZeRO-1's gathers of the updated weights do too",
        (when.GATHERS_BUCKETS, when.WEIGHTS, when.REPLICAS),
    )
    tp: Flag = key(
        False,
        "sequence-parallel gathers and scatters run beside their GEMMs",
        (when.SEQUENCE_PARALLEL,),
    )
    cp: Flag = key(True, "ring attention's transfers run beside attention", (when.RING,))
    pp: Flag | None = key(
        None,
        "a stage goes on while it sends (true, but in megatron's 1f1b)",
        (when.quiet(when.PP),),
    )
    ep: Flag | None = key(None, "paired passes hide all-to-alls (true for DualPipe, else false)")
    steps: Flag | None = key(
        None,
        "a stage steps its optimizer without waiting for the others (true for zb-h2, else false)",
        (when.PP,),
    )


@extended(fields_of(training.Training))
class Training(Section):
    framework: Annotated[str, one_of(*FRAMEWORKS)] = key("megatron", "whose behaviour to follow")
    sharding: Annotated[str, one_of(*SHARDINGS)] | None = key(
        None, "whose data parallelism (the framework's own)"
    )
    overlap: Overlap = key(Overlap, "which traffic may run beside compute")


class Responses(Documents):
    mean: Annotated[float, ranged(units.number, 1, 1e9)] | None = key(
        None, "the mean length alone; a tail is assumed"
    )


@extended(fields_of(post_training_keys.PostTraining))
class PostTraining(Section):
    responses: Annotated[Responses, Loosely(forms.documents)] | None = key(
        None, "their lengths without the prompt, cut to fit seq_len (all fill it)"
    )
    teacher: Annotated[Model, shorthand("preset")] | None = key(
        None, "as `model`; it is laid out as the student is", (post_training_keys.DISTILS,)
    )


class JobSection(Section):
    name: Text | None = key(None, "a title for tables and plots")
    model: Annotated[Model, shorthand("preset")] = key(
        Model, "a preset, a Hugging Face name, the path of a config.json, or a table"
    )
    batch: Batch = key(Batch, "microbatches a step = global / (dp × micro)")
    parallel: Parallel = key(Parallel, "the layout")
    training: Training = key(Training, "the software")
    post_training: Annotated[PostTraining, shorthand("method")] | None = key(
        None, "DPO, distillation or RL, in place of plain training"
    )
    placement: Annotated[Placement, shorthand("nodes")] = key(Placement, "which GPUs the job gets")
    start: Time = key(0, "when the job begins")


class Scenario(JobSection):
    version: Annotated[int, Reads(_version, type="integer")] = key(1, "the format's version")
    cluster: Annotated[Cluster, shorthand("preset")] = key(Cluster, "the hardware")
    recording: Annotated[Any, Reads(forms.recording, type="string")] = key(
        None, "a recording or one rank's trace, in place of model, batch, parallel and training"
    )
    steps: Count = key(1, "training steps to simulate")
    calibration: Annotated[Calibration, shorthand("file")] = key(
        Calibration, "factors on predicted times: a file's path, or a table"
    )
    cost_model: Annotated[Any, Reads(forms.cost_model, type="string")] = key(
        None, "your own `simulator.CostModel`, from Python only"
    )
    seed: Index = key(0, "seeds everything random")
    jobs: list[JobSection] = key(
        [], "several jobs on the cluster; job keys at the top are their defaults"
    )
    faults: Annotated[list[Fault], Listed] = key([], "what goes wrong inside the steps")
    timeout: Duration = key(600, "how long a stall lasts before the job aborts")
    reliability: Reliability = key(Reliability, "a whole run under failures, for `goodput`")
    not_modelled: list[Text] = key(
        [], "settings of the real job that no key describes; each draws a warning"
    )
