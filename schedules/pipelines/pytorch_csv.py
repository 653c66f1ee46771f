"""PyTorch's schedule notation: a row for each rank, and cells such as `0F3` or `2B1`."""

import re

from schedules.pipelines.actions import Action, Orders, Pair, ScheduleError, ScheduleItem

_ACTION = r"(\d{1,6})([FBIW])(\d{1,9})"
_PAIR = re.compile(rf"\(({_ACTION});({_ACTION})\)OVERLAP_F_B", re.ASCII)
# In a `compute_comms` file. We place transfers, gathers and reductions ourselves.
_COMMUNICATION = re.compile(r"\d+((SEND|RECV)_[FB]\d+|UNSHARD|RESHARD|REDUCE_GRAD)", re.ASCII)


def is_communication(cell: str) -> bool:
    """Whether a cell is a send, a receive or an FSDP action, and not a pass."""
    return bool(_COMMUNICATION.fullmatch(cell.strip().upper()))


def parse_step(cell: str) -> ScheduleItem:
    """
    >>> parse_step("(0F3;3B1)OVERLAP_F_B").backward
    Action(kind='B', stage=3, microbatch=1)
    """
    text = "".join(cell.split()).upper()
    if match := re.fullmatch(_ACTION, text, re.ASCII):
        return Action(match[2], int(match[1]), int(match[3]))
    if match := _PAIR.fullmatch(text):
        return Pair(*parse_step(match[1]).actions, *parse_step(match[5]).actions)
    raise ScheduleError(f"{cell[:40]!r} is not an action")


def to_csv(orders: Orders) -> str:
    """Write orders as PyTorch's `compute_only` CSV, which takes a stage on one rank only."""
    homes: dict[int, int] = {}
    for rank, order in enumerate(orders):
        for stage in {action.stage for step in order for action in step.actions}:
            if homes.setdefault(stage, rank) != rank:
                raise ScheduleError(f"stage {stage} is on ranks {homes[stage]} and {rank}")
    return "".join(",".join(map(str, order)) + "\n" for order in orders)
