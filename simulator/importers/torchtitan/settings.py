"""A torchtitan job's settings by dotted key, whichever form they were written in."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from simulator import units
from simulator.errors import Problem, ScenarioError, refuse_file
from simulator.importers.shell.unknowns import Unresolved, because
from simulator.scenario.read.yaml_text import MAX_DEPTH
from simulator.scenario.schema import fields

TYPE = "class"  # the key under which a recipe's object keeps the name of its class
_MAX_KEYS = 5000
_BATCH = "training.batch_size"
_MOVED = re.compile(r"^(training|experimental)\.(?=\w*parallel|fsdp_reshard)")
# Keys that 0.5 moved. The importer asks for each by its earlier name.
_SINCE_0_5 = {
    "training.max_context_length": "model.max_context_length",
    "training.dtype": "precision.dtype",
    "training.mixed_precision_param": "precision.param_dtype",
    "training.mixed_precision_reduce": "precision.reduce_dtype",
    "training.enable_cpu_offload": "parallelism.fsdp_enable_cpu_offloading",
    "training.disable_cuda_graphs": "training.disable_accelerator_graphs",
    "model.local_compile_regions": "model.local_compile.regions",
}
# Where the TOML that holds these is not at hand, their defaults would be a guess.
_DECISIVE = re.compile(
    r"model\.(name|flavor)|parallelism\.(?!expert_tensor)\w+_degree|activation_\w+\.mode"
    r"|training\.(seq_len|max_context_length|\w+_batch_size|num_tokens_\w+)"
)


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be found without running something."""

    why: str


@dataclass
class Settings:
    """Reading an unknown value raises Unresolved."""

    source: str
    values: dict[str, Any]
    # TOML ended with 0.2.2. Between that and 0.4, recipes still took `--section.option` flags.
    era: Literal["toml", "between", "current"]
    unread: str = ""  # why the file that holds the other settings was not read
    files: Mapping[str, str] = field(default_factory=dict)  # that the launch script writes
    asked: list[str] = field(default_factory=list)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.append(key)
        parts = key.split(".")
        for end in range(1, len(parts) + 1):
            if isinstance(value := self.values.get(".".join(parts[:end])), Unknown):
                raise Unresolved(because(f"{key}: {value.why}", [value.why]))
        if self.unread and value is None and (self.era != "toml" or _DECISIVE.fullmatch(key)):
            raise Unresolved(self.unread)
        if value is None and self.era == "current" and key in _SINCE_0_5:
            return self.get(_SINCE_0_5[key], default)
        return default if value is None else value

    def on(self, key: str, default: bool = False) -> bool:
        return bool(self._read(key, fields.flag, default))

    def whole(self, key: str, default: int, least: int = 1) -> int:
        value = int(self._read(key, units.whole, default))
        if not least <= value <= 1e12 or (value == 0 and least < 0):
            fix = f"give a whole number from {max(least, 0) or 1} to 1e12" + ", or -1" * (least < 0)
            raise self.refusal(key, f"{value:g} is out of range", fix)
        return value

    def choice(self, key: str, default: str, choices: Mapping[str, Any]) -> Any:
        known = {name.lower(): value for name, value in choices.items()}
        if (word := str(self.get(key, default))).lower() not in known:
            fix = f"use one of {', '.join(choices)}"
            raise self.refusal(key, f"{units.shown(word)} is not known", fix)
        return known[word.lower()]

    def names(self, key: str, default: tuple[str, ...] = ()) -> list[str]:
        """A list, which a command line writes with commas or spaces."""
        value = self.get(key, list(default))
        value = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise self.refusal(key, "should be a list of names", 'write it like ["a", "b"]')
        return value

    def under(self, prefix: str) -> list[str]:
        return [key for key in self.values if key.startswith(f"{prefix}.")]

    def refusal(self, key: str, cause: str, fix: str) -> ScenarioError:
        return ScenarioError(Problem(key, cause, fix, self.source))

    def _read(self, key: str, parse: Callable[[Any], Any], default: Any) -> Any:
        try:
            return parse(self.get(key, default))
        except ScenarioError as error:
            raise self.refusal(key, error.problems[0].cause, error.problems[0].fix) from None


def flattened(table: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Nested tables by dotted key. Tables in a list go under their class, or else their number."""

    def leaves(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > MAX_DEPTH:
            raise refuse_file(source, "is nested too deeply", "flatten it")
        if isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
            items, value = value, {}
            for number, each in enumerate(items):
                name = str(each.get(TYPE, number))
                value[f"{name}{number}" if name in value else name] = each
        if isinstance(value, dict):
            for name, item in value.items():
                yield from leaves(item, f"{key}.{name}" if depth else str(name), depth + 1)
        else:
            yield key, value

    found = list(islice(leaves(table, "", 0), _MAX_KEYS + 1))
    if len(found) > _MAX_KEYS:
        cause = f"has over {_MAX_KEYS:,} settings"
        raise refuse_file(source, cause, "check that it is the right file")
    return {renamed(key): value for key, value in found}


def renamed(key: str) -> str:
    """A key's name in 0.2.2, if it had another before."""
    return "training.local_batch_size" if key == _BATCH else _MOVED.sub("parallelism.", key)
