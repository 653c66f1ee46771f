"""Finds where steps end, from the backward passes and the optimizers' steps."""

from collections.abc import Callable
from typing import Any

from .ending import end
from .patches import Function

MOST_BACKWARDS = 10_000  # in one step; no job accumulates gradients for so long


class Steps:
    """Calls `on_end(number)` after each step.

    A step ends with the optimizer that was the last to be heard from for the first time. That is
    the last of several, and the outermost of nested ones. Each newcomer starts the count again.
    """

    def __init__(self, on_start: Callable[[], None], on_end: Callable[[int], None]) -> None:
        self.on_start, self.on_end = on_start, on_end
        self.optimizers: list[int] = []
        self.count = 0
        self.backwards = 0  # since the last step ended
        self.has_backward = False
        self.depth = 0  # of backward passes, which recomputation nests
        self.is_due = False

    def backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Run a backward pass."""
        self.on_start()
        self.has_backward = True
        self.backwards += not self.depth
        if self.backwards > MOST_BACKWARDS:
            end("short", steps=0)
        self.depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            self.depth -= 1
        self._end_if_due()
        return result

    def stepped(self, optimizer: object) -> None:
        """Note that an optimizer has taken its step."""
        self.on_start()
        if id(optimizer) not in self.optimizers:
            self.optimizers.append(id(optimizer))
            self.count, self.is_due = 0, True
        elif id(optimizer) == self.optimizers[-1] and (self.backwards or not self.has_backward):
            self.is_due = True
        self._end_if_due()

    def _end_if_due(self) -> None:
        # An optimizer that runs inside the backward is on another thread than the profiler.
        if self.is_due and not self.depth:
            self.count, self.backwards, self.is_due = self.count + 1, 0, False
            self.on_end(self.count)
