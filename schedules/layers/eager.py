"""The kernels that PyTorch runs for element-wise work when nothing fuses it.

They were read from profiles of transformers 5.17 on an H100, under PyTorch 2.11. Each stands here
as its bytes for one element of the tensor, so a line of model code is a sum of them.
"""

from dataclasses import dataclass

from schedules.kernels import Elementwise, ElementwiseKind


@dataclass(frozen=True)
class Kernels:
    """Some kernels that run one after another over a tensor."""

    element_bytes: float = 0  # read and written, for each of its elements
    count: float = 0
    indexed: float = 0  # the passes among them that are not vectorized

    def __add__(self, other: "Kernels") -> "Kernels":
        size = self.element_bytes + other.element_bytes
        return Kernels(size, self.count + other.count, self.indexed + other.indexed)

    def __mul__(self, times: float) -> "Kernels":
        return Kernels(self.element_bytes * times, self.count * times, self.indexed * times)

    def in_bytes(self, size: float) -> "Kernels":
        """The same kernels on elements of this size, if they were written for 16 bits."""
        return Kernels(self.element_bytes * size / 2, self.count, self.indexed)

    def over(self, kind: ElementwiseKind, elements: float) -> list[Elementwise]:
        """Their work on a tensor of this many elements."""
        size, indexed = self.element_bytes * elements, self.indexed * elements
        return [Elementwise(kind, size, self.count, True, indexed)] if self.count else []


def plain(*sizes: float) -> Kernels:
    """Vectorized kernels: their operands are contiguous, and of one shape and dtype."""
    return Kernels(sum(sizes), len(sizes))


def strided(*sizes: float) -> Kernels:
    """Kernels with an operand that is broadcast, sliced, transposed or of another dtype."""
    return Kernels(sum(sizes), len(sizes), len(sizes))


NONE = Kernels()
SMALL = plain(0)  # on a vector, such as a bias or each token's variance
UP, DOWN = strided(6), plain(6)  # casts from 16 bits to fp32, and back
CAT = Kernels(4, 1, 2)  # it works out an address on each side

Passes = tuple[Kernels, Kernels]  # a forward and its backward


def rms_norm(input_in_fp32: bool, scales_in_fp32: bool, trained: bool) -> Passes:
    """Squares, averages, multiplies by the inverse root, and multiplies by the scale."""
    size = 4 if input_in_fp32 or scales_in_fp32 else 2
    forward = plain(8, 4) + SMALL * 2 + strided(8, 2 * size)
    backward = strided(2 * size, 8, 4) + plain(12, 4, 8, 8, 12, 12) + SMALL * 3
    backward += plain(3 * size, size) * trained
    casts = NONE if input_in_fp32 else UP + DOWN
    return forward + casts + SMALL * 2 * scales_in_fp32, backward + casts


def layer_norm(input_in_fp32: bool, weights: int, trained: bool) -> Passes:
    """Autocast runs it in fp32. The gradients of its weights take a slow kernel of their own."""
    trained &= weights > 0
    forward, backward = plain(8) + Kernels(indexed=1), plain(12) + Kernels(8, 1, 3) * trained
    if input_in_fp32:
        return forward, backward
    return forward + UP + SMALL * weights, backward + DOWN + SMALL * weights * trained


def rotary(in_fp32: bool) -> Passes:
    """x cos + rotate_half(x) sin, for queries and keys that are transposed views."""
    half = Kernels(2, 1, 0.5)  # a kernel on half of each head
    forward, slices = half + CAT, half * 3 + plain(2, 2, 6) + strided(6, 4)
    if in_fp32:  # the tables have the stream's dtype, and autocast narrows the result
        return forward + strided(6, 6, 12) + DOWN, slices + UP + (strided(8) + DOWN) * 2
    return forward + strided(4, 4, 6), slices + strided(4, 4)


def in_part(passes: Passes, share: float) -> Passes:
    """Kernels on a slice of each head, which is then joined to the rest again."""
    if share == 1:
        return passes
    forward, backward = (
        Kernels(x.element_bytes * share, x.count, x.indexed * share) for x in passes
    )
    return forward + CAT, backward + plain(2, 2, 6) + Kernels(4, 2, 1)


def tanh_gelu(under_autocast: bool) -> Passes:
    """GPT-2's, spelled out. Autocast runs its cube in fp32, and all that follows stays so."""
    if not under_autocast:
        return plain(4, 4, 4, 6, 4, 4, 4, 6), plain(6, 6, 6, 4, 4, 4, 4, 6, 4, 6, 6)
    forward = plain(4, 8, 8, 8, 8, 8) + UP + strided(10, 10) + DOWN
    return forward, UP + strided(10) + plain(12, 12, 8, 8, 8, 8, 12, 4, 6, 6) + DOWN * 3


COMPLEX_ROTARY = (UP + strided(8) + DOWN,) * 2
GATE = plain(4, 6), plain(6, 6, 6)
GELU = plain(4), plain(6)
SOFT_CAP = plain(4, 4, 4), plain(4, 6, 4)
DROPOUT = plain(5)  # in each pass
# A row of logits outgrows the caches, so the log-softmax reads it three times.
CROSS_ENTROPY = UP + plain(16) + SMALL * 6, plain(4, 16) + DOWN + SMALL * 4


def softmax(has_sinks: bool) -> Passes:
    """What eager attention does to its scores between the two GEMMs: scale, mask and softmax."""
    scaled = plain(4) + strided(4)
    if not has_sinks:
        return scaled + UP + plain(8) + DOWN, UP + plain(12, 12) + DOWN + plain(4)
    # gpt-oss joins a column to the scores, so no later kernel finds its rows aligned.
    forward = scaled + Kernels(4, 1, 4) + plain(2) + strided(4) + Kernels(4, 1, 3)
    return forward, plain(2, 2, 6, 4, 2, 6) + strided(4, 6, 4) + SMALL * 6
