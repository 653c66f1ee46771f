"""What DeepSpeed 0.20 cannot run."""

from collections.abc import Iterator

from schedules.job import Job
from schedules.limits.rule import Rule


def rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """The rules of context parallelism, which DeepSpeed has only as Ulysses."""
    if job.mesh.cp == 1:
        return
    is_other = job.cp_style != "ulysses"
    yield "parallel.cp_style", is_other, f"has no {job.cp_style} attention", "use ulysses"
    yield "parallel.cp", job.mesh.tp > 1, "cannot run Ulysses beside AutoTP", "use tp 1 or cp 1"
