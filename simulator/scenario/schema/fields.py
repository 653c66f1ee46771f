"""The types of the schema's values, and how pydantic's findings become problems."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import core_schema

from schedules.keys import Condition
from simulator import units
from simulator.errors import Problem, ScenarioError, nearest, refuse, suggest
from simulator.units import shown

T = TypeVar("T")

GAP = "FILL_IN"  # what `import` writes where it does not know, so that no default stands in
_PROBLEMS_SHOWN = 50

# What frameworks and papers call our keys, where the nearest spelling would mislead.
_SYNONYMS = {
    r"expert.*(tensor|tp).*|etp": "parallel.expert_tp",
    r"tensor.*|tpsize": "parallel.tp",
    r"(virtual.*|vpp|chunks)": "parallel.virtual_stages",
    r"pipeline.*parallel.*|pipeline|ppsize": "parallel.pp",
    r"contextparallel.*|cpsize": "parallel.cp",
    r"expert.*parallel.*|epsize": "parallel.ep",
    r"dataparallel.*|dpsize": "parallel.dp",
    r"fsdp|zerostage": "parallel.zero",
    r"globalbatch.*|batchsize|gbs": "batch.global",
    r"(activation|gradient)checkpointing": "training.recompute",
    r"(num|n)?gpus|worldsize": "cluster.gpus",
}


_UNITS: Mapping[object, tuple[str, str]] = {
    units.size_bytes: ("bytes", "25MB or 80GiB"),
    units.bytes_per_s: ("bytes a second", "400Gb/s or 50GB/s"),
    units.flops: ("FLOP/s", "989 TFLOP/s"),
}


class Section(BaseModel):
    # A dotted key is allowed anywhere, so the JSON Schema lets those through.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        json_schema_extra={"patternProperties": {r"\.": {}}},
    )

    def given(self) -> dict[str, Any]:
        """The keys that the scenario sets."""
        return {name: value for name, value in self if name in self.model_fields_set}


class Applies(NamedTuple):
    """Annotates a field with the conditions under which its key has an effect."""

    conditions: tuple[Condition, ...]


def key(default: Any, description: str, applies: tuple[Condition, ...] = (), **options: Any) -> Any:
    """A key with its line in the manual. A section's class may stand as the default."""
    options["default_factory" if isinstance(default, type) else "default"] = default
    field = Field(description=description, **options)
    field.metadata += [Applies(applies)] if applies else []
    return field


class Reads:
    """Annotates a value that a function of ours reads, in place of pydantic's own parsing."""

    def __init__(self, parse: Callable[[Any], Any], **json_schema: Any) -> None:
        self._parse, self._json_schema = parse, json_schema

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        return core_schema.no_info_plain_validator_function(self._parse)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return dict(self._json_schema)


def ranged(parse: Callable[[Any], float], least: float, most: float, kind: str = "number") -> Reads:
    """A reader of quantities from `least` to `most`."""

    def read(value: Any) -> float:
        quantity = parse(value)
        if 0 < quantity < least and parse in _UNITS and isinstance(value, int | float):
            unit, example = _UNITS[parse]
            cause = f"{value} is too small: a bare number is in {unit}"
            raise refuse("", cause, f"add a unit, as in {example}")
        if quantity < least:
            floor = "above zero" if quantity <= 0 < least < 1 else f"at least {least:g}"
            raise refuse("", f"{shown(value)} is too small", f"make it {floor}")
        if quantity > most and parse is units.seconds and isinstance(value, int | float):
            cause = f"{value} is too large: a bare number is in seconds"
            raise refuse("", cause, f"add a unit, as in 5ms, and keep to {most:,.10g} s")
        if quantity > most:
            raise refuse("", f"{shown(value)} is too large", f"make it at most {most:,.10g}")
        return quantity

    return Reads(read, type=[kind, "string"])


def squashed(name: object) -> str:
    """A name without its case and punctuation, so that `DualPipeV` finds `dualpipe-v`."""
    return re.sub(r"[-_\s]", "", str(name).lower().replace("+", "plus"))


