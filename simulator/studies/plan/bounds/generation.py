"""The least time that generation adds to a step."""

from collections.abc import Callable, Iterable

from schedules.generation.generator import role_of
from schedules.ops import Op, Passes, Transfer
from simulator.cost.model import CostModel
from simulator.engine.inputs import to_ns

ROLES = (role_of("tp"), role_of("ep"))


def generating_ns(
    ops: Iterable[Op], cost_models: list[CostModel], transfer_ns: Callable[[Transfer], int]
) -> int:
    """The time of a replica's own ops among these, which run in turn."""
    total_ns = 0
    for op in ops:
        if isinstance(op, Passes):
            total_ns += min(to_ns(each.op_s(op)) for each in cost_models)
        elif isinstance(op, Transfer) and op.role in ROLES:
            total_ns += transfer_ns(op)
    return total_ns
