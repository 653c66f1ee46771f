"""GPU kernels, as shapes. What they cost on a given GPU is the simulator's business."""

from typing import Literal, NamedTuple

# For each element. The block formats include their scales: a byte for 32 or 16 elements. nf4 has a
# byte for 64, and four more for 256 of those (Dettmers et al., arXiv:2305.14314).
BYTES: dict[str, float] = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4, "tf32": 4}
BYTES |= {"mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16, "nf4": 0.5 + (1 + 4 / 256) / 64}
QUANTIZED = ("fp8", "mxfp8", "nvfp4")  # precisions that apply only to the operands of GEMMs


class Gemm(NamedTuple):
    """`batch` products of an m × k and a k × n matrix."""

    m: float
    n: float
    k: float
    precision: str = "bf16"
    batch: float = 1
    added_bytes: float = 0  # of each element of a buffer that the result is added to
    one_launch: bool = False  # the batch is one kernel, and not one for each product
    row_scaled: bool = False  # an fp8 product with a scale for each row and column
    of_experts: bool = False  # the batch is a rank's experts, whose sizes only the GPU knows
    of_scan: bool = False  # a small product inside a chunked scan, as Mamba's Triton kernels run
    misaligned: bool = False  # a side of its weight is no multiple of 8, as fast kernels need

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
        if self.style == "unfused":
            return 6 + self.dropout
        return 4 if self.backward else 1  # cuDNN's backward is three, or five with grouped queries


ElementwiseKind = Literal[
    "norm", "rotary", "activation", "gate", "residual", "bias", "sum", "cast", "copy",
    "embedding", "loss", "routing", "permute", "top-k", "convolution", "scan", "optimizer",
]  # fmt: skip


class Elementwise(NamedTuple):
    """Work that is bound by memory: `size_bytes` read and written in all."""

    kind: ElementwiseKind
    size_bytes: float
    kernels: float = 1  # that it is made of, where it is not fused
    counted: bool = False  # these kernels really run, and are no perfectly fused stand-in
    # Elements that its kernels handle one by one, as they cannot vectorize. None is not known.
    indexed: float | None = None

    @property
    def flops(self) -> float:
        return 0.0

    @property
    def launches(self) -> float:
        return self.kernels


class CacheRead(NamedTuple):
    """The attention of newly decoded tokens to their cache, summed over some launches."""

    size_bytes: float
    flops: float
    launches: float


class HostUpdate(NamedTuple):
    """An optimizer's update on the CPU, which reads and writes `size_bytes` of host memory."""

    size_bytes: float

    @property
    def flops(self) -> float:
        return 0.0

    @property
    def launches(self) -> float:
        return 0


Kernel = Gemm | Attention | Elementwise | CacheRead | HostUpdate
KernelCounts = tuple[tuple[Kernel, int], ...]  # distinct kernels, and how often each runs
