"""A launch's flags, from a script, a command line or a YAML file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from typing import Any

from simulator import units
from simulator.errors import Problem, ScenarioError, refuse_file
from simulator.importers.shell import arithmetic
from simulator.importers.shell.interpreter import Call, read_script
from simulator.importers.shell.scope import split
from simulator.importers.shell.unknowns import (
    MARK,
    Unresolved,
    because,
    is_flag,
    merged,
    reasons,
    unknown,
    unset,
)
from simulator.scenario.read import yaml_text

MAX_FLAGS = 2000
MAX_LAUNCHES = 20

# Flags that tell a training command from the script's other commands.
_TELLING = re.compile(
    r"--(num.layers|hidden.size|num.attention.heads|seq.length|(micro|global).batch.size"
    r"|(tensor|pipeline|expert).model.parallel.size)(=|$)"
)
_YAML = re.compile(r"^[ \t{]*+[\"']?(MODEL_ARGS|-{0,2}(num.layers|hidden.size))[\"']? ?:", re.M)
_SBATCH = re.compile(r"^#SBATCH[ \t]++([^#\n]*)", re.M)
_SLURM_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "gpus-per-node", "gpus")
_VARIABLE = re.compile(r"\$\{?(\w+)(?::-([^{}$]*))?\}?")
# Example scripts leave <a path> for their users, which bash would take for redirections.
_PLACEHOLDER = re.compile(r"(?<!<)<[A-Za-z][\w ./-]{0,120}(?<! )>")
_PROMPT = re.compile(r"^[ \t]*+\$ ", re.M)  # before a pasted command


@dataclass
class Flags:
    """A command's flags by name, without leading dashes.

    Reading an unknown value raises Unresolved.
    """

    source: str
    given: dict[str, list[str]]
    lines: dict[str, int] = field(default_factory=dict)
    joined: set[str] = field(default_factory=set)  # written as `--name=value`
    asked: list[str] = field(default_factory=list)
    switches: set[str] = field(default_factory=set)  # those given that take no value

    def words(self, name: str, most: int = 1) -> list[str] | None:
        self.asked.append(name)
        if name not in self.given:
            return None
        words = self.given[name][:most]
        if any(MARK in word for word in words):
            whys = reasons("".join(words))[:3]
            raise Unresolved(because(f"--{name}: {' and '.join(whys)}", whys))
        return words

    def on(self, *names: str) -> bool:
        """Whether any of these switches is given."""
        self.asked += names
        found = [name for name in names if name in self.given]
        self.switches.update(found)
        # `--flag=UNKNOWN` was under a branch; in `--flag UNKNOWN`, the unknown is something else.
        return any(self.words(name, int(name in self.joined)) is not None for name in found)

    def text(self, name: str, default: str = "") -> str:
        words = self.words(name)
        if words == []:
            raise self.refusal(name, "has no value", "give one, or remove the flag")
        return words[0] if words else default

    def choice(self, name: str, default: str, choices: Mapping[str, Any]) -> Any:
        word = self.text(name, default)
        if word.lower() not in choices:
            fix = f"use one of {', '.join(filter(None, choices))}"
            raise self.refusal(name, f"{units.shown(word)} is not known", fix)
        return choices[word.lower()]

    def number(self, name: str, default: float) -> float:
        try:
            return units.number(self.text(name, str(default)))
        except ScenarioError as error:
            raise self.refusal(name, error.problems[0].cause, "write a number") from None

    def whole(self, name: str, default: int | None = None, least: int = 1) -> int:
        """Read a flag as a whole number. The flag is required unless there is a default."""
        if name not in self.given:
            self.asked.append(name)
            if default is None:
                raise Unresolved(f"--{name} is not given")
            return default
        value = self.number(name, 0)
        if value != round(value) or not least <= value <= 1e12:
            fix = f"give a whole number from {least} to 1e12"
            raise self.refusal(name, f"{units.shown(self.text(name))} is out of range", fix)
        return round(value)

    def pattern(self, name: str, layers: int) -> int | list[int] | None:
        """A period, or a Python expression with a 0 or 1 for each layer."""
        if not (text := self.text(name)):
            return None
        value = arithmetic.evaluate(text.strip("'\""))
        if len(value) == layers if isinstance(value, list) else value and value > 0:
            return value
        cause = f"{units.shown(text)} is neither a period nor a list of {layers} items"
        raise self.refusal(name, cause, f"write it like 2 or [0]*1+[1]*{layers - 1}")

    def refusal(self, name: str, cause: str, fix: str) -> ScenarioError:
        where = f"{self.source}:{self.lines[name]}" if self.lines.get(name) else self.source
        return ScenarioError(Problem(f"--{name}", cause, fix, where))


@dataclass(frozen=True)
class Launch:
    """The flags of a training command, and those that its script gives to Slurm."""

    flags: Flags
    slurm: Flags  # from `#SBATCH` lines, `srun` and `mpirun`
    unread: list[str]  # lines that were not followed
    strays: list[str]  # why words that may hold flags are unknown
    defaults: dict[str, str]  # of variables that were not set
    words: list[str]  # the whole command, or just the flags of a YAML file
    environment: dict[str, str]  # exported or assigned before the command; values may be unknown
    document: Any = None  # a YAML file's contents

    @property
    def command(self) -> list[str]:
        """The command's words before its first flag, such as `megatron sft`."""
        return list(takewhile(lambda word: not is_flag(word), self.words))


