"""What every optimizer provides. docs/extending.md says how to add one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from schedules.parts import OpSequence, Weight


class Update(NamedTuple):
    """What one rank's optimizer works on."""

    weights: Counter[Weight]  # how many of each weight it trains
    shards: Callable[[bool], int]  # the ranks that divide the update of dense, or expert, weights
    gradient_bytes: float  # of each element, as it was reduced


def _no_ops(update: Update) -> OpSequence:
    return ()


@dataclass(frozen=True)
class Optimizer:
    """An optimizer reads the gradients and rewrites its state and the weights.

    `schedules.policies.update` makes that op from `state_bytes`, and shards or offloads it.
    """

    name: str
    # The state of each element apart from a master copy, given the bytes of one moment.
    state_bytes: Callable[[float, Weight], float]
    further_ops: Callable[[Update], OpSequence] = _no_ops  # such as GEMMs and collectives
    runs_on_cpu: bool = True  # if the framework offloads it there
    always_fused: bool = True  # if not, it runs as foreach kernels unless the framework fuses it
