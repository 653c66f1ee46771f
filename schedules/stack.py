"""How a stack behaves, in two halves: whose layers it runs, and whose data parallelism.

Each field has one meaning, and its default is the textbook's. docs/models.md names the releases
observed. `schedules/frameworks/` fills them in for each framework, and says what it can run.
"""

from dataclasses import dataclass, replace
from typing import Literal

MIB = 2**20
FUSED = frozenset({"norm", "rotary", "activation", "routing"})


@dataclass(frozen=True)
class Buckets:
    """How gradients are grouped for their reductions, where the weights are not sharded."""

    size_bytes: int = 0
    elements: int = 0  # used where the default is not in bytes
    elements_per_replica: int = 0  # buckets grow with the group, to stay bound by bandwidth
    first_bytes: int = 0  # of the first bucket, if it is smaller
    overshoot: bool = True  # a bucket closes on reaching its size, rather than before passing it
    first_stage_only: bool = False  # any other stage is one bucket, as is all without overlap


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """Whose data parallelism it is: its buckets, shards, model state and offload."""

    name: str = "textbook"
    # Data parallelism with whole weights
    buckets: Buckets = Buckets(25 * MIB)
    aligns_reductions: bool = False  # pipeline rank r delays its reduction by r backwards
    overlaps_at_stage_0: bool = True
    # How ZeRO-1 and 2 hand out the updated weights. Unless it is in buckets, they all-reduce the
    # gradients, and do not reduce-scatter them.
    updated_weights: Literal["buckets", "all_gather", "broadcast"] = "buckets"
    fp32_reduction_under_cp: bool = False
    # Data parallelism with sharded weights
    fsdp_from_stage: int = 3  # from this ZeRO stage on, weights are gathered layer by layer
    rl_stage: int = 0  # the least that RL frameworks choose by default
    only_fsdp: bool = False  # stage 3 is the default, and stage 0 is FSDP in groups of one rank
    keeps_root_gathered: bool = False  # the head, from its forward until its backward
    separate_ends: bool = False  # the embedding is a unit of its own, and not part of the root
    defers_in_pipeline: bool = False  # in a pipeline it reduces and reshards once a step
    accumulates_unsharded: bool = False  # only the last microbatch reduces its gradients
    widens_at_reduction: bool = False  # until then, a layer's gradient has its weights' dtype
    whole_weights_at_stage_2: bool = False  # so they are gathered once a step
    packs_units: bool = False  # weights are copied out of a gather, and gradients into a reduction
    gathers_modules: bool = False  # hooks gather and free each module's weights, not a layer's
    prefetches_experts: bool = True  # if not, compute waits for their gathers and reductions
    # Model state
    fp32_weights: bool = False  # the stored weights are the master copy
    autocast: bool = False  # without FSDP, such weights are cast to 16 bits at each GEMM
    fp32_gradients: bool = False  # the default for bf16 and quantized models
    fp32_gradient_copy: bool = False  # with an fp32 master, the optimizer copies 16-bit gradients
    fp32_gradient_piece: int = 0  # with sharded weights it copies this many at a time, and not all
    master_remainders: bool = False  # with 16-bit moments, the master copy takes two bytes
    frees_gradients: bool = False  # after the update, until the next backward makes them again
    cpu_optimizer: bool = False  # an offloaded optimizer runs on the CPU, not on the GPU in pieces
    offloads_gradients: bool = False  # their shards then go to the host as they are reduced
    fused_optimizer: bool = True  # if not, Adam runs as foreach kernels

    @property
    def default_stage(self) -> int:
        return 3 if self.only_fsdp else 0


