"""The notation of pipeline schedules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Action(NamedTuple):
    """One microbatch's pass through one stage.

    F is a forward, B a whole backward; I and W are its halves, for the input and the weights.
    """

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"

    @property
    def actions(self) -> tuple["Action", ...]:
        return (self,)


class Pair(NamedTuple):
    """A forward and a backward run together, each hiding the other's communication."""

    forward: Action
    backward: Action

    def __str__(self) -> str:
        return f"({self.forward};{self.backward})OVERLAP_F_B"

    @property
    def actions(self) -> tuple[Action, ...]:
        return self.forward, self.backward


ScheduleItem = Action | Pair
Orders = Sequence[Sequence[ScheduleItem]]  # for each pipeline rank, what it runs, in order
Schedule = Callable[[int, int, int], Orders]  # (ranks, microbatches, chunks a rank)


class ScheduleError(ValueError):
    """A schedule that cannot run."""


class CountError(ScheduleError):
    """A number of microbatches that a schedule cannot take; the message gives its rule.

    Users are offered the nearest number for which the schedule does not raise this.
    """


def placement(orders: Orders) -> dict[tuple[int, int], int]:
    """The rank on which each (stage, microbatch) runs."""
    return {
        (action.stage, action.microbatch): rank
        for rank, order in enumerate(orders)
        for step in order
        for action in step.actions
        if action.kind == "F"
    }
