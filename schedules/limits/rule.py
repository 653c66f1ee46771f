"""The form in which a framework's limits are written."""

from collections.abc import Callable, Iterator

from schedules.job import Job

# The key to change, whether the job breaks the rule, what the framework cannot do, and the fix.
Rule = tuple[str, object, str, str]
# It takes the job and the name of its schedule, which is None for one's own.
Rules = Callable[[Job, str | None], Iterator[Rule]]
