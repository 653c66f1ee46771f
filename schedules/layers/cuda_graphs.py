"""CUDA graphs: the kernels of a captured scope are replayed with one launch."""

from dataclasses import replace

from schedules.job import Job
from schedules.parts import Part, with_ops


def captured(job: Job, scope: str, parts: list[Part]) -> list[Part]:
    """The parts, marked as captured if `training.cuda_graphs` names their scope."""
    if scope not in job.cuda_graphs or job.on_ideal_gpu:  # which has no launches to save
        return parts
    return [with_ops(part, lambda op: replace(op, captured=True)) for part in parts]
