"""A job's arguments, from one or more files, under the names that all the tools' tables share."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar

from simulator import units
from simulator.errors import Problem, ScenarioError, refuse, restating
from simulator.importers.draft import Draft
from simulator.importers.trainer.tables import Tool, matching
from simulator.scenario.schema import fields

T = TypeVar("T")
_OFF = ("", "none", "no", "false", "off", "0", "0.0", "[]", "{}")
_MOST = 10**9  # of any count
_MISSPELT = 0.93  # the likeness to a known argument from which an unknown one is taken for it


@dataclass(frozen=True)
class File:
    """A config's arguments by dotted key."""

    source: str
    tool: Tool
    values: dict[str, Any]
    lines: Mapping[str, int]

    def problem(self, key: str, cause: str, fix: str) -> Problem:
        where = f"{self.source}:{self.lines[key]}" if key in self.lines else self.source
        return Problem(key, cause, fix, where)


def is_on(value: Any) -> bool:
    """Whether a value asks for anything."""
    return str(value).strip().lower() not in _OFF


@dataclass
class Arguments:
    """The files of a job. Where two give a setting, the earlier one counts."""

    files: list[File]
    has_trainer: bool  # whether the first holds a trainer's arguments, whose defaults then apply
    asked: list[str] = field(default_factory=list)

    def places(self, name: str) -> Iterator[tuple[File, str]]:
        """Each argument that gives a setting, with its file."""
        for file in self.files:
            keys = file.tool.names.get(name, "").split()
            yield from ((file, key) for key in keys if file.values.get(key) is not None)

    def given(self, name: str) -> bool:
        return any(self.places(name))

    def raw(self, name: str) -> Any:
        self.asked.append(name)
        stated = (file.values[key] for file, key in self.places(name))
        usual = (file.tool.defaults[name] for file in self.files if name in file.tool.defaults)
        return next(stated, next(usual, None))

    def read(self, name: str, parse: Callable[[Any], T], default: T) -> T:
        if (value := self.raw(name)) is None:
            return default
        with restating(lambda problem: self.refusal(name, problem.cause, problem.fix).problems[0]):
            return parse(value)

    def on(self, name: str, *also: str) -> bool:
        """A switch. `also` lists other words that turn it on."""
        return self.word(name) in also or self.read(name, fields.flag, False)

    def count(self, name: str, default: int = 0) -> int:
        return self.read(name, _count, default)

    def number(self, name: str) -> float:
        return self.read(name, units.number, 0.0)

    def text(self, name: str) -> str:
        return str(self.raw(name) or "").strip()

    def word(self, name: str) -> str:
        return self.read(name, lambda value: str(value).strip().lower(), "")

    def words(self, name: str) -> list[str]:
        """A list, which may be written as text with commas or spaces."""
        value = self.raw(name) or []
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        return text.replace(",", " ").split()

    def cite(self, names: list[str]) -> str:
        """The arguments that gave these settings."""
        return ", ".join(dict.fromkeys(key for name in names for _, key in self.places(name)))

    def quote(self, name: str) -> str:
        """A setting as its file has it, or as it would have its default."""
        key = self.cite([name]) or self.files[0].tool.names.get(name, name).split()[0]
        return f"{key}: {_shown(self.raw(name))}"

    def refusal(self, name: str, cause: str, fix: str) -> ScenarioError:
        first = self.files[0]
        file, key = next(self.places(name), (first, first.tool.names.get(name, "")))
        return ScenarioError(file.problem(key, cause, fix))


def _count(value: Any) -> int:
    if not 1 <= (count := units.whole(value)) <= _MOST:
        raise refuse("", f"{count:g} is out of range", f"use 1 to {_MOST:,}")
    return count


def _shown(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, default=str))[:80]


def check(file: File) -> None:
    """Refuse a job that cannot be simulated, and a misspelling that would leave a default."""
    for pattern, cause in file.tool.refused.items():
        for key in matching(file.values, pattern):
            if is_on(file.values[key]):
                fix = "only the training of a whole language model, or of LoRA, is simulated"
                raise ScenarioError(file.problem(key, f"says that the job {cause}", fix))
    known = " ".join(file.tool.names.values()).split()
    for key in file.values:
        if key not in known and not matching([key], file.tool.harmless):
            for near in get_close_matches(key.lower().replace("-", "_"), known, 1, _MISSPELT):
                cause = f"is not an argument of {file.tool.title}"
                raise ScenarioError(file.problem(key, cause, f"did you mean {near}?"))


def sort_rest(draft: Draft, args: Arguments) -> None:
    """List each argument that was not read as ignored, or else as not modelled."""
    for file in args.files:
        read = " ".join(file.tool.names.get(name, "") for name in set(args.asked)).split()
        for key, value in file.values.items():
            if key in read or value is None:
                continue
            usual = file.tool.usual.get(key)
            is_usual = str(value).lower() == str(usual).lower() if usual else not is_on(value)
            if is_usual or matching([key], file.tool.harmless):
                draft.ignored.append(key)
            else:
                draft.not_modelled.append(f"{key}: {_shown(value)}")
