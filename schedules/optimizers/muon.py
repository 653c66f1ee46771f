"""Muon, which orthogonalises the momentum of each matrix of a layer (arXiv:2502.16982).

Embeddings, the head, routers and vectors stay under Adam. As in Megatron, ZeRO deals whole matrices
to the ranks of a shard group, and each tensor-parallel rank orthogonalises its own block.
"""

from math import prod

from schedules.kernels import Elementwise, Gemm, Kernel
from schedules.mesh import shard_role
from schedules.ops import Compute
from schedules.optimizers.optimizer import Optimizer, Update
from schedules.parts import OpSequence, Weight, collective

NEWTON_SCHULZ_STEPS = 5


def _state_bytes(moment_bytes: float, weight: Weight) -> float:
    return moment_bytes * (1 if weight.gemm_dtype else 2)


def _further_ops(update: Update) -> OpSequence:
    gathers: OpSequence = ()
    kernels: list[Kernel] = []
    largest = 0
    for expert in (False, True):
        matrices = {w: n for w, n in update.weights.items() if w.gemm_dtype and w.expert == expert}
        shards = update.shards(expert)
        # The reduce-scatter leaves a matrix's gradient in pieces, and its owner needs all of it.
        if elements := sum(count * weight.elements for weight, count in matrices.items()):
            size_bytes = elements * update.gradient_bytes
            gathers += collective("all_gather", size_bytes, shard_role(expert), "dp", shards)
        for weight, count in matrices.items():
            m, n = sorted(weight.shape[-2:])
            kernels += _newton_schulz(m, n, count * prod(weight.shape[:-2]) / shards)
            largest = max(largest, m * n)
    if not kernels:
        return ()
    op = Compute(
        name="optimizer", kernels=tuple(kernels), purpose="optimizer", workspace_bytes=8 * largest
    )
    return (*gathers, (op,))


def _newton_schulz(m: int, n: int, matrices: float) -> list[Kernel]:
    """Each m × n matrix X, with m ≤ n, takes rounds of A = X Xᵀ, B = bA + cA², X = aX + BX."""
    rounds = NEWTON_SCHULZ_STEPS * matrices
    products = [Gemm(*shape, "bf16", rounds) for shape in ((m, m, n), (m, m, m), (m, n, m))]
    # It is cast and normalised first.
    return [*products, Elementwise("optimizer", 10 * m * n * matrices)]


MUON = Optimizer("muon", _state_bytes, _further_ops, runs_on_cpu=False)
