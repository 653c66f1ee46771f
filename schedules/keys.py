"""Scenario keys, declared as the fields of dataclasses.

A field made with `key` is the only declaration of that key. The scenario's schema, the manual, the
copy of the scenario in a summary, and the warning that the key has no effect all follow from it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

T = TypeVar("T")
REQUIRED: Any = MISSING


class Condition(NamedTuple):
    """What a job must be like for a key to have an effect on it."""

    holds: Callable[[Any], object]  # it is given the `Job`, which is itself made of keys
    otherwise: str  # completes the warning "has no effect ..."
    fix: str = ""
    quiet: bool = False  # the key may stand at its default without a warning, and is still stored


class Flaw(NamedTuple):
    """Something wrong with a key's value, for the simulator to refuse or warn of."""

    key: str
    cause: str
    fix: str = ""


class Idle(Flaw):
    """A key has no effect in this job. Its cause completes the warning "has no effect ..."."""


@dataclass(frozen=True)
class Key:
    """What `key` records."""

    default: Any
    description: str
    name: str = ""
    least: float = 1
    most: float | None = None
    unit: str = ""
    choices: Iterable[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    applies: tuple[Condition, ...] = ()


def key(default: Any, description: str, **options: Any) -> Any:
    """A dataclass field that is also a scenario key. Its annotation says what values it takes.

    `default` is a value, `REQUIRED`, or a function of the keys before this one. The options are:

    - `least` and `most`, the range of a number (from 1), and its `unit`: time, size or count;
    - `choices`, the names that it takes, and `aliases` for them;
    - `applies`, the conditions under which it has an effect;
    - `name`, if the key is not named as the field is.
    """
    metadata = {Key: Key(default, description, **options)}
    return field(default=MISSING if callable(default) else default, metadata=metadata)


class Declared(NamedTuple):
    """A key, with the field that holds it."""

    field: str
    type: Any
    key: Key

    @property
    def table(self) -> Any:
        """The dataclass of this key's own keys, if it is a table."""
        return next(filter(is_dataclass, (self.type, *get_args(self.type))), None)


@cache
def declared_keys(holder: Any) -> Mapping[str, Declared]:
    """The keys that a dataclass declares, by their names in a scenario."""
    types = get_type_hints(holder)
    found = [(each.name, each.metadata[Key]) for each in fields(holder) if Key in each.metadata]
    return {key.name or name: Declared(name, types[name], key) for name, key in found}


def missing_keys(holder: Any, given: Mapping[str, Any]) -> list[str]:
    """The names of the required keys that are not given."""
    required = (name for name, d in declared_keys(holder).items() if d.key.default is REQUIRED)
    return [name for name in required if name not in given]


def from_keys(holder: type[T], given: Mapping[str, Any], context: Mapping[str, Any]) -> T:
    """An instance of a dataclass, with defaults for the keys that are not given."""
    return holder(**values_of(holder, given, context))


def values_of(holder: Any, given: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """A dataclass's fields, from its keys. A default that is a function also sees `context`."""
    known, values = SimpleNamespace(**context), {}
    for name, declared in declared_keys(holder).items():
        value = given.get(name)
        if value is None:
            default = declared.key.default
            value = default(known) if callable(default) else default
        elif isinstance(value, Mapping):
            value = from_keys(declared.table, value, vars(known))
        if isinstance(value, list):
            value = frozenset(value) if declared.key.choices else tuple(value)
        values[declared.field] = vars(known)[declared.field] = value
    return values


def keys_of(instance: Any, holder: Any = None) -> dict[str, Any]:
    """The keys that would make this instance again, as plain data. `holder` may be a base class."""
    keys: dict[str, Any] = {}
    holder = holder or type(instance)
    for name, declared in declared_keys(holder).items():
        value = getattr(instance, declared.field)
        if isinstance(value, frozenset):
            keys[name] = [choice for choice in declared.key.choices if choice in value]
        elif isinstance(value, tuple):
            keys[name] = list(value)
        elif value is not None:
            keys[name] = keys_of(value) if is_dataclass(value) else value
    return keys
