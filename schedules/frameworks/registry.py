"""The frameworks that `training.framework` can name, and what each of them can run."""

from collections.abc import Iterator, Mapping
from typing import Any

from schedules.frameworks import (
    deepspeed,
    hai_llm,
    maxtext,
    megatron,
    pytorch,
    textbook,
    torchtitan,
    transformers,
)
from schedules.frameworks.settings import listed_items
from schedules.frameworks.statement import Statement
from schedules.job import Job
from schedules.keys import Flaw
from schedules.stack import Framework

_STATEMENTS: Mapping[str, Statement] = {
    each.STATEMENT.framework.name: each.STATEMENT
    for each in (megatron, deepspeed, pytorch, torchtitan, transformers, maxtext, hai_llm, textbook)
}
FRAMEWORKS: Mapping[str, Framework] = {name: each.framework for name, each in _STATEMENTS.items()}


def beyond_the_framework(job: Job, schedule: str | None) -> Iterator[Flaw]:
    """Whatever the job's stack refuses, or needs a plug-in for. None is one's own schedule."""
    return _STATEMENTS[job.framework.name].flaws(job, schedule)


def offers(framework: Framework, key: str, value: Any) -> bool:
    """Whether a stack has this value of a scenario key natively, in at least some job.

    The value may be a list, one item of a list, or None for the default. A misspelling raises.
    """
    statement = _STATEMENTS[framework.name]
    return all(statement.has(key, item) for item in listed_items(key, value))
