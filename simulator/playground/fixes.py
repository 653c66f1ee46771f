"""Says how to leave a setting that cannot run, by values that the controls offer."""

from collections.abc import Iterator
from itertools import islice

from simulator.errors import Problem, ScenarioError
from simulator.playground.controls import Control, Lesson
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import Progress

_MOST_WAYS = 2


def way_out(lesson: Lesson, values: dict[str, str], problem: Problem, progress: Progress) -> str:
    """Name moves of one control that make the job valid, or else the way back to the defaults."""

    def is_valid(setting: dict[str, str]) -> bool:
        progress("looking for a setting that runs", 0)
        try:
            prepare(lesson.source.changed(lesson.overrides(setting)))
        except ScenarioError:
            return False
        return True

    def moves(control: Control) -> Iterator[str]:
        for value in _nearest_first(control, values[control.name]):
            if is_valid(values | {control.name: value}):
                yield f"“{control.label}” to {value}"

    moved = [each for each in lesson.controls if values[each.name] != each.default]
    # The control that is blamed comes first, and then those that have left their defaults.
    blamed = lesson.label_of(problem.key)
    controls = sorted(lesson.controls, key=lambda each: (each.label != blamed, each not in moved))
    # A valid job was refused as it ran, and only a run of each other setting would judge that.
    found = () if is_valid(values) else (next(moves(each), "") for each in controls)
    if ways := list(islice(filter(None, found), _MOST_WAYS)):
        return f"set {', or '.join(ways)}"
    back = " and ".join(f"“{each.label}” to {each.default}" for each in moved)
    return f"set {back}" if back else problem.fix


def _nearest_first(control: Control, value: str) -> list[str]:
    """A row of buttons has no order, so its default counts as the nearest."""
    options = list(control.options)
    start = options.index(value if control.is_slider else control.default)
    others = (each for each in options if each != value)
    return sorted(others, key=lambda each: abs(options.index(each) - start))