def read_launch(
    text: str, source: str, variables: Mapping[str, str], telling: re.Pattern[str] = _TELLING
) -> Launch:
    """Find the training command's flags in a script, a command line or a YAML file.

    `telling` matches the start of the words that tell that command from the others.
    """
    text = _PROMPT.sub("", text)
    is_yaml = source.lower().endswith((".yaml", ".yml")) or _YAML.search(text)
    directives = _PLACEHOLDER.sub(_placeholder, " ".join(_SBATCH.findall(text)))
    slurm = _slurm_words(split(directives.replace("\r", "")))
    calls, unread, defaults = [], [], {}
    environment, document = dict(variables), None
    if is_yaml and not text.lstrip().startswith("#!"):
        document = yaml_text.parse(text, source)[0]
        words = list(_yaml_words(document, variables))
        if isinstance(document, dict) and isinstance(document.get("ENV_VARS"), dict):
            environment |= {name: str(value) for name, value in document["ENV_VARS"].items()}
    else:
        code = _PLACEHOLDER.sub(_placeholder, text)
        given = _slurm_variables(slurm) | dict(variables)
        shell = read_script(code, source, given)
        if not any(_score(_split_quoted_flags(call.words), telling) for call in shell.calls):
            shell = read_script(code, source, given, passes_exits=True)
        calls, unread, defaults = shell.calls, shell.unread, shell.scope.defaults
        # With no launch in it, the file may be just the variables that hold the flags.
        held = [
            shell.scope.get(name) or [""] for name in shell.scope.variables if name.isidentifier()
        ]
        held = [items for items in held if is_flag(items[0].lstrip())]
        words, environment = _training_command(calls, source, telling)
        words = words or [word for items in held for word in items]
    words = _split_quoted_flags(words)
    if not _score(words, telling):
        cause = "holds no Megatron flags, such as --num-layers or --micro-batch-size"
        if unread:
            cause += f" ({unread[0]})"
        fix = (
            "give the script that launches the training, or paste its command line;"
            " `clustersim import trainer` reads Hugging Face's configs"
        )
        raise refuse_file(source, cause, fix)
    flags, strays = _flags(words, source)
    if len(flags.given) > MAX_FLAGS:
        cause = f"has over {MAX_FLAGS:,} flags"
        raise refuse_file(source, cause, "check that it is the right file")
    for number, line in enumerate(text.split("\n"), 1):
        for name in re.findall(r"--(\w[\w-]*)", line.partition("#")[0]):
            flags.lines[name.replace("_", "-")] = number
    for call in calls:
        if call.words[0] == "srun" and (
            _score(call.words, telling) or call.words[-1].endswith("c")
        ):
            slurm += call.words[1:]
        elif call.words[0] in ("mpirun", "mpiexec"):
            slurm += [word.replace("-np", "-n") for word in call.words[1:] if not is_flag(word)]
    given_to_slurm = _flags(_slurm_words(slurm), source)[0]
    for name in given_to_slurm.given.keys() & _SLURM_COUNTS:
        value = "".join(given_to_slurm.given[name][:1]).strip("'\"")
        if MARK not in value and not re.fullmatch(r"-?[0-9.]*", value):  # a placeholder or a range
            value = unknown(f"{value} is not a number")
        given_to_slurm.given[name] = [value] if value else []
    return Launch(flags, given_to_slurm, unread, strays, defaults, words, environment, document)


def _placeholder(found: re.Match[str]) -> str:
    return unknown(f"{found[0]} is a placeholder")


def _score(words: list[str], telling: re.Pattern[str]) -> int:
    return sum(bool(telling.match(word)) for word in words)


