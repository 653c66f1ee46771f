"""What an RL framework's hosts do between phases, while their GPUs wait.

benchmarks/fit_rl.py fits both constants to published runs of verl and NeMo-RL.
"""

from schedules.build.batches import step_lengths
from schedules.job import Job
from schedules.ops import Compute, Op

BATCH_TOKEN_S = 11.2e-6  # to receive, unpad and pack a token, and to send back its results
SWAP_BYTES_PER_S = 1.5e9  # into fresh pageable memory, which the host must fault in and fill


def batch_handling(job: Job) -> tuple[Op, ...]:
    """Each pass over the responses begins with every rank reading its replica's share of them."""
    return _wait(job, "handle batch", BATCH_TOKEN_S * int(step_lengths(job).sum()) / job.mesh.dp)


def swapping(job: Job, size_bytes: float) -> tuple[Op, ...]:
    """The host makes room for state that leaves the GPU for a phase."""
    return _wait(job, "swap", size_bytes / SWAP_BYTES_PER_S)


def _wait(job: Job, name: str, time_s: float) -> tuple[Op, ...]:
    is_real = job.framework.real and not job.on_ideal_gpu
    return (Compute(name=name, time_s=time_s, purpose="host"),) if is_real and time_s else ()
