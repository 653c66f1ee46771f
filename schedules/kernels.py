"""GPU kernels, as shapes. What they cost on a given GPU is the simulator's business."""

from typing import NamedTuple

BYTES = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4}


class Gemm(NamedTuple):
    """`batch` products of an m × k and a k × n matrix."""

    m: float
    n: float
    k: float
    precision: str = "bf16"
    batch: float = 1
    added_bytes: int = 0  # of each element of a buffer that the result is added to
    one_launch: bool = False  # the batch is one kernel, and not one for each product

    @property
    def flops(self) -> float:
        return 2 * self.m * self.n * self.k * self.batch

    @property
    def launches(self) -> float:
        return 1 if self.one_launch else self.batch


class Attention(NamedTuple):
    """Scores, softmax and weighted sum, for `heads` heads over all sequences together."""

    style: str  # unfused, flash2 or flash3
    heads: float
    queries: float
    keys: float
    visible: float  # the share of query-key pairs that the mask leaves
    key_dim: int
    value_dim: int
    precision: str = "bf16"
    dropout: bool = False
    backward: bool = False

    @property
    def flops(self) -> float:
        pairs = self.heads * self.queries * self.keys * self.visible
        return 2 * pairs * (self.key_dim + self.value_dim) * (2 if self.backward else 1)

    @property
    def launches(self) -> float:
        return 6 + self.dropout if self.style == "unfused" else 2  # with the copies around it


class Elementwise(NamedTuple):
    """Work that is bound by memory: `size_bytes` read and written in all."""

    size_bytes: float

    @property
    def flops(self) -> float:
        return 0.0

    @property
    def launches(self) -> float:
        return 1


Kernel = Gemm | Attention | Elementwise
