"""A DeepSpeed config's text as values by dotted key. DeepSpeed reads it as Hjson."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import hjson

from simulator import units
from simulator.errors import Problem, ScenarioError, refuse, refuse_file, restating
from simulator.importers.shell.unknowns import Unresolved
from simulator.scenario.read.yaml_text import MAX_DEPTH
from simulator.scenario.schema import fields

WRONG_FILE_FIX = (
    "give the JSON file that --deepspeed or --deepspeed_config names;"
    " `clustersim import trainer` reads a trainer's own config"
)
# Hjson needs no outer braces, so it would read a YAML file too, and lose its nesting.
_OPENS_AS_JSON = re.compile(r"(?:\s|(?:#|//)[^\n]*|/\*.*?\*/)*+[{\[]", re.DOTALL)


@dataclass
class Config:
    """A config's values by dotted key.

    Reading an "auto" raises Unresolved, because it stands for an argument of the trainer.
    """

    source: str
    values: dict[str, Any]
    asked: set[str] = field(default_factory=set)

    def is_auto(self, key: str) -> bool:
        self.asked.add(key)
        return str(self.values.get(key)).lower() == "auto"

    def raw(self, key: str) -> Any:
        if self.is_auto(key):
            raise Unresolved(f'{key} is "auto", which the trainer fills in')
        return self.values.get(key)

    def on(self, key: str, default: bool = False) -> bool:
        value = self.raw(key)
        return default if value is None else bool(self._read(key, fields.flag, value))

    def whole(self, key: str, default: int = 0, least: int = 1, most: float = 1e13) -> int:
        if (value := self.raw(key)) is None:
            return default
        return int(self._read(key, lambda v: _within(units.whole(v), least, most), value))

    def choice(self, key: str, default: str, *names: str, **aliases: str) -> str:
        if (value := self.raw(key)) is None:
            return default
        return str(self._read(key, lambda v: fields.choose(v, names, aliases), value))

    def refusal(self, key: str, cause: str, fix: str) -> ScenarioError:
        return ScenarioError(Problem(key, cause, fix, self.source))

    def _read(self, key: str, parse: Any, value: Any) -> Any:
        with restating(lambda problem: problem._replace(key=key, where=self.source)):
            return parse(value)


def _within(number: int, least: int, most: float) -> int:
    if not least <= number <= most:
        raise refuse("", f"{number:g} is out of range", f"use {least} to {most:g}")
    return number


def read_config(text: str, source: str) -> Config:
    """Parse a DeepSpeed config, and refuse a key that is given twice."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise refuse_file(source, f"{units.shown(key)} is given twice", "keep one of them")
            found[key] = value
        return found

    def leaves(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > MAX_DEPTH:
            raise refuse_file(source, "is nested too deeply", "flatten it")
        if isinstance(value, dict):
            for name, item in value.items():
                yield from leaves(item, f"{key}.{name[:80]}" if depth else name[:80], depth + 1)
        elif value is not None:
            yield key, "[...]" if isinstance(value, list) else value

    if not _OPENS_AS_JSON.match(text):
        raise refuse_file(source, "is not a DeepSpeed config, which opens with {", WRONG_FILE_FIX)
    try:
        data = hjson.loads(text, object_pairs_hook=table)
    except ScenarioError:
        raise
    except hjson.HjsonDecodeError as error:
        cause = f"is not valid JSON or Hjson: {' '.join(error.msg.split())[:100]}"
        where = f"{source}:{error.lineno}"
        raise refuse_file(where, cause, "check the brackets and quotes") from None
    except RecursionError:
        raise refuse_file(source, "is nested too deeply", "flatten it") from None
    except (ValueError, IndexError, OverflowError):  # hjson's, for cut-off text and huge numbers
        fix = "check its end, and its numbers"
        raise refuse_file(source, "is not valid JSON or Hjson", fix) from None
    if not isinstance(data, dict):
        cause = f"should be a table of keys, not {units.shown(data)}"
        raise refuse_file(source, cause, "give ds_config.json")
    return Config(source, dict(leaves(data, "", 0)))
