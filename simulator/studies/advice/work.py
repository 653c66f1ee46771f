"""What it costs to try a change, counted from the job's size so that advice is the same anywhere.

The unit is about a second on the machine of docs/speed.md. Only the ratios matter.
"""

from simulator.scenario.resolve.setup import Setup

READING_WORK = 0.003  # of checking a changed scenario
_ESTIMATE, _ESTIMATE_OP, _ESTIMATE_GPU = 0.008, 1e-5, 6e-5
_REPLAY, _REPLAY_OP, _REPLAY_GPU = 0.03, 4e-5, 3e-4
_OPS_A_PASS = 3  # itself, and a transfer on either side


def estimate_work(setup: Setup) -> float:
    """The work of finding a job's memory and time without a replay."""
    return _ESTIMATE + _ESTIMATE_OP * _ops(setup) + _ESTIMATE_GPU * len(setup.gpus)


def replay_work(setup: Setup, pipelines: float) -> float:
    """The work of a replay in which folding leaves so many pipelines."""
    jobs = len(setup.scenario.jobs or ())
    runs = max(1, 2 * jobs)  # jobs run together, and then each alone
    return runs * (_REPLAY + _REPLAY_OP * _ops(setup) * pipelines) + _REPLAY_GPU * len(setup.gpus)


def _ops(setup: Setup) -> float:
    """The ops of one pipeline's programs. A pass is one block unless it is cut at each layer."""
    job, pipeline = setup.job, setup.pipeline
    is_cut = job.gathers_weights or job.zero == 2 or job.offload or job.data
    blocks = job.model.layers / len(pipeline.split) if is_cut else 1
    return _OPS_A_PASS * sum(map(len, pipeline.orders)) * blocks * setup.scenario.steps
