"""What an RL framework's hosts do between phases, while their GPUs wait.

benchmarks/fit_rl.py fits the first two constants to published runs of verl and NeMo-RL.
"""

from schedules.build.batches import step_lengths
from schedules.job import Job
from schedules.ops import Compute, Op

BATCH_TOKEN_S = 12.2e-6  # to receive, unpad and pack a token, and to send back its results
SWAP_BYTES_PER_S = 1.32e9  # into fresh pageable memory, which the host must fault in and fill
# verl moves the 12,600 matrices of Qwen3-30B-A3B in about 7 s (verl/checkpoint_engine/README.md).
_MATRIX_S = 0.55e-3
_WAKE_S = 2.0  # The quickest syncs that verl has timed on shared GPUs take 2.1 to 2.3 s.


def batch_handling(job: Job) -> tuple[Op, ...]:
    """Each pass over the responses begins with every rank reading its replica's share of them."""
    return _wait(job, "handle batch", BATCH_TOKEN_S * int(step_lengths(job).sum()) / job.mesh.dp)


def swapping(job: Job, size_bytes: float) -> tuple[Op, ...]:
    """The host makes room for state that leaves the GPU for a phase."""
    return _wait(job, "swap", size_bytes / SWAP_BYTES_PER_S)


def loading(job: Job, matrices: int) -> tuple[Op, ...]:
    """Every rank of the generator looks up each matrix by its name, whatever slice it keeps."""
    return _wait(job, "match weights", matrices * _MATRIX_S)


def waking(job: Job) -> tuple[Op, ...]:
    """The trainer empties its allocator's cache, and vLLM maps its own memory again."""
    return _wait(job, "wake", _WAKE_S)


def _wait(job: Job, name: str, time_s: float) -> tuple[Op, ...]:
    is_real = job.framework.real and not job.on_ideal_gpu
    return (Compute(name=name, time_s=time_s, purpose="host"),) if is_real and time_s else ()
