"""What a framework decides. Each field has one meaning; docs/models.md says where it was seen."""

from dataclasses import dataclass
from typing import Literal

MIB = 2**20


@dataclass(frozen=True)
class Buckets:
    """How gradients are grouped for their reductions, where the weights are not sharded."""

    size_bytes: int = 0
    elements: int = 0  # used where the default is not in bytes
    elements_per_replica: int = 0  # buckets grow with the group, to stay bound by bandwidth
    first_bytes: int = 0  # of the first bucket, if it is smaller
    overshoot: bool = True  # a bucket closes on reaching its size, rather than before passing it
    first_stage_only: bool = False  # any other stage is one bucket, as is all without overlap


@dataclass(frozen=True)
class Framework:
    """The defaults are the textbook's. Software costs are in simulator/cost/constants.toml."""

    name: str
    # Data parallelism
    buckets: Buckets = Buckets(25 * MIB)
    aligns_reductions: bool = False  # pipeline rank r delays its reduction by r backwards
    reduces_in_full: bool = False  # ZeRO-1 and 2 all-reduce, and gather after the update
    fsdp_from_stage: int = 3  # from this ZeRO stage on, weights are gathered layer by layer
    keeps_root_gathered: bool = False  # FSDP holds the embedding and head until their backward
    defers_in_pipeline: bool = False  # FSDP in a pipeline reduces and reshards once a step
    # Model state
    fp32_weights: bool = False  # the stored weights are the master copy
    fp32_gradients: bool = False  # the default for bf16 and fp8 models
    fp32_gradient_copy: bool = False  # the optimizer keeps one of 16-bit gradients
    # Tensor parallelism
    fused_projections: bool = True  # Q, K and V are one matrix, and so are gate and up
    hides_input_gradient: bool = True  # its collective runs beside the weight gradient's GEMM
    # How a sequence-parallel input is kept for the weight gradient: the rank's shard at no cost,
    # the shard and a second all-gather, or all of it.
    saved_input: Literal["shard", "regather", "whole"] = "shard"
    # Pipelines
    pipeline_runtime: str = ""  # whose rules its schedules follow: megatron or pytorch
    # Kernels
    logit_bytes: int = 4  # the loss keeps this for each logit, and works in as much again
    real: bool = True  # it has workspace, and small bookkeeping collectives
