"""A user's own schedule, from a function or from PyTorch's CSV, checked before it runs."""

import re
from collections.abc import Iterable, Mapping
from operator import index
from pathlib import Path
from typing import Any

from schedules.pipelines.actions import Action, Orders, Pair, Schedule, ScheduleError, ScheduleItem
from schedules.pipelines.checks import flaws
from schedules.pipelines.pytorch_csv import is_communication, parse_step
from simulator.errors import Problem, ScenarioError, refuse, refuse_file
from simulator.scenario.read.files import read_text
from simulator.scenario.resolve.job_size import MAX_STAGE_PASSES
from simulator.units import shown

KEY = "parallel.schedule"
_MAX_BYTES = 2**24
_FLAWS_SHOWN = 10
_NOTATION = "write stage, F, B, I or W, and microbatch, as in 0F3; or (0F3;3B1)OVERLAP_F_B"


def from_function(schedule: Schedule, ranks: int, microbatches: int, chunks: int) -> Orders:
    """Call a user's schedule function, and check the order that it gives each rank."""
    try:
        given: Any = schedule(ranks, microbatches, chunks)
        if isinstance(given, Mapping):
            given = [given[rank] for rank in sorted(given)]
        orders = list(map(_order, given))
    except ScheduleError as error:
        raise refuse(KEY, str(error), f"use simulator.actions, or {_NOTATION}") from None
    except Exception as error:
        fix = "it should take (ranks, microbatches, chunks), and return a list of actions a rank"
        raise refuse(KEY, f"the function failed with {error!r}", fix) from error
    return _checked(orders, ranks, microbatches, "")


def _order(given: Any) -> list[ScheduleItem]:
    if isinstance(given, Action | Pair):
        raise TypeError(f"{given} stands where a rank's list of actions should")
    items = _cells(given) if isinstance(given, str) else given
    return [_step(item) for item in items if item is not None]


def _step(item: Any) -> ScheduleItem:
    if isinstance(item, Pair):
        return Pair(*_step(item.forward).actions, *_step(item.backward).actions)
    if isinstance(item, Action):
        return parse_step(f"{index(item.stage)}{item.kind}{index(item.microbatch)}")
    if not isinstance(item, str):
        raise ScheduleError(f"{shown(item)} is not an action")
    return parse_step(item)


def from_csv(path: Path, ranks: int, microbatches: int, warnings: list[Problem]) -> Orders:
    """Read each rank's order from PyTorch's schedule CSV, and check it."""
    orders: list[list[ScheduleItem]] = []
    skipped = False
    for number, line in enumerate(read_text(path, _MAX_BYTES).split("\n"), start=1):
        cells = [] if line.lstrip().startswith("#") else _cells(line)
        if not orders and not any(re.match(r"\(?\d+[A-Za-z]", cell) for cell in cells):
            continue  # a title, a header or a blank row
        if cells and re.fullmatch(rf"(rank[ _]?)?{len(orders)}:?", cells[0], re.I):
            del cells[0]  # the row's label, as spreadsheets and pandas add
        skipped |= any(map(is_communication, cells))
        try:
            order = [parse_step(cell) for cell in cells if not is_communication(cell)]
        except ScheduleError as error:
            raise refuse_file(f"{path}:{number}", str(error), _NOTATION) from None
        orders += [order] if cells else []
    if skipped:
        cause = "only its compute actions are read; sends, receives and gathers follow from them"
        warnings.append(Problem(KEY, cause))
    used = 1 + max((a.microbatch for o in orders for step in o for a in step.actions), default=-1)
    if len(orders) == ranks and used < microbatches:
        cause = f"gives {microbatches} microbatches a step, but {path.name} has {used}"
        raise refuse("batch.global", cause, f"use {used} × dp × micro")
    return _checked(orders, ranks, microbatches, str(path))


def _cells(line: str) -> list[str]:
    """Split at commas, tabs, bars, spaces between actions, and semicolons other than a pair's."""
    between = r"(?:(?<=\d)|(?<=_B)) +(?=[\d(])"
    cells: Iterable[str] = re.split(rf"[,\t|]|{between}|;(?![^(;,]{{1,40}}\))", line)
    return [text for cell in cells if (text := cell.strip().strip("\"'").strip())]


def _checked(orders: Orders, ranks: int, microbatches: int, where: str) -> Orders:
    stages = len({action.stage for order in orders for step in order for action in step.actions})
    if stages * microbatches > MAX_STAGE_PASSES:
        cause = (
            f"its {stages:,} stages × {microbatches:,} microbatches is over the limit of"
            f" {MAX_STAGE_PASSES:,} stage passes"
        )
        raise ScenarioError(Problem(KEY, cause, "use fewer stages, or a smaller batch", where))
    found = flaws(orders, ranks, microbatches)
    if len(found) > _FLAWS_SHOWN:
        found[_FLAWS_SHOWN:] = [f"and {len(found) - _FLAWS_SHOWN:,} more"]
    if found:
        fix = (
            f"for each stage and each of {microbatches} microbatches, give one of the {ranks} rows"
            " an F and later a B (or an I and a W), in an order that its neighbours can follow"
        )
        raise ScenarioError(Problem(KEY, "\n  ".join(["cannot run:", *found]), fix, where))
    return orders