def _split_quoted_flags(words: list[str]) -> list[str]:
    """Splits words such as "--num-layers 24", which were quoted whole."""
    return [part for w in words for part in (split(w) if is_flag(w.lstrip()) else [w]) if w.strip()]


def _training_command(
    calls: list[Call], source: str, telling: re.Pattern[str]
) -> tuple[list[str], dict[str, str]]:
    """The training command's words and environment. Of several, what they agree on."""
    scores = [_score(_split_quoted_flags(call.words), telling) for call in calls]
    best = max(scores, default=0)
    launches = [call for call, score in zip(calls, scores) if 2 * score > best]
    lines = dict.fromkeys(str(call.line) for call in launches)
    if len(lines) > MAX_LAUNCHES:
        cause = f"launches over {MAX_LAUNCHES} runs"
        raise refuse_file(source, cause, "keep the one to simulate")
    why = f"differs between the launches on line{'s' * (len(lines) > 1)} {', '.join(lines)}"
    each = [_split_quoted_flags(call.words) for call in launches]
    words = reduce(lambda one, other: merged(one, other, why), each) if each else []
    environment = {}
    for name in {name: None for call in launches for name in call.environment}:
        values = {call.environment.get(name, "") for call in launches}
        environment[name] = values.pop() if len(values) == 1 else unknown(f"${name} {why}")
    return words, environment


def _flags(words: list[str], source: str) -> tuple[Flags, list[str]]:
    """Group words into flags.

    Also return why any stray words, which may hold flags, are unknown.
    """
    flags, strays = Flags(source, {}), []
    values: list[str] = []
    name, takes_more = "", False
    for word in words:
        if is_flag(word) and MARK not in word.partition("=")[0]:
            name, equals, value = word[2:].partition("=")
            name, takes_more = name.replace("_", "-"), not equals
            values = flags.given[name] = [value] if equals else []
            (flags.joined.add if equals else flags.joined.discard)(name)
            continue
        is_bare = word[0] == word[-1] == MARK or is_flag(word)
        if is_bare and (values or not takes_more):
            strays += reasons(word)
        elif takes_more:
            values.append(word)
    return flags, strays


def _slurm_words(words: list[str]) -> list[str]:
    """Give each Slurm option one spelling, and write the GPUs of a node as a plain number."""
    text = re.sub(r"(?<!\S)--gres[= ]gpu:", "--gpus-per-node=", " ".join(words))
    text = re.sub(r"(?<!\S)(--gpus-per-node[= ])[\w-]++:", r"\1", text)
    for short, name in (("N", "nodes"), ("n", "ntasks")):
        text = re.sub(rf"(?<!\S)-{short}( (?!-)|(?=[\d{MARK}]))", f"--{name}=", text)
    return split(text)


def _slurm_variables(directives: list[str]) -> dict[str, str]:
    """What Slurm would set, given the script's `#SBATCH` lines."""
    given = {name: "".join(v[:1]) for name, v in _flags(directives, "")[0].given.items()}
    found = {
        "NNODES JOB_NUM_NODES": given.get("nodes", ""),
        "GPUS_PER_NODE GPUS_ON_NODE": given.get("gpus-per-node", ""),
        "NTASKS": given.get("ntasks", ""),
    }
    return {f"SLURM_{n}": v for names, v in found.items() for n in names.split() if v.isdecimal()}


def _yaml_words(data: Any, variables: Mapping[str, str]) -> Iterator[str]:
    def text(value: Any) -> str:
        return _VARIABLE.sub(lambda v: variables.get(v[1], v[2] or unset(v[1])), str(value))

    if isinstance(data, list):
        yield from (text(item) for item in data if not isinstance(item, dict | list))
    elif isinstance(data, dict) and "MODEL_ARGS" in data:
        yield from _yaml_words(data["MODEL_ARGS"], variables)
    elif isinstance(data, dict):
        for key, value in data.items():
            name, word = key.strip("- ").replace("_", "-").lower(), str(value).lower()
            if isinstance(value, dict) or (isinstance(value, list) and "--" in word):
                yield from _yaml_words(value, variables)
            elif word in ("false", "no", "off"):
                yield from (f"--{name}", "false")
            elif word in ("true", "yes", "on") or (value is None and is_flag(key)):
                yield f"--{name}"
            elif isinstance(value, list):
                numbers = all(isinstance(item, int) for item in value)
                yield from [f"--{name}", *([str(value)] if numbers else map(text, value))]
            elif value not in (None, "None"):
                yield from (f"--{name}", text(value))
    elif isinstance(data, str):
        yield from split(text(data))
