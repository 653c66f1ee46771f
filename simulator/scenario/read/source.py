"""A scenario as nested data, from a name, a path or a mapping, with overrides applied."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from simulator.errors import Problem, ScenarioError, refuse, refuse_file, restating, suggest
from simulator.scenario.read import yaml_text
from simulator.scenario.read.earlier import as_meant
from simulator.scenario.read.files import as_path, as_unicode, read_json, read_text
from simulator.scenario.read.foreign import refuse_trainers_config
from simulator.units import shown

Given = str | os.PathLike[str] | Mapping[str, Any]
ScenarioData = dict[str, Any]  # in nested tables, as a file gives them
Overrides = dict[str, Any]  # by dotted key, as `--set` gives them. None removes a key

MAX_GRAPH_BYTES = 2**28
MAX_MAPPING_VALUES = 10_000_000  # in a scenario given from Python, which may hold a whole graph
_SUMMARY_BYTES = range(2**16, 2**24 + 1)  # of one that may be past the limits of a scenario file

# A key that may be a bare value or a table, and the table's key that the bare value stands for.
SHORTHANDS = {
    "model": "preset",
    "cluster": "preset",
    "gpu": "name",
    "fabric": "kind",
    "placement": "nodes",
    "calibration": "file",
}


@dataclass
class Source:
    """A scenario's data before it is validated, with the place where each key was given."""

    data: dict[str, Any] = field(default_factory=dict)
    name: str = "scenario"
    path: Path | None = None
    places: dict[str, str] = field(default_factory=dict)  # where each dotted key was given
    overridden: set[str] = field(default_factory=set)

    def file(self, key: str, given: str | os.PathLike[str]) -> Path:
        """A path in a file is relative to that file; an override's, to the working folder."""
        in_file = self.path and not any(f"{key}.".startswith(f"{o}.") for o in self.overridden)
        folder = self.path.parent if self.path and in_file else Path()
        return folder / as_path(os.path.expanduser(given))

    def ships(self, key: str) -> bool:
        """Whether a shipped scenario set this key, perhaps for other sizes of the job."""
        is_overridden = any(f"{key}.".startswith(f"{each}.") for each in self.overridden)
        return key in self.places and not is_overridden and self.path in shipped().values()

    def changed(self, overrides: Mapping[str, Any]) -> "Source":
        """A copy with further overrides. The file is not read again."""
        _check_size(overrides)
        data = _nested(self.data, "", 0)
        source = Source(data, self.name, self.path, dict(self.places), set(self.overridden))
        with source.locating():
            _override(source, overrides)
        return source

    def locate(self, problem: Problem) -> Problem:
        key = problem.key
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return problem._replace(where=problem.where or self.places.get(key, ""))

    def locating(self) -> AbstractContextManager[None]:
        """Give every problem raised inside its file and line."""
        return restating(self.locate)


def is_graph_file(path: Path) -> bool:
    """Tell whether a file holds a graph and not a scenario. Either may be JSON."""
    if path.suffix.lower() == ".json" and path.is_file():
        with suppress(ValueError, TypeError, RecursionError):
            return "nodes" in json.loads(read_text(path, MAX_GRAPH_BYTES))
    return path.suffix.lower() in (".graphml", ".xml")


def is_graph(value: object) -> bool:
    """Tell whether a value is a networkx graph, without importing networkx, which is slow."""
    return hasattr(value, "is_directed")


def shipped() -> dict[str, Path]:
    """Return the path of each shipped scenario, by its name."""
    return {path.stem: path for path in sorted(Path(str(files("scenarios"))).glob("*.yaml"))}


def find(name: str | os.PathLike[str]) -> Path:
    """Return the path of a scenario: the file of that name if it exists, or else a shipped one."""
    text = os.fspath(name)
    if os.path.exists(text) and not os.path.isdir(text):
        return Path(text)
    if "\n" in text.strip():
        fix = "save it and give the path, or give a mapping"
        raise refuse("", "a scenario's text was given in place of its name", fix)
    known = shipped()
    if text.lower() not in known:
        cause = "is neither a file nor a shipped scenario"
        fix = (
            "check the path"
            if Path(text).suffix.isalpha() or os.sep in text
            else suggest(text, known)
        )
        raise refuse_file(text or "''", cause, fix)
    return known[text.lower()]


def load(
    scenario: Given, overrides: Overrides | None = None, repeats: list[Problem] | None = None
) -> Source:
    """Read a scenario, and apply the overrides.

    Keys that a file gives twice or with no colon are refused, or else noted in `repeats`.
    """
    source = Source()
    data: Any = scenario
    if isinstance(scenario, str | os.PathLike):
        source.path = path = find(scenario)
        label = as_unicode(str(path)) if os.path.isfile(scenario) else path.name
        text = read_text if os.path.exists(scenario) else partial(Path.read_text, encoding="utf-8")
        data, lines = _large_summary(path) or yaml_text.parse(text(path), label, repeats)
        source.name = as_unicode(path.stem)
        source.places = {"": label} | {key: f"{label}:{line}" for key, line in lines.items()}
    with source.locating():
        if not isinstance(data, Mapping):
            cause = "is empty" if data is None else f"should be a table of keys, not {shown(data)}"
            raise refuse("", cause, "start from `clustersim show gpt3-175b`")
        if not isinstance(overrides or {}, Mapping):
            raise refuse("", "overrides should be a mapping", 'write {"parallel.tp": 8}')
        if source.path and data.keys().isdisjoint(("cluster", "batch")):
            refuse_trainers_config(data, source.places[""], "a scenario")
        _check_size([data, overrides])
        if _is_summary(data):
            data = as_meant(data["scenario"], data)
            source.places = {k.removeprefix("scenario."): v for k, v in source.places.items()}
        source.data = _nested(data, "", 0)
        _override(source, overrides or {})
    return source


