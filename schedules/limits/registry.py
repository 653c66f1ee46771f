"""Checks a job against the rules of its framework."""

from collections.abc import Iterator, Mapping

from schedules.job import Job
from schedules.keys import Flaw
from schedules.limits import deepspeed, megatron, torchtitan
from schedules.limits.rule import Rules

# By the framework's name: the words that begin each warning, and the rules that end them.
LIMITS: Mapping[str, tuple[str, Rules]] = {
    "megatron": ("megatron cannot", megatron.rules),
    "torchtitan": ("torchtitan 0.4", torchtitan.rules),
    "deepspeed": ("deepspeed", deepspeed.rules),
}


def broken_rules(job: Job, schedule: str | None) -> Iterator[Flaw]:
    """A warning for each setting that the job's framework refuses beside the job's others."""
    if job.framework.name in LIMITS:
        opening, rules = LIMITS[job.framework.name]
        for key, is_broken, cause, fix in rules(job, schedule):
            if is_broken:
                yield Flaw(key, f"{opening} {cause}", fix)
