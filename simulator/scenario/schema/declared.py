"""Turns the keys that dataclasses declare with `schedules.keys.key` into schema sections."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import create_model

from schedules.keys import REQUIRED, Declared, declared_keys
from simulator import units
from simulator.scenario.schema import forms
from simulator.scenario.schema.fields import (
    Amount,
    Count,
    Flag,
    Index,
    Listed,
    Reads,
    Section,
    Size,
    Time,
    key,
    one_of,
    ranged,
)

S = TypeVar("S", bound=type[Section])
Fields = dict[str, Any]  # as pydantic's create_model takes them

_BY_UNIT: Mapping[str, Any] = {
    "time": Time,
    "size": Size,
    "count": Amount,
    "layers": Annotated[Any, Reads(forms.counts, type=["integer", "array"])],
}


def fields_of(holder: Any, with_defaults: bool = True) -> Fields:
    """The fields for a dataclass's keys. Without defaults, a key that is not given reads None."""
    return {name: _field(each, with_defaults) for name, each in declared_keys(holder).items()}


def section_of(holder: Any, with_defaults: bool = True) -> Any:
    """A section with a dataclass's keys."""
    return create_model(holder.__name__, __base__=Section, **fields_of(holder, with_defaults))


def extended(fields: Fields) -> Callable[[S], S]:
    """A class decorator that adds these fields to a section."""

    def extend(section: Any) -> Any:
        name, module = section.__name__, section.__module__
        return create_model(name, __base__=section, __module__=module, **fields)

    return extend


def _field(declared: Declared, with_defaults: bool) -> tuple[Any, Any]:
    default, description = declared.key.default, declared.key.description
    takes = section_of(declared.table, False) if declared.table else _takes(declared)
    is_plain = not (default in (None, REQUIRED) or callable(default) or declared.table)
    if is_plain and with_defaults:
        shown = sorted(default) if isinstance(default, frozenset | tuple) else default
        return takes, key(shown, description, applies=declared.key.applies)
    if is_plain and not description.endswith(")"):
        description += f" ({str(default).lower()})"
    return takes | None, key(None, description, applies=declared.key.applies)


def _takes(declared: Declared) -> Any:
    """The type that reads a key's value."""
    options, kind = declared.key, declared.type
    if options.unit:
        return _BY_UNIT[options.unit]
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    listed = get_origin(kind) in (tuple, frozenset)
    kind = get_args(kind)[0] if listed else kind
    one: Any
    if kind is bool:
        one = Flag
    elif kind is str and not options.choices:
        one = Annotated[str, Reads(lambda value: str(value).strip().lower(), type="string")]
    elif kind is str:
        one = Annotated[str, one_of(*options.choices, **options.aliases)]
    elif kind is float:
        one = Annotated[float, ranged(units.number, options.least, options.most or 1e6)]
    elif options.most or options.least > 1:
        one = Annotated[int, ranged(units.whole, options.least, options.most or 1e9, "integer")]
    else:
        one = Count if options.least else Index
    return Annotated[list[one], Listed] if listed else one
