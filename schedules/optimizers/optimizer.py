"""What every optimizer provides. docs/architecture.md shows how to add one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from schedules.job import Job
    from schedules.parts import OpSequence, Weight


def _no_ops(job: Job, weights: Counter[Weight]) -> OpSequence:
    return ()


@dataclass(frozen=True)
class Optimizer:
    """An optimizer reads the gradients and rewrites its state and the weights.

    `schedules.policies.update` makes that op from `state_bytes`, and shards or offloads it.
    """

    name: str
    state_bytes: Callable[[Job, Weight], float]  # for each element, apart from a master copy
    # Any further ops, such as GEMMs and collectives, given how many of each weight a rank trains.
    further_ops: Callable[[Job, Counter[Weight]], OpSequence] = _no_ops
    runs_on_cpu: bool = True  # if the framework offloads it there
    always_fused: bool = True  # if not, it runs as foreach kernels unless the framework fuses it
