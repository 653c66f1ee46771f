"""What a policy sees of a rank's step, and what it gives back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from schedules.build.passes import LayerPass
from schedules.job import Job
from schedules.layers.parts import Layer
from schedules.ops import Op
from schedules.pipelines.actions import Action, ScheduleItem

START = -1  # the slot before the first


class AsyncOp(NamedTuple):
    """An op beside the passes, placed by the slots of the walk."""

    op: Op
    after: int  # it starts once this slot has ended
    before: int | None = None  # this slot waits for it; the one past the last is the optimizer
    chained: bool = False  # it also waits for the side op listed before it


@dataclass(frozen=True)
class RankSchedule:
    """A rank's step as numbered *slots*, between which other ops can be put.

    A slot is one layer's visit, or a whole pair.
    """

    job: Job
    rank: int  # in the pipeline
    stages: Mapping[int, Sequence[tuple[int, Layer]]]
    order: Sequence[ScheduleItem]
    layer_passes: Mapping[tuple[int, str], tuple[LayerPass, ...]]  # by stage and kind of action
    starts: Sequence[int]  # the first slot of each step of the order, then the slot count

    @property
    def end(self) -> int:
        return self.starts[-1]

    def slots(self, position: int, action: Action) -> Iterator[tuple[int, LayerPass]]:
        """The visits of an action at this position of the order, each with its slot."""
        first, alone = self.starts[position], isinstance(self.order[position], Action)
        for offset, layer_pass in enumerate(self.layer_passes[action.stage, action.kind]):
            yield first + offset * alone, layer_pass

    def actions(self, kinds: str) -> list[tuple[int, Action]]:
        """The actions of these kinds, each with its position in the order."""
        return [
            (position, action)
            for position, step in enumerate(self.order)
            for action in step.actions
            if action.kind in kinds
        ]

    def last_of_each_stage(self, kinds: str) -> list[tuple[int, Action]]:
        return sorted({a.stage: (position, a) for position, a in self.actions(kinds)}.values())