@dataclass(frozen=True, kw_only=True)
class Layers:
    """Whose layers they are: their kernels, saved tensors, tensor parallelism and loss."""

    # Tensor parallelism
    fused_projections: bool = True  # Q, K and V are one matrix, and so are gate and up
    hides_input_gradient: bool = True  # its collective runs beside the weight gradient's GEMM
    # How a sequence-parallel input is kept for the weight gradient: the rank's shard at no cost,
    # the shard and a second all-gather, all of it, or all of it even if its norm is recomputed.
    saved_input: Literal["shard", "regather", "whole", "always whole"] = "shard"
    stages_overlapped: bool = False  # overlapped transfers are copied through a buffer of their own
    shards_kv_heads: bool = False  # where tp exceeds them, and not repeat them
    # Kernels
    compiled: bool = False  # the whole step is one compiled program
    fusions: frozenset[str] = FUSED  # the element-wise work that it runs as single kernels
    with_fused_norm: frozenset[str] = frozenset()  # what the library with that kernel also fuses
    pads_weights: bool = True  # so that an odd vocabulary does not get a slow GEMM kernel
    grouped_gemm: bool = False  # all of a rank's experts run in one launch
    dispatcher: str = "all-to-all"
    dispatches_fp8: bool = False  # under fp8, its DeepEP sends tokens to their experts quantized
    one_hot_dispatch: bool = False  # with a capacity, matrix products route the tokens
    recasts: bool = False  # quantized GEMMs save their 16-bit operands, and cast them at each use
    repeats_kv_when_unfused: bool = False  # unfused attention does, and has an fp32 softmax
    autocasts: bool = False  # the forward runs under torch.autocast, even with 16-bit weights
    masks_windows: bool = False  # its fused attention takes a window as a dense mask
    stops_early: bool = False  # a recomputed layer ends once its last saved tensor is remade
    complex_rotary: bool = False  # eager code rotates by one product of complex numbers
    spells_out_gelu: bool = False  # GELU's tanh form runs as separate kernels
    counts_on_gpu: bool = False  # without ep, the host need not read the experts' token counts
    fp32_expert_outputs: bool = True  # eager code saves them so, for the router's gradient
    remakes_expert_gates: bool = False  # recomputing their activation reruns the GEMM before it
    captures_step: bool = False  # in a CUDA graph, by default, wherever there is no ep
    recompute_modules: frozenset[str] = frozenset({"attention"})  # the default of that key
    compiles_chunks: bool = False  # each piece of a chunked loss is fused
    fp32_adapters: bool = False  # each LoRA adapter casts, and saves, its own copy of its input
    loops_experts: bool = False  # without ep, Python calls each expert's own modules in turn
    lora_targets: frozenset[str] = frozenset({"q", "v"})  # the default of that key
    stacks_experts: bool = False  # in one tensor, which bitsandbytes leaves unquantized
    # The dtype in which a model arrives, if the job does not build it: its checkpoint's, or fp32.
    loads: Literal["", "16 bits", "fp32"] = ""
    # When it trains, unasked, the multi-token prediction that a model comes with.
    predicts: Literal["always", "unpipelined", "never"] = "always"
    recompute: str = "none"  # the default of that key
    loss: str = "plain"
    # How `plain` upcasts the logits: in place, or to a copy that the fused loss makes too, or
    # to one that it avoids.
    logits: Literal["in place", "always copied", "copied"] = "in place"
    chunks_head: bool = False  # its chunked loss runs the head's GEMM by chunks too
    # Its fused-linear loss runs on tiles of this many tokens and words, and recomputes each.
    loss_tile: tuple[int, int] | None = None

    @property
    def fuses_all(self) -> bool:
        """Whether a compiler would find nothing left to fuse."""
        return self.fusions >= FUSED


@dataclass(frozen=True)
class Framework:
    """A pair of halves, with what runs their pipeline."""

    name: str
    layers: Layers = Layers()
    sharding: Sharding = Sharding()
    costs: str = ""  # the table of its software costs in constants.toml, if that is another's
    pipeline_runtime: str = ""  # whose rules its schedules follow: megatron or pytorch
    blocks_in_1f1b: bool = False  # without interleaving, a stage waits for its sends
    real: bool = True  # it has workspace, and small bookkeeping collectives
    borrows: bool = False  # its data parallelism is another framework's
    pads_responses: bool = False  # in RL it trains on them padded, where others pack them
    takes_turns: bool = True  # in RL, models that are idle leave the GPU, as in verl and NeMo-RL

    @property
    def title(self) -> str:
        """The stack's name in a sentence, such as "transformers on deepspeed"."""
        return f"{self.name} on {self.sharding.name}" if self.borrows else self.name

    @property
    def kin(self) -> str:
        """The name that it shares with its other releases, and with what is built on it."""
        return self.costs or self.name

    def on(self, sharding: Sharding) -> "Framework":
        """These layers on another framework's data parallelism."""
        return replace(self, sharding=sharding, borrows=True)


TEXTBOOK = Framework("textbook", real=False)  # the papers' closed forms
