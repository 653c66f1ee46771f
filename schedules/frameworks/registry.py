"""The habits of training frameworks. docs/models.md says where each was observed."""

from collections.abc import Mapping
from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Framework:
    name: str
    # Data parallelism
    bucket_bytes: int = 0
    bucket_elements: int = 0  # used where the default is not in bytes
    first_bucket_bytes: int = 0
    buckets_overshoot: bool = True  # close on reaching the cap, rather than before passing it
    buckets_by_stage: bool = False  # only the pipeline's first stage is cut into buckets
    reduces_in_full: bool = False  # ZeRO-1 and 2 all-reduce, and gather after the update
    fsdp_from_stage: int = 3  # from this ZeRO stage on, weights are gathered layer by layer
    fsdp2: bool = False  # keeps the root gathered, and reduces once a step under a pipeline
    # Model state
    fp32_weights: bool = False  # the stored weights are the master copy
    fp32_gradients: bool = False  # the default for bf16 and fp8 models
    fp32_gradient_copy: bool = False  # the optimizer keeps one of 16-bit gradients
    # Tensor parallelism
    regathers_input: bool = False  # gathers a saved 1/t of a projection's input again
    saves_gathered_input: bool = False
    fused_projections: bool = True  # Q, K, V are one matrix, and so are gate and up
    # Kernels
    logit_bytes: int = 4  # the loss keeps this for each logit, and works in as much again
    real: bool = True  # has workspace and small bookkeeping collectives


FRAMEWORKS: Mapping[str, Framework] = {
    framework.name: framework
    for framework in (
        Framework(
            "megatron",
            bucket_elements=40_000_000,
            buckets_by_stage=True,
            fsdp_from_stage=2,
            fsdp2=True,
            fp32_gradients=True,
            fp32_gradient_copy=True,
            regathers_input=True,
        ),
        Framework(
            "deepspeed",
            bucket_elements=500_000_000,
            buckets_overshoot=False,
            reduces_in_full=True,
            fp32_gradient_copy=True,
            regathers_input=True,
        ),
        Framework(
            "pytorch",
            logit_bytes=2,
            bucket_bytes=25 * MIB,
            first_bucket_bytes=MIB,
            fsdp_from_stage=2,
            fsdp2=True,
            fp32_weights=True,
            saves_gathered_input=True,
            fused_projections=False,
        ),
        Framework("textbook", bucket_bytes=25 * MIB, real=False),
    )
}
