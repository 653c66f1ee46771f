"""The table of families, which is the files in `families/`. `dense.toml` explains a row."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from simulator.scenario.huggingface.settings import SETTINGS, SHAPE, Config, checked
from simulator.scenario.huggingface.shape import UNWRITTEN, Settings

_TABLES = ("attention", "mlp", "mixer", "fixed", "names", "keys", "only")
_ALWAYS_READ = {"kv_heads": 0, "head_dim": 0, "tied": False}


@dataclass(frozen=True)
class Family:
    """How transformers reads the configs of one `model_type`."""

    name: str
    defaults: Mapping[str, Any]  # of the settings that it reads
    names: Mapping[str, tuple[str, ...]]  # of those settings; the first that is found counts
    fixed: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)
    only: Mapping[str, Any] = field(default_factory=dict)
    ignores: tuple[str, ...] = ()

    def read(self, config: Config) -> tuple[Settings, set[str]]:
        """The value of every setting, and the config's keys that are accounted for."""
        values = {name: each.neutral for name, each in SETTINGS.items()} | UNWRITTEN
        values |= {**self.defaults, **self.fixed}
        read = {*self.only, *self.ignores}
        for setting, default in self.defaults.items():
            if written := next((name for name in self.names[setting] if name in config), None):
                values[setting] = checked(written, setting, config[written], default)
                read.add(written)
        return Settings(**values), read


@cache
def rows() -> dict[str, dict[str, Any]]:
    """Every family's row as it is written, by its `model_type`."""
    files = sorted(Path(__file__).with_name("families").glob("*.toml"))
    tables = (tomllib.loads(file.read_text(encoding="utf-8")) for file in files)
    return {name: row for table in tables for name, row in table.items()}


def family(name: str) -> Family:
    """The family of this `model_type`."""
    row = _inherited(name)
    read = dict(zip(SHAPE, row["shape"])) | _ALWAYS_READ | row["attention"] | row["mlp"]
    defaults = {
        setting: None if default == [] else default
        for setting, default in (read | row["mixer"]).items()
        if setting not in row["fixed"]
    }
    names = {
        setting: tuple(row["names"].get(setting, _usual_name(setting)).split())
        for setting in defaults
    }
    ignores = tuple(row.get("ignores", ()))
    return Family(name, defaults, names, row["fixed"], row["keys"], row["only"], ignores)


def _usual_name(setting: str) -> str:
    return SETTINGS[setting].names[0] if setting in SETTINGS else setting


def _inherited(name: str) -> dict[str, Any]:
    row = rows()[name]
    base = _inherited(row["like"]) if "like" in row else {}
    return base | row | {each: base.get(each, {}) | row.get(each, {}) for each in _TABLES}
