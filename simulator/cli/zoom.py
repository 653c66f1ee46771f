"""`--ranks` and `--time`, which choose what the detailed timeline shows."""

import re
from typing import NamedTuple

from simulator import units
from simulator.errors import refuse
from simulator.scenario.schema.fields import argument

_MOST_RANKS = 64


class Zoom(NamedTuple):
    """The ranks and the span of time that the detailed timeline and the traces show."""

    ranks: tuple[int, ...] = ()
    time_s: tuple[float, float] | None = None


def zoom_of(ranks: str | None, time: str | None, gpus: int) -> Zoom:
    """Parse and check `--ranks` and `--time` for a job of so many GPUs."""
    return Zoom(() if ranks is None else _ranks(ranks, gpus), None if time is None else _span(time))


def _ranks(text: str, gpus: int) -> tuple[int, ...]:
    chosen: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            cause = f"{units.shown(item)} is not a rank or a range"
            raise refuse("--ranks", cause, "write it like 0,8,16-19")
        if span[-1] >= gpus:
            raise refuse("--ranks", f"there is no rank {span[-1]}", f"use 0 to {gpus - 1}")
        chosen += span
    if len(chosen) > _MOST_RANKS:
        raise refuse("--ranks", f"names {len(chosen):,} ranks", f"name at most {_MOST_RANKS}")
    return tuple(chosen)


def _span(text: str) -> tuple[float, float]:
    ends = [argument("--time", units.seconds, end) for end in re.split("[:,]", text)]
    if len(ends) != 2 or not 0 <= ends[0] < ends[1]:
        raise refuse("--time", f"{units.shown(text)} is not START:END", "write it like 2s:2.1s")
    return ends[0], ends[1]
