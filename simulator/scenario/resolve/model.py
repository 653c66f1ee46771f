"""The `model` section as a Transformer or a profile."""

import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from schedules.models.huggingface import ConfigError, from_config
from schedules.models.presets import presets
from schedules.models.shapes import (
    ExpertRouting,
    Latent,
    LayerProfile,
    Model,
    Profiled,
    Transformer,
)
from simulator.errors import Problem, ScenarioError, refuse
from simulator.scenario.read.files import read_json
from simulator.scenario.read.source import Source
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import nearest_name, squashed, validated

MAX_CONFIG_BYTES = 2**24
_SHAPE_FIX = "give model.layers, hidden, heads and vocab"


def resolve_model(section: schema.Model, source: Source) -> Model:
    if section.profile is not None:
        return _profiled(section, section.profile)
    given = section.model_dump(exclude_none=True)
    if not given:
        raise refuse("model", "is missing", f"name a preset, such as llama3.1-8b, or {_SHAPE_FIX}")
    shape = keys_of(_named(given.pop("preset"), source)) if section.preset else {}
    for name, value in given.items():
        shape[name] = shape.get(name, {}) | value if isinstance(value, dict) else value
    return _transformer(shape)


def keys_of(model: Transformer) -> dict[str, Any]:
    """The model as scenario keys."""
    keys = {name: value for name, value in asdict(model).items() if value is not None}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in keys.items()}


def _named(name: str, source: Source) -> Transformer:
    known = {squashed(preset): model for preset, model in presets().items()}
    if squashed(name) in known:
        return known[squashed(name)]
    path = source.file("model.preset", name)
    if not os.path.exists(path):
        fix = nearest_name(name, presets())
        if name.endswith(".json") or os.sep in name:
            fix = "check the path; a Hugging Face model needs its config.json on disk"
        raise refuse("model", f"{name!r} is neither a preset nor a file", fix)
    return _from_file(path / "config.json" if path.is_dir() else path)


def _from_file(path: Path) -> Transformer:
    config = read_json(path, MAX_CONFIG_BYTES)
    try:
        if not isinstance(config, dict):
            raise ConfigError("is not a Hugging Face config")
        checked = validated(schema.Model, keys_of(from_config(config)))
        return _transformer(checked.model_dump(exclude_none=True))
    except ScenarioError as error:
        raise ScenarioError(
            *(p._replace(where=p.where or str(path)) for p in error.problems)
        ) from None
    except ConfigError as error:
        fix = f"in place of this file, {_SHAPE_FIX}, with ffn_hidden, kv_heads and gated_mlp"
        if " should be " in str(error):  # one value is wrong, in a family that we know
            fix = "mend that value, or remove it to take the family's default"
        raise ScenarioError(Problem("", str(error), fix, str(path))) from None


def _transformer(given: dict[str, Any]) -> Transformer:
    missing = [name for name in ("layers", "hidden", "heads", "vocab") if name not in given]
    if "mla" in given:
        given["mla"].setdefault("q_rank", 0)
        missing += [f"mla.{each.name}" for each in fields(Latent) if each.name not in given["mla"]]
    if missing:
        raise ScenarioError(*(Problem(f"model.{name}", "is missing", "add it") for name in missing))
    hidden, heads, gated = given["hidden"], given["heads"], given.get("gated_mlp", False)
    if hidden % heads and not given.keys() & {"head_dim", "mla"}:
        raise refuse(
            "model.heads", f"{heads} does not divide hidden ({hidden})", "give model.head_dim"
        )
    shape = {
        "ffn_hidden": 4 * hidden,
        "kv_heads": heads,
        "head_dim": max(1, hidden // heads),
        "gated_mlp": gated,
        "rotary": gated,
        "norm": "rmsnorm" if gated else "layernorm",
        **dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), not gated),
    } | given
    dense, routing = shape.get("dense_layers", 0), shape.get("routing", {})
    shape["dense_layers"] = tuple(
        range(min(dense, shape["layers"])) if isinstance(dense, int) else dense
    )
    shape["full_attention_layers"] = tuple(shape.get("full_attention_layers", ()))
    shape["routing"] = ExpertRouting(**{"max_groups": routing.get("groups", 1)} | routing)
    shape["mla"] = Latent(**shape["mla"]) if "mla" in shape else None
    if shape.get("experts") and not shape.get("expert_ffn_hidden"):
        shape["expert_ffn_hidden"] = shape["ffn_hidden"]
    model = Transformer(**shape)
    _check(model)
    return model


def _check(model: Transformer) -> None:
    experts, top_k, routing = model.experts, model.top_k, model.routing
    if model.heads % model.kv_heads and not model.mla:
        cause = f"{model.kv_heads} does not divide heads ({model.heads})"
        raise refuse("model.kv_heads", cause, f"use a divisor of {model.heads}")
    if not experts:
        return
    if not 1 <= top_k <= experts:
        raise refuse(
            "model.top_k", f"is {top_k or 'missing'}", f"give 1 to {experts} experts a token"
        )
    if routing.skew > experts / top_k:
        cause = f"{routing.skew:g} would send the hot expert more tokens than there are"
        raise refuse("model.routing.skew", cause, f"make it at most {experts / top_k:g}")
    if experts % routing.groups:
        cause = f"{routing.groups} does not divide experts ({experts})"
        raise refuse("model.routing.groups", cause, f"use a divisor of {experts}")
    least = -(-top_k * routing.groups // experts)
    if not least <= routing.max_groups <= routing.groups:
        cause = f"{routing.max_groups} of {routing.groups} groups cannot give {top_k} experts"
        raise refuse("model.routing.max_groups", cause, f"give {least} to {routing.groups}")


def _profiled(section: schema.Model, tables: list[schema.Profile]) -> Profiled:
    if others := [name for name in section.given() if name not in ("layers", "profile")]:
        fix = "remove it, or remove model.profile"
        raise refuse(f"model.{others[0]}", "a profiled model has no shape", fix)
    layers = section.layers or len(tables)
    if not tables or len(tables) not in (1, layers):
        cause = f"has {len(tables)} tables for {layers} layers"
        raise refuse("model.profile", cause, "give one table, or one a layer")
    if not any(t.forward or t.backward_input or t.backward_weight or t.parameters for t in tables):
        raise refuse("model.profile", "has neither times nor parameters", "add forward: 1ms")
    profiles = [
        LayerProfile(
            table.forward,
            table.backward_input,
            table.backward_weight,
            table.paired,
            round(table.parameters),
            round(table.output),
            round(table.saved),
        )
        for table in tables
    ]
    return Profiled(tuple(profiles * (layers // len(profiles))))
