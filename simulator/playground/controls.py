"""What the playground offers: lessons, their controls, and the values that each control takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from simulator.errors import refuse, suggest
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.read.source import Overrides, Source
from simulator.units import shown


@dataclass(frozen=True)
class Control:
    """A slider, or a row of buttons. Each of its values stands for some overrides."""

    name: str  # in the page's address
    label: str
    options: Mapping[str, Overrides]  # by the text that is shown
    default: str
    is_slider: bool = True


class Check(NamedTuple):
    """A textbook's formula with its numbers put in, beside the simulated figure."""

    formula: str
    simulated: str
    agrees: bool
    why: str  # the cause of their difference, or what to note when they agree


@dataclass(frozen=True)
class Lesson:
    """A scenario, the controls that change it, and what to look for."""

    name: str
    title: str
    job: str  # what is simulated, in a few words
    look_for: str
    source: Source
    controls: tuple[Control, ...]
    focus: str = ""  # the category of the step's time that gets a large figure
    follows: Callable[[Overrides], Overrides] | None = None  # keys that depend on several controls
    explain: Callable[[Mapping[str, str], DescribedOutcome], Check] | None = None
    is_own: bool = False  # the user's scenario, which may be large and may name files

    def chosen(self, values: Mapping[str, Any]) -> dict[str, str]:
        """The value of every control. A control or a value that is not offered is refused."""
        controls = {control.name: control for control in self.controls}
        for name, value in values.items():
            if name not in controls:
                raise refuse("", f"there is no control {shown(name)}", suggest(name, controls))
            if not isinstance(value, str) or value not in controls[name].options:
                fix = f"use one of {', '.join(controls[name].options)}"
                raise refuse(name, f"{shown(value)} is not offered", fix)
        return {name: values.get(name, control.default) for name, control in controls.items()}

    def label_of(self, key: str) -> str:
        """The label of the control that sets a scenario's key, or else the key itself."""
        for control in self.controls:
            if any(keys.get(key) is not None for keys in control.options.values()):
                return control.label
        return key

    def overrides(self, values: Mapping[str, Any]) -> Overrides:
        """The scenario's keys that these values set. The faults of several controls add up."""
        chosen, overrides = self.chosen(values), dict[str, Any]()
        for control in self.controls:
            for key, value in control.options[chosen[control.name]].items():
                adds_up = key == "faults" and key in overrides
                overrides[key] = [*overrides[key], *value] if adds_up else value
        return overrides | (self.follows(overrides) if self.follows else {})


def each(key: str, values: Iterable[Any], text: Callable[[Any], str] = str) -> dict[str, Overrides]:
    """Make the options that set one key to each of these values.

    >>> each("parallel.tp", [1, 2])
    {'1': {'parallel.tp': 1}, '2': {'parallel.tp': 2}}
    """
    return {text(value): {key: value} for value in values}
