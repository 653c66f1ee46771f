"""What a policy sees of a rank's step, and what it gives back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from schedules.job import Job
from schedules.ops import Op
from schedules.parts import LayerPass, Stage, Weight, weights_of
from schedules.pipelines.actions import Action, ScheduleItem

START = -1  # the slot before the first
PassTable = Mapping[tuple[int, str], tuple[LayerPass, ...]]  # by stage and kind of action


class AsyncOp(NamedTuple):
    """An op that a policy runs beside the passes, placed by the slots of a `RankSchedule`."""

    op: Op
    after: int  # it starts once this slot has ended
    before: int | None = None  # this slot waits for it; the one past the last is the optimizer
    chained: bool = False  # it also waits for the op listed before it


@dataclass(frozen=True)
class RankSchedule:
    """A rank's step as numbered *slots*, between which other ops can be put.

    A slot is one layer's pass, or a whole paired forward and backward.
    """

    job: Job
    rank: int  # in the pipeline
    stages: Mapping[int, Stage]
    order: Sequence[ScheduleItem]
    tables: Sequence[PassTable]  # by microbatch; those of one shape share a table

    def layer_passes(self, action: Action) -> tuple[LayerPass, ...]:
        """The layers that an action goes through, in order."""
        return self.tables[action.microbatch][action.stage, action.kind]

    @cached_property
    def starts(self) -> list[int]:
        """The first slot of each item of the order, and then the number of slots."""
        sizes = (len(self.layer_passes(a)) if isinstance(a, Action) else 1 for a in self.order)
        return list(accumulate(sizes, initial=0))

    @cached_property
    def end(self) -> int:
        """The slot after the last, which stands for the optimizer."""
        return self.starts[-1]

    def slots(self, position: int, action: Action) -> Iterator[tuple[int, LayerPass]]:
        """The layer passes of an action at this position of the order, each with its slot."""
        first, alone = self.starts[position], isinstance(self.order[position], Action)
        for offset, layer_pass in enumerate(self.layer_passes(action)):
            yield first + offset * alone, layer_pass

    def actions(self, kinds: str) -> list[tuple[int, Action]]:
        """The actions of these kinds, each with its position in the order."""
        return [
            (position, action)
            for position, item in enumerate(self.order)
            for action in item.actions
            if action.kind in kinds
        ]

    def last_of_each_stage(self, kinds: str) -> list[tuple[int, Action]]:
        """Each stage's last action of these kinds, with its position in the order."""
        return sorted({a.stage: (position, a) for position, a in self.actions(kinds)}.values())

    def weights(self, stages: Iterable[int] | None = None) -> Counter[Weight]:
        """How many of each weight the rank holds, in these stages or in all."""
        return weights_of(layer for s in stages or self.stages for _, layer in self.stages[s])
