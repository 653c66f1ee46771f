"""A training job with every choice settled: what the generators take."""

from dataclasses import dataclass

from schedules.frameworks.registry import FRAMEWORKS, Framework
from schedules.kernels import BYTES
from schedules.mesh import Mesh
from schedules.models.shapes import Model


@dataclass(frozen=True)
class Job:
    """Most fields are scenario keys, which docs/scenario.md explains."""

    model: Model
    mesh: Mesh
    micro: int  # sequences a microbatch
    microbatches: int
    seq_len: int
    framework: Framework = FRAMEWORKS["textbook"]
    zero: int = 0
    bucket_bytes: float | None = None
    prefetch: int = 1
    sequence_parallel: bool = False
    cp_style: str = "ring"
    precision: str = "bf16"
    grad_dtype: str = "bf16"
    moment_dtype: str = "fp32"
    attention: str = "flash3"
    dropout: bool = False
    recompute: str = "none"
    recompute_modules: frozenset[str] = frozenset()
    recompute_layers: int | None = None
    recompute_every: int = 1
    offload: frozenset[str] = frozenset()
    overlap: frozenset[str] = frozenset()  # axes, and "steps"
    dispatch_sync_s: float = 0.0
    seed: int = 0

    @property
    def activation_dtype(self) -> str:
        """fp8 applies to the operands of the layers' GEMMs; all else stays in 16 bits."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def element_bytes(self) -> int:
        return BYTES[self.activation_dtype]

    @property
    def tokens(self) -> int:
        """In one microbatch, on one context-parallel rank."""
        return self.micro * self.seq_len // self.mesh.cp

    @property
    def own_tokens(self) -> int:
        """The same outside the tensor-parallel regions, where sequence parallelism divides them."""
        return self.tokens // self.mesh.tp if self.sequence_parallel else self.tokens

    @property
    def gathers_weights(self) -> bool:
        """Whether weights are stored in shards and gathered layer by layer."""
        return self.zero >= self.framework.fsdp_from_stage
