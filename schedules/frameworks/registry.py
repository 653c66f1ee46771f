"""The frameworks that `training.framework` can name, and what each of them can run."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from schedules.frameworks import (
    deepspeed,
    hai_llm,
    maxtext,
    megatron,
    pytorch,
    textbook,
    torchtitan,
    torchtitan_0_2,
    transformers,
    trl,
)
from schedules.frameworks.settings import listed_items
from schedules.frameworks.statement import Statement
from schedules.job import Job
from schedules.keys import Flaw
from schedules.stack import Framework

_OWN = (
    *(megatron, deepspeed, pytorch, torchtitan, torchtitan_0_2),
    *(transformers, trl, maxtext, hai_llm, textbook),
)
_OTHERS = (*transformers.RELEASE_4, *(each.ON_DEEPSPEED for each in (transformers, trl, pytorch)))
_STATEMENTS: Mapping[str, Statement] = {
    each.framework.title: each for each in (*(module.STATEMENT for module in _OWN), *_OTHERS)
}
FRAMEWORKS: Mapping[str, Framework] = {
    name: each.framework for name, each in _STATEMENTS.items() if not each.framework.borrows
}
SHARDINGS = ("pytorch", "deepspeed", "megatron")


@cache
def stack_of(name: str, sharding: str | None = None) -> Framework:
    """The layers of a framework, on its own data parallelism or on one of `SHARDINGS`."""
    own = FRAMEWORKS[name]
    is_own = sharding is None or sharding == own.sharding.name
    return own if is_own else own.on(FRAMEWORKS[str(sharding)].sharding)


def _statement(framework: Framework) -> Statement:
    """A pair that does not exist is held to the limits of its layers' own framework."""
    return _STATEMENTS.get(framework.title) or _STATEMENTS[framework.name]


def beyond_the_framework(job: Job, schedule: str | None) -> Iterator[Flaw]:
    """Whatever the job's stack refuses, or needs a plug-in for. None is one's own schedule."""
    stack = job.framework
    if stack.real and stack.title not in _STATEMENTS:
        pairs = ", ".join(title for title, each in _STATEMENTS.items() if each.framework.borrows)
        cause = f"{stack.name} on {stack.sharding.name}'s data parallelism is not a known stack"
        yield Flaw("training.sharding", cause, f"remove it; the known pairs are {pairs}")
    yield from _statement(stack).flaws(job, schedule)


def offers(framework: Framework, key: str, value: Any) -> bool:
    """Whether a stack has this value of a scenario key natively, in at least some job.

    The value may be a list, one item of a list, or None for the default. A misspelling raises.
    """
    statement = _statement(framework)
    return all(statement.has(key, item) for item in listed_items(key, value))
