"""The `model` section as a model."""

import os
from pathlib import Path
from typing import Any

from schedules.keys import Flaw, from_keys
from schedules.layers.timed import Timed
from schedules.models.assembly import ModelError, model_of, timed_model
from schedules.models.model import Model
from simulator.errors import Problem, ScenarioError, refuse, refuse_file, restating
from simulator.scenario.huggingface import hub
from simulator.scenario.huggingface.presets import preset, presets
from simulator.scenario.huggingface.reader import read_config
from simulator.scenario.huggingface.settings import Config, ConfigError
from simulator.scenario.huggingface.unread import text_only
from simulator.scenario.read.files import read_json
from simulator.scenario.read.source import Source
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import nearest_name, squashed, validated

MAX_CONFIG_BYTES = 2**24
_SHAPE_FIX = "give model.layers, hidden, heads and vocab"


def resolve_model(section: schema.Model, source: Source, warnings: list[Problem]) -> Model:
    """The model that a section describes: a preset or a config with changes, a shape, or times."""
    given = section.model_dump(exclude_none=True)
    if "profile" in given:
        return _profiled(section, given["profile"])
    if not given:
        raise refuse("model", "is missing", f"name a preset, such as llama3.1-8b, or {_SHAPE_FIX}")
    shape = {}
    if section.preset:
        named, doubts = _named(given.pop("preset"), source)
        shape = named.keys
        warnings += [Problem("model", d.cause, d.fix) for d in doubts]
    for name, value in given.items():
        shape[name] = shape.get(name, {}) | value if isinstance(value, dict) else value
    return _checked(shape)


def config_of(section: schema.Model, source: Source) -> Config:
    """The Hugging Face config that a valid section starts from. It is empty if there is none."""
    if not section.preset:
        return {}
    found = _found(section.preset, source)
    config: Config = (
        presets()[found] if isinstance(found, str) else read_json(found, MAX_CONFIG_BYTES)
    )
    return config


def _named(name: str, source: Source) -> tuple[Model, list[Flaw]]:
    found = _found(name, source)
    if isinstance(found, Path):
        return _from_file(found)
    has_vision = hub.NAME.fullmatch(name) and hub.WITH_VISION.match(found)
    return preset(found), [text_only(name)] * bool(has_vision)


def _found(name: str, source: Source) -> str | Path:
    """The name of a preset, or the path of a config."""
    known = {squashed(each): each for each in presets()}
    if squashed(name) in known:
        return known[squashed(name)]
    path = source.file("model.preset", name)
    if not os.path.exists(path) and hub.NAME.fullmatch(name):
        return _from_hub(name)
    if not os.path.exists(path):
        fix = nearest_name(name, presets())
        if name.endswith(".json") or os.sep in name:
            fix = "check the path; a Hugging Face model needs its config.json on disk"
        raise refuse("model", f"{name!r} is neither a preset nor a file", fix)
    return path / "config.json" if path.is_dir() else path


def _from_hub(name: str) -> str | Path:
    if found := hub.cached_config(name) or hub.preset_named(name):
        return found
    fix = f"check the path, or fetch a Hugging Face model with `hf download {name} config.json`"
    raise refuse("model", f"{name!r} is neither a preset nor a file", fix)


def _from_file(path: Path) -> tuple[Model, list[Flaw]]:
    config = read_json(path, MAX_CONFIG_BYTES)
    if not isinstance(config, dict):
        fix = f"name a config.json, or {_SHAPE_FIX}"
        raise refuse_file(path, "is not a Hugging Face config", fix)
    try:
        with restating(lambda problem: problem._replace(where=problem.where or str(path))):
            keys, warnings = read_config(config)
            return _checked(validated(schema.Model, keys).model_dump(exclude_none=True)), warnings
    except ConfigError as error:
        raise refuse_file(path, str(error), error.fix) from None


def _checked(given: dict[str, Any]) -> Model:
    if isinstance(dense := given.get("dense_layers"), int):
        given["dense_layers"] = list(range(min(dense, given.get("layers", 0))))
    if not given.get("expert_ffn_hidden"):  # a dense preset has 0
        given.pop("expert_ffn_hidden", None)
    try:
        model = model_of(given)
    except ModelError as error:
        raise ScenarioError(*(Problem(*flaw) for flaw in error.args)) from None
    heads = given.get("heads", 1)
    if model.uses("attention") and model.hidden % heads and "head_dim" not in given:
        cause = f"{heads} does not divide hidden ({model.hidden})"
        raise refuse("model.heads", cause, "give model.head_dim")
    for flaw in (flaw for sublayer in model.used for flaw in sublayer.flaws()):
        raise refuse(*flaw)
    return model


def _profiled(section: schema.Model, tables: list[dict[str, Any]]) -> Model:
    if others := [name for name in section.given() if name not in ("layers", "profile")]:
        fix = "remove it, or remove model.profile"
        raise refuse(f"model.{others[0]}", "a profiled model has no shape", fix)
    layers = section.given().get("layers") or len(tables)
    if not tables or len(tables) not in (1, layers):
        cause = f"has {len(tables)} tables for {layers} layers"
        raise refuse("model.profile", cause, "give one table, or one a layer")
    timed = [from_keys(Timed, table, {}) for table in tables]
    if not any(layer.alone_s or layer.parameters for layer in timed):
        raise refuse("model.profile", "has neither times nor parameters", "add forward: 1ms")
    return timed_model(timed * (layers // len(timed)))
