"""Every key of a scenario. docs/scenario.md is generated from this file."""

from typing import Annotated, Any

from schedules.frameworks.registry import FRAMEWORKS
from schedules.models.huggingface import MAX_LAYERS
from schedules.pipelines.registry import SCHEDULES
from simulator import units
from simulator.errors import refuse
from simulator.scenario.schema import forms
from simulator.scenario.schema.calibration import Calibration
from simulator.scenario.schema.faults import Fault
from simulator.scenario.schema.fields import (
    Amount,
    Bandwidth,
    Capacity,
    Count,
    Duration,
    Factor,
    Flag,
    Flops,
    Index,
    Listed,
    Reads,
    Section,
    Size,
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
MAX_GPUS = 262_144

Layers = Annotated[int, ranged(units.whole, 1, MAX_LAYERS, "integer")]
Gpus = Annotated[int, ranged(units.whole, 1, MAX_GPUS, "integer")]
PerNode = Annotated[int, ranged(units.whole, 1, 1024, "integer")]
Dtype = Annotated[
    str, one_of("bf16", "fp16", "fp8", "fp32", bfloat16="bf16", float16="fp16", float32="fp32")
]


def _version(value: Any) -> int:
    if units.whole(value) != FORMAT_VERSION:
        fix = f"this release reads version {FORMAT_VERSION}; a later version needs a later release"
        raise refuse("", f"format version {value} is not known", fix)
    return FORMAT_VERSION


class Mla(Section):
    q_rank: Index | None = key(None, "width of the query latent; 0 for none")
    kv_rank: Count | None = key(None, "width of the key-value latent")
    nope_dim: Count | None = key(None, "a head's width without rotary positions")
    rope_dim: Index | None = key(None, "a head's width with them")
    v_dim: Count | None = key(None, "a value head's width")


class Routing(Section):
    skew: Factor | None = key(None, "the hottest expert's load over the mean (1, balanced)")
    groups: Count | None = key(None, "groups of experts (1)")
    max_groups: Count | None = key(None, "how many groups one token may reach (all)")


class Profile(Section):
    forward: Time = key(0, "time of one layer's forward, for one microbatch")
    backward_input: Time = key(0, "time of its input gradient")
    backward_weight: Time = key(0, "time of its weight gradient")
    paired: Time | None = key(None, "time of a forward and a backward run as a pair (their sum)")
    parameters: Amount = key(0, "its parameter count")
    output: Size = key(0, "bytes that it hands on")
    saved: Size = key(0, "bytes that it keeps for the backward")


class Model(Section):
    preset: Text | None = key(None, "a preset's name, or the path of a Hugging Face config")
    layers: Layers | None = key(None, "decoder layers")
    hidden: Count | None = key(None, "width of the residual stream")
    ffn_hidden: Count | None = key(None, "width of a dense MLP (4 × hidden)")
    heads: Count | None = key(None, "attention heads")
    kv_heads: Count | None = key(None, "key-value heads (as many as heads)")
    head_dim: Count | None = key(None, "a head's width (hidden / heads)")
    vocab: Count | None = key(None, "vocabulary size; padded until TP divides it")
    gated_mlp: Flag | None = key(None, "an MLP of three matrices, as in Llama (false)")
    tied_embeddings: Flag | None = key(None, "the head shares the embedding's table (false)")
    qkv_bias: Flag | None = key(None, "biases on Q, K and V (true unless the MLP is gated)")
    output_bias: Flag | None = key(None, "a bias on attention's output (likewise)")
    mlp_bias: Flag | None = key(None, "biases in MLPs and routers (likewise)")
    norm: Annotated[str, one_of("layernorm", "rmsnorm", "plain")] | None = key(
        None, "`plain` has no weights (rmsnorm with a gated MLP, else layernorm)"
    )
    post_norms: Flag | None = key(None, "a norm after attention and the MLP too (false)")
    qk_norm: Flag | None = key(None, "norms on queries and keys (false)")
    attention_sinks: Flag | None = key(None, "one learned logit a head (false)")
    learned_positions: Index | None = key(None, "rows of a learned position table (0)")
    rotary: Flag | None = key(None, "rotary positions (true with a gated MLP)")
    sliding_window: Index | None = key(None, "tokens that attention looks back (0, all)")
    full_attention_layers: Annotated[list[Index], Listed] | None = key(
        None, "layers, from 0, that have no window (none)"
    )
    experts: Index | None = key(None, "routed experts a layer (0)")
    top_k: Index | None = key(None, "experts a token")
    expert_ffn_hidden: Index | None = key(None, "an expert's width (ffn_hidden)")
    shared_experts: Index | None = key(None, "experts that every token uses (0)")
    dense_layers: Annotated[Any, Reads(forms.counts, type=["integer", "array"])] = key(
        None, "how many first layers have no experts, or a list of such layers (0)"
    )
    mtp_layers: Annotated[int, ranged(units.whole, 0, 100, "integer")] | None = key(
        None, "multi-token prediction modules on the last stage; not in `parameters` or MFU (0)"
    )
    mla: Mla | None = key(None, "latent attention")
    routing: Routing | None = key(None, "how tokens spread over experts")
    profile: Annotated[list[Profile], Listed] | None = key(
        None, "measured layers instead of a shape: one table, or a list with one a layer"
    )


class Gpu(Section):
    name: Annotated[str, one_of(*GPUS)] | None = key(None, "a known GPU (the preset's)")
    flops: Flops | None = key(None, "dense 16-bit peak")
    memory: Capacity | None = key(None, "capacity")
    memory_bandwidth: Bandwidth | None = key(None, "peak")


class Fabric(Section):
    kind: Annotated[str, one_of(*FABRICS)] | None = key(None, "(the preset's)")
    oversubscription: Annotated[list[Factor], Listed] | None = key(
        None, "of the top tier, or a list for leaves and spines (1)"
    )
    nodes_per_leaf: Gpus | None = key(None, "(what 32 ports allow: 32 on rails, 4 on a fat tree)")
    nodes_per_pod: Gpus | None = key(
        None, "nodes under one set of spines (all, up to 64 leaves; beyond that, 32 leaves' worth)"
    )
    shape: Annotated[Any, Reads(forms.torus_shape, type=["array", "string"])] = key(
        None, "of one pod of a torus, as in 8x16x32; more GPUs make more pods (near a cube)"
    )
    routing: Annotated[str, one_of("adaptive", "ecmp")] = key(
        "adaptive", "spread each flow over equal paths, or hash it onto one"
    )
    queue_pairs: PerNode = key(1, "pieces of a flow that ecmp hashes separately")


class Cluster(Section):
    preset: Annotated[str, one_of(*CLUSTERS)] | None = key(None, "the kind of node and fabric")
    gpus: Gpus | None = key(None, "its size, which may be part of a node")
    gpus_per_node: PerNode | None = key(None, "(the preset's)")
    gpus_per_domain: Gpus | None = key(
        None, "under one NVLink switch (a node; on NVL72 72, or 64 if that does not divide them)"
    )
    nics_per_node: PerNode | None = key(None, "(in the preset's proportion to GPUs)")
    nic_bandwidth: Bandwidth | None = key(None, "line rate of one NIC, per direction")
    scale_up_bandwidth: Bandwidth | None = key(
        None, "of one GPU's NVLink or the like, per direction"
    )
    gpu: Annotated[Gpu, shorthand("name")] = key(Gpu, "a name, or changes to the preset's GPU")
    fabric: Annotated[Fabric, shorthand("kind")] = key(Fabric, "the network between nodes")
    collective_algorithm: Annotated[str, one_of(*ALGORITHMS, nvls="in-switch")] | None = key(
        None, "to use wherever it applies (the quickest, as NCCL chooses)"
    )
    graph: Annotated[Any, Reads(forms.graph, type=["string", "object"])] = key(
        None, "your own, instead of a preset: GraphML, node-link JSON, or a networkx graph"
    )


class Placement(Section):
    gpus: Gpus | None = key(None, "of the job (all that are free)")
    nodes: Annotated[Any, Reads(forms.nodes, type=["string", "array"])] = key(
        "packed", "`packed`, `scattered` (at random, by the seed), or a list of node numbers"
    )


class Batch(Section):
    global_: Count | None = key(None, "sequences a step", alias="global")
    micro: Count = key(1, "sequences a microbatch")
    seq_len: Count | None = key(None, "tokens a sequence")


class Parallel(Section):
    tp: Gpus = key(1, "tensor parallelism")
    cp: Gpus = key(1, "context parallelism")
    pp: Gpus = key(1, "pipeline parallelism")
    ep: Gpus = key(1, "expert parallelism; it reuses a stage's ranks")
    expert_tp: Gpus = key(1, "tensor parallelism within an expert")
    dp: Gpus | None = key(None, "data parallelism; checked if given (gpus / (tp × cp × pp))")
    zero: Annotated[int, ranged(units.whole, 0, 3, "integer")] = key(
        0, "ZeRO stage: 0 is DDP, 3 FSDP"
    )
    shard_group: Gpus | None = key(None, "shard over this many ranks and replicate beyond (all)")
    bucket_size: Capacity | None = key(None, "bytes of gradient in a bucket (the framework's)")
    prefetch: Annotated[int, ranged(units.whole, 0, 10_000, "integer")] = key(
        1, "layers that FSDP gathers ahead"
    )
    sequence_parallel: Flag | None = key(None, "split norms and residuals too (true with TP)")
    cp_style: Annotated[str, one_of("ring", "all-gather", "ulysses")] = key(
        "ring", "how context-parallel ranks share attention"
    )
    order: Annotated[str, Reads(forms.axis_order, type="string")] = key(
        "tp-cp-dp-pp", "axes, innermost first"
    )
    schedule: Annotated[
        Any, Reads(forms.schedule, type=["string", "array"], examples=list(SCHEDULES))
    ] = key(
        None,
        "a name, a PyTorch CSV or a list of its rows, or a function (1f1b, or interleaved)",
    )
    virtual_stages: Layers | None = key(
        None, "chunks a rank (2 if the schedule interleaves, else 1)"
    )
    microbatch_group: Count | None = key(
        None, "microbatches interleaved together (the framework's)"
    )
    layer_split: Annotated[Any, Reads(forms.layer_split, type=["string", "array"])] = key(
        "even", "`even`, `ends-lighter`, `balanced`, or the layers of each stage"
    )


class Overlap(Section):
    dp: Flag = key(True, "gathers and reductions run beside compute")
    tp: Flag = key(False, "sequence-parallel gathers and scatters run beside their GEMMs")
    cp: Flag = key(True, "ring attention's transfers run beside attention")
    pp: Flag = key(True, "a stage goes on while it sends")
    ep: Flag | None = key(None, "paired passes hide all-to-alls (true for DualPipe, else false)")
    steps: Flag = key(False, "a stage steps its optimizer without waiting for the others")


class Training(Section):
    framework: Annotated[str, one_of(*FRAMEWORKS)] = key("megatron", "whose habits to follow")
    precision: Dtype = key("bf16", "of weights and activations; fp8 applies to the layers' GEMMs")
    grad_dtype: Dtype | None = key(None, "in which gradients are reduced (the framework's)")
    moment_dtype: Dtype = key("fp32", "of Adam's moments")
    attention: Annotated[str, one_of("unfused", "flash2", "flash3", cudnn="flash3")] | None = key(
        None, "the attention kernel (the GPU's best)"
    )
    dropout: Flag = key(False, "on attention and residuals")
    recompute: Annotated[str, one_of("none", "selective", "full", false="none")] = key(
        "none", "what the backward computes again"
    )
    recompute_modules: Annotated[
        list[Annotated[str, one_of("attention", "norm", "activation", "mla")]], Listed
    ] = key(["attention"], "what `selective` recomputes")
    recompute_layers: Index | None = key(
        None, "how many of a stage's layers `full` applies to (all)"
    )
    recompute_every: Count = key(1, "`full` keeps the input of every k-th layer only")
    offload: Annotated[list[Annotated[str, one_of("activations", "optimizer")]], Listed] = key(
        [], "what is kept in host memory"
    )
    dispatch_sync: Time = key(0, "time that the GPU waits for the host before each expert dispatch")
    overlap: Overlap = key(Overlap, "which traffic may run beside compute")


class JobSection(Section):
    name: Text | None = key(None, "a title for tables and plots")
    model: Annotated[Model, shorthand("preset")] = key(
        Model, "a preset, a config's path, or a table"
    )
    batch: Batch = key(Batch, "microbatches a step = global / (dp × micro)")
    parallel: Parallel = key(Parallel, "the layout")
    training: Training = key(Training, "the software")
    placement: Annotated[Placement, shorthand("nodes")] = key(Placement, "which GPUs the job gets")
    start: Time = key(0, "when the job begins")


class Scenario(JobSection):
    version: Annotated[int, Reads(_version, type="integer")] = key(1, "of the format")
    cluster: Annotated[Cluster, shorthand("preset")] = key(Cluster, "the hardware")
    steps: Count = key(1, "training steps to simulate")
    calibration: Annotated[Calibration, shorthand("file")] = key(
        Calibration, "factors on predicted times: a file's path, or a table"
    )
    seed: Index = key(0, "of everything random")
    jobs: list[JobSection] = key(
        [], "several jobs on the cluster; job keys at the top are their defaults"
    )
    faults: Annotated[list[Fault], Listed] = key([], "what goes wrong inside the steps")
    timeout: Duration = key(600, "after which a stalled transfer or a dead GPU aborts the job")
    reliability: Reliability = key(Reliability, "a whole run under failures, for `goodput`")
