"""Tells TOML, JSON, a Python recipe and a launch script apart, and reads each into settings."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from simulator.errors import ScenarioError, refuse_file
from simulator.importers.context import KEY
from simulator.importers.flags import Launch, read_launch
from simulator.importers.shell.unknowns import MARK, Unresolved, because, is_flag, reasons
from simulator.importers.torchtitan.flavors import FLAVORS
from simulator.importers.torchtitan.recipe import read_recipe, shipped_recipe
from simulator.importers.torchtitan.saved_model import settings_of_model, unfolded
from simulator.importers.torchtitan.settings import TYPE, Settings, Unknown, flattened, renamed
from simulator.scenario.read.files import MAX_SCENARIO_BYTES, parse_json, read_text

_SECTIONS = "job|model|model_spec|training|parallelism|activation_checkpoint|optimizer|compile"
_TOML = re.compile(rf"^[ \t]*+(\[ *({_SECTIONS}) *\]|({_SECTIONS})(\.\w+ *=| *= *\{{))", re.M)
_PRINTED = re.compile(r'\{\s*+"')
_PYTHON = re.compile(r"^(from|import) torchtitan", re.M)
_TELLING = re.compile(rf"--({_SECTIONS})\.|torchtitan[./]train|\S*run_train\.sh$")
_HERE_DOCUMENT = re.compile(r"^[^#\n]*?(?<!<)<<-? *+(['\"]?)(\w+)\1", re.M)
_TARGET = re.compile(r"(?:>|\btee) *+['\"]?([^\s'\"<>|;&]+)")
_OPTION = re.compile(r"--([a-z][\w-]*+(?:\.[\w-]++)++)(?:=(.*))?", re.S)
_HINT = "give what torchtitan's --print-config prints, its TOML, a recipe, or its launch script"
RESOLVE = (
    "import what `python -m torchtitan.train --module MODULE --config NAME --print-config` prints;"
    " before 0.5, the JSON that debug.save_config_file saves"
)


def read_any(
    text: str, source: str, variables: Mapping[str, str]
) -> tuple[Settings, Launch | None]:
    """The settings in a text, and its launch if it is a script or a command line."""
    if '"__class__":' in text and (printed := _PRINTED.search(text)):  # after lines of its log
        table = parse_json("".join(text[printed.start() :].partition("\n}")[:2]), source)
        return _from_json(unfolded(table, source), source), None
    if re.match(r'\s*+\{\s*+["}]', text):
        return _from_json(parse_json(text, source), source), None
    if len(text) > MAX_SCENARIO_BYTES:
        cause = f"is over {MAX_SCENARIO_BYTES:,} characters, and is not JSON"
        raise refuse_file(source, cause, _HINT)
    script, files = _written_files(text)
    if _PYTHON.search(script):
        return _from_recipe(text, variables.get("CONFIG"), source), None
    if _TOML.search(script):
        return _from_toml(text, source), None
    if not any(map(_TELLING.match, re.split(r"[\s\"'(]+", script))):
        raise refuse_file(source, "holds no torchtitan settings", _HINT)
    launch = read_launch(text, source, variables, _TELLING)
    settings = _named_config(launch, source, files)
    settings.values |= _options(launch.words)
    settings.files = files
    return settings, launch


def named_file(path: str, source: str, files: Mapping[str, str]) -> str:
    """The text of a file that a launch names: from the script, beside it, or in this folder."""
    if (name := path.rpartition("/")[2]) in files:
        return files[name]
    for folder in (Path(source).parent, Path()):
        with suppress(OSError, ValueError):
            if not (folder / path).is_file():
                continue
            with suppress(ScenarioError):
                return read_text(folder / path)
    raise Unresolved(f"{path[-80:]} was not found, or could not be read")


def _written_files(text: str) -> tuple[str, dict[str, str]]:
    """A script without its here-documents, and those that need no expansion, by file name."""
    script, files, seen = [], {}, set()
    lines = iter(text.split("\n"))
    for line in lines:
        script.append(line)
        if "<<" not in line or not (start := _HERE_DOCUMENT.match(line[:1000])):
            continue
        body = ""
        for each in lines:
            if each.strip() == start[2]:
                break
            body += f"{each}\n"
        if target := _TARGET.search(line):
            name = target[1].rpartition("/")[2]
            files[name] = body
            is_expanded = not start[1] and re.search(r"[$`\\]", body)
            if name in seen or is_expanded or ">>" in line:
                del files[name]
            seen.add(name)
    return "\n".join(script), files


def _from_toml(text: str, source: str) -> Settings:
    try:
        return Settings(source, flattened(tomllib.loads(text), source), "toml")
    except ScenarioError:
        raise
    except (ValueError, RecursionError) as error:
        cause = f"is not valid TOML: {str(error)[:100]}"
        raise refuse_file(source, cause, "check the brackets and quotes") from None


def _from_json(data: dict[str, Any], source: str) -> Settings:
    data.pop(KEY, None)
    if (kind := data.get(TYPE, "Trainer")) != "Trainer":
        cause = f"is the config of a {str(kind)[:60]}, which is not simulated"
        raise refuse_file(source, cause, "give that of torchtitan's Trainer")
    if not data.keys() & {"training", "parallelism", "model_spec", "job"}:
        raise refuse_file(source, "holds no torchtitan settings", _HINT)
    model, spec = data.get("model"), data.pop("model_spec", None)
    if isinstance(spec, dict):
        data["model"] = {
            key: spec.get(key) or Unknown("is not given") for key in ("name", "flavor")
        }
        return Settings(source, flattened(data, source), "between")
    if (
        isinstance(model, dict)
        and not model.keys() & {"name", "flavor"}
        and "activation_remat" in data
    ):
        return Settings(source, flattened(data | settings_of_model(model), source), "current")
    return Settings(source, flattened(data, source), "toml")


def _from_recipe(text: str | None, function: str | None, source: str) -> Settings:
    try:
        table = read_recipe(text, source, function) if text else shipped_recipe(function or "")
    except Unresolved as why:
        raise refuse_file(source, str(why), RESOLVE) from None
    return Settings(source, flattened(table, source), "current")


def _named_config(launch: Launch, source: str, files: Mapping[str, str]) -> Settings:
    """What the TOML file or the recipe holds that a launch names."""
    flags, is_wrapped = launch.flags, any(w.endswith("run_train.sh") for w in launch.words)

    def named(flag: str, variable: str) -> str:
        value = flags.text(flag) or (launch.environment.get(variable, "") if is_wrapped else "")
        if MARK in value:
            raise Unresolved(_why(value, f"{variable}: "))
        return value

    is_recipe = "config" in flags.given or (is_wrapped and "CONFIG" in launch.environment)
    options = _options(launch.words)
    try:
        if not is_recipe:
            if path := named("job.config-file", "CONFIG_FILE"):
                return _from_toml(named_file(path, source, files), source)
            if is_wrapped or not options:
                raise Unresolved("the launch names no TOML file and no recipe")
            return Settings(source, {}, "toml")
        module, function = named("module", "MODULE"), named("config", "CONFIG")
        if options or module in FLAVORS:  # which 0.4 does not take
            raise refuse_file(source, "launches a recipe of 0.3, which is not at hand", RESOLVE)
        if module.startswith("torchtitan_recipes.models."):
            return _from_recipe(None, function, source)
        text = named_file(module.replace(".", "/") + ".py", source, files)
        return _from_recipe(text, function, source)
    except Unresolved as why:
        return Settings(source, {}, "current" if is_recipe else "toml", why.args[0])


def _options(words: list[str]) -> dict[str, Any]:
    """`--section.option` flags, as tyro reads them."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if option := _OPTION.fullmatch(word):
            values = [] if option[2] is None else [option[2]]
            key, negations = re.subn(r"(^|\.)no_", r"\1", option[1].replace("-", "_"))
            found[renamed(key)] = values = ["false"] if negations and not values else values
        elif is_flag(word):
            values = []
        elif not (word[0] == word[-1] == MARK and values):  # which the launch reports as a stray
            values.append(word)
    texts = {key: " ".join(values) or "true" for key, values in found.items()}
    return {
        key: Unknown(_why(text)) if MARK in text else _plain(text) for key, text in texts.items()
    }


def _why(text: str, prefix: str = "") -> str:
    return because(prefix + " and ".join(reasons(text)[:3]), reasons(text))


def _plain(text: str) -> Any:
    return {"true": True, "false": False, "None": None}.get(text, text)
