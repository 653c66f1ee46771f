"""What each tool calls its arguments, and their defaults. tools/trainer.toml explains the form."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Tool:
    """One tool's table."""

    title: str = ""
    framework: str = "transformers"
    post_training_framework: str = ""  # if it hands post-training to another
    marks: str = ""
    harmless: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    usual: Mapping[str, Any] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)
    trainers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def extended(self, table: Mapping[str, Any]) -> "Tool":
        """This table with another's entries over it."""
        merged: dict[str, Any] = {
            key: {**getattr(self, key), **value} if isinstance(value, dict) else value
            for key, value in table.items()
        }
        merged["harmless"] = f"{self.harmless} {table.get('harmless', '')}"
        return replace(self, **merged)


@cache
def tool(name: str) -> Tool:
    """The table in tools/NAME.toml."""
    table = tomllib.loads((files(__package__) / "tools" / f"{name}.toml").read_text("utf-8"))
    return (tool(table.pop("base")) if "base" in table else Tool()).extended(table)


def matching(keys: Iterable[str], patterns: str) -> list[str]:
    """The keys that match one of the patterns, which spaces separate."""
    return [key for key in keys if any(fnmatchcase(key, each) for each in patterns.split())]


def tool_of(keys: Iterable[str]) -> str | None:
    """The name of the tool whose config has these keys."""
    keys = list(keys)
    for name in ("accelerate", "peft", "axolotl", "llamafactory", "trl", "trainer"):
        marks = [tool(name).marks, *(each["marks"] for each in tool(name).trainers.values())]
        if matching(keys, " ".join(marks)):
            return name
    return None