def _check_size(given: Any) -> None:
    if _size(given, {}, 0) > MAX_MAPPING_VALUES:
        cause = f"expands to over {MAX_MAPPING_VALUES:,} values"
        raise refuse("", cause, "remove the lists or tables that repeat")


def _override(source: Source, overrides: Mapping[str, Any]) -> None:
    for key, value in _dotted_overrides(overrides, ""):
        source.places = {k: v for k, v in source.places.items() if not k.startswith(f"{key}.")}
        source.places[key] = "override"
        source.overridden.add(key)
        _put(source.data, key.split("."), _plain(value, key, 0), key, replaces=True)


def _is_summary(data: Any) -> bool:
    is_result = isinstance(data, Mapping) and "step_time_s" in data
    return is_result and isinstance(data.get("scenario"), Mapping)


def _large_summary(path: Path) -> tuple[Any, dict[str, int]] | None:
    """A summary spells everything out. A large one is read as plain JSON, without its lines."""
    with suppress(OSError, ScenarioError):
        if path.suffix.lower() == ".json" and path.stat().st_size in _SUMMARY_BYTES:
            data = read_json(path, _SUMMARY_BYTES.stop)
            return (data, {}) if _is_summary(data) else None
    return None


def _size(value: Any, known: dict[int, int], depth: int) -> int:
    """How many values a copy would hold. What is shared is walked only once."""
    if isinstance(value, range):
        return len(value[: MAX_MAPPING_VALUES + 1])
    if not isinstance(value, dict | list | tuple) or depth > yaml_text.MAX_DEPTH + 2:
        return 1
    if id(value) not in known:
        items = value.values() if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_size(item, known, depth + 1) for item in items)
    return known[id(value)]


def _dotted_overrides(table: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """An override's tables merge with the scenario's, unless they name a whole new model."""
    for name, value in table.items():
        key = prefix + str(name).strip().lower()
        merges = isinstance(value, Mapping) and value and len(key) < 200
        if merges and not (key == "model" and {"preset", "profile", "heads"} & set(value)):
            yield from _dotted_overrides(value, f"{key}.")
        else:
            yield key, value


def _plain(value: Any, key: str, depth: int) -> Any:
    if depth > yaml_text.MAX_DEPTH:
        raise refuse(key[:60], "is nested too deeply", "flatten it")
    if isinstance(value, Mapping):
        return _nested(value, f"{key}.", depth + 1)
    if key == "cluster" and is_graph(value):
        return {"graph": value}
    if isinstance(value, list | tuple | range):
        return [_plain(item, f"{key}.{i}", depth + 1) for i, item in enumerate(value)]
    return value


def _nested(table: Mapping[Any, Any], prefix: str, depth: int) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in table.items():
        key = str(name).strip().lower()
        if value is not None:
            _put(nested, key.split("."), _plain(value, prefix + key, depth), prefix + key, False)
    return nested


def _put(table: Any, path: list[str], value: Any, key: str, replaces: bool) -> None:
    """Set a dotted key. A value of None takes the key out."""
    if len(path) > yaml_text.MAX_DEPTH:
        raise refuse(key[:60], "is nested too deeply", "flatten it")
    name, *rest = path
    slot: Any = name
    if isinstance(table, list):
        if not (name.isdecimal() and len(name) < 9 and int(name) < len(table)):
            raise refuse(
                key, f"the list has no item {name}", f"it has {len(table)}, counted from 0"
            )
        slot = int(name)
    old = table[slot] if isinstance(table, list) else table.get(slot)
    if old is not None and not isinstance(old, dict) and name in SHORTHANDS:
        old = {SHORTHANDS[name]: old}
    if rest:
        if old is not None and not isinstance(old, dict | list) and not replaces:
            raise refuse(key, f"{name} is given both as a value and as a table", "keep one of them")
        table[slot] = old if isinstance(old, dict | list) else {}
        _put(table[slot], rest, value, key, replaces)
    elif value is None:
        if old is not None:
            del table[slot]
    elif old is None or replaces:
        table[slot] = value
    elif isinstance(old, dict) and (isinstance(value, dict) or name in SHORTHANDS):
        table[slot] = old
        given = value if isinstance(value, dict) else {SHORTHANDS[name]: value}
        for inner, item in given.items():
            _put(old, [inner], item, f"{key}.{inner}", replaces)
    else:
        raise refuse(key, "is given twice", "keep one of them")