def choose(value: Any, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The name that a value means, whatever its case and punctuation."""
    names = list(names)
    if type(value) is str and value in names and not aliases:
        return value
    known = {squashed(name): name for name in names}
    if match := (known | dict(aliases or {})).get(squashed(value)):
        return match
    raise refuse("", f"{shown(value)} is not known", nearest_name(value, known.values()))


def nearest_name(value: object, names: Iterable[str]) -> str:
    """Suggest a name. One that ends alike wins: `h100` means `dgx-h100`, not `h800`."""
    given, known = squashed(value), list(names)
    for name in known if len(given) > 3 else ():
        if squashed(name).endswith(given) or (len(name) > 3 and given.endswith(squashed(name))):
            return f"did you mean {name}?"
    return suggest(str(value), known)


def argument(name: str, parse: Callable[[Any], T], value: Any) -> T:
    """A function's argument, read as a scenario's value would be."""
    try:
        return parse(value)
    except ScenarioError as error:
        raise ScenarioError(error.problems[0]._replace(key=name)) from None
    except TypeError:
        raise refuse(name, f"{shown(value)} is not a list", "write it like [0, 1]") from None


def one_of(*names: str, **aliases: str) -> Reads:
    """A reader of one of these names."""
    return Reads(lambda value: choose(value, names, aliases), enum=list(names))


def flag(value: Any) -> bool:
    """A value as true or false; yes, on and 1 are true too."""
    words = dict.fromkeys(("true", "yes", "on", "1", "y"), True)
    words |= dict.fromkeys(("false", "no", "off", "0", "n"), False)
    if (word := str(value).strip().lower()) not in words:
        raise refuse("", f"{shown(value)} is neither true nor false", "write true or false")
    return words[word]


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise refuse("", f"expected text, not {shown(value)}", "put it in quotes")
    joiners = "\u200c\u200d"  # which Persian words and emoji need
    return "".join(c if c.isprintable() or c in joiners else " " for c in str(value)).strip()


def _listed(value: Any) -> Any:
    """One item stands for a list of it, and so does text with commas. `none` is empty."""
    if value is False or (isinstance(value, str) and value.strip().lower() == "none"):
        return []
    if isinstance(value, str):
        return [item for item in re.split(r"[,;\s]+", value.strip("[] ")) if item]
    return value if isinstance(value, list) else [value]


class Loosely(BeforeValidator):
    """Annotates a table or list that may also be written in a shorter form."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        full = handler(schema)
        shorter = full.get("items", {"type": "string"})
        return {"anyOf": [full, shorter]}


def shorthand(name: str) -> Loosely:
    """A bare value stands for a table with this one key."""
    return Loosely(lambda value: value if isinstance(value, dict) else {name: value})


Listed = Loosely(_listed)
Flag = Annotated[bool, Reads(flag, type="boolean")]
Text = Annotated[str, Reads(_text, type="string")]
Count = Annotated[int, ranged(units.whole, 1, 1e9, "integer")]
Index = Annotated[int, ranged(units.whole, 0, 2**53, "integer")]
Amount = Annotated[float, ranged(units.amount, 0, 1e18)]
Factor = Annotated[float, ranged(units.number, 1, 1e6)]
Time = Annotated[float, ranged(units.seconds, 0, 1e9)]
Duration = Annotated[float, ranged(units.seconds, 1e-9, 1e9)]
Size = Annotated[float, ranged(units.size_bytes, 0, 1e15)]
Capacity = Annotated[float, ranged(units.size_bytes, 1e3, 1e15)]
Bandwidth = Annotated[float, ranged(units.bytes_per_s, 1e3, 1e18)]
Flops = Annotated[float, ranged(units.flops, 1e6, 1e21)]

S = TypeVar("S", bound=Section)


def validated(section: type[S], data: Any, prefix: str = "") -> S:
    """The data as a section, or a ScenarioError with everything that is wrong in it."""
    try:
        return section.model_validate(data)
    except ValidationError as error:
        found = error.errors(include_url=False)
    problems = [_problem(section, data, each, prefix) for each in found[:_PROBLEMS_SHOWN]]
    if len(found) > _PROBLEMS_SHOWN:
        problems.append(Problem("", f"and {len(found) - _PROBLEMS_SHOWN:,} more"))
    raise ScenarioError(*problems)


def _as_written(data: Any, location: tuple[int | str, ...]) -> list[str]:
    """The path without the index of a list that the user wrote as a single item."""
    path = []
    for part in location:
        if isinstance(part, str):
            data = data.get(part) if isinstance(data, dict) else None
        elif isinstance(data, list):
            data = data[part]
        else:
            continue
        path.append(str(part))
    return path


def _problem(root: type[Section], data: Any, error: Any, prefix: str) -> Problem:
    path = _as_written(data, error["loc"])
    dotted = ".".join(filter(None, [prefix, *path]))
    if isinstance(error["input"], str) and error["input"] == GAP:
        cause = f"{GAP!r} is a gap that the import left"
        return Problem(dotted, cause, f"replace it, or add --set {dotted}=VALUE")
    if isinstance(ours := error.get("ctx", {}).get("error"), ScenarioError):
        problem = ours.problems[0]
        return problem._replace(key=".".join(filter(None, (dotted, problem.key))))
    if error["type"] == "extra_forbidden":
        meant, fix = _nearest_key(root, path)
        return Problem(dotted, "unknown key", fix, kind="unknown", meant=meant)
    if error["type"] == "missing":
        return Problem(dotted, "is missing", "add it")
    if error["type"] != "model_type":
        return Problem(dotted, error["msg"], "see `clustersim schema`")
    cause = f"should be a table of keys, not {shown(error['input'])}"
    return Problem(dotted, cause, f"its keys are {', '.join(_keys_under(root, path))}")


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a field holds, alone or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def all_keys(section: type[Section], prefix: str = "") -> dict[str, Any]:
    """Every dotted key under a section, with its pydantic field."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + (field.alias or name)] = field
        if inner := section_in(field.annotation):
            keys |= all_keys(inner, f"{prefix}{field.alias or name}.")
    return keys


def _keys_under(root: type[Section], path: list[str]) -> list[str]:
    parent = ".".join(part for part in path if not part.isdecimal())
    return [k.rpartition(".")[2] for k in all_keys(root) if k.rpartition(".")[0] == parent]


def _nearest_key(root: type[Section], path: list[str]) -> tuple[str, str]:
    """Return the key that an unknown one probably stands for, if any, and the fix."""
    name, keys, siblings = path[-1], all_keys(root), _keys_under(root, path[:-1])
    if re.fullmatch(r"(num|n)?nodes", squashed(name)) and "cluster.gpus" in keys:
        return "cluster.gpus", "give cluster.gpus: the nodes times the GPUs of each"
    meant = [k for other, k in _SYNONYMS.items() if re.fullmatch(other, squashed(name))]
    elsewhere = [k for k in meant if k in keys]
    elsewhere += [k for k in keys if k.endswith(f".{name}") or k == name]
    if elsewhere:
        return elsewhere[0], f"did you mean {elsewhere[0]}?"
    return nearest(name, siblings), suggest(name, siblings)
