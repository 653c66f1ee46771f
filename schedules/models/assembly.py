"""Makes a model from the keys of a scenario's `model` section."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from schedules.keys import Flaw, from_keys, missing_keys, values_of
from schedules.layers.backbone import Backbone
from schedules.layers.experts import Experts
from schedules.layers.registry import SUBLAYERS
from schedules.layers.sublayer import Sublayer
from schedules.layers.timed import Timed
from schedules.models.model import Model

Keys = Mapping[str, Any]
_SIDE_BY_SIDE = {("attention", "mlp"), ("attention", "experts")}


class ModelError(ValueError):
    """Keys that do not make a model. Its arguments are `Flaw`s."""


def model_of(given: Keys) -> Model:
    """A model with a shape. Keys that are not given take their defaults."""
    pattern = [tuple(each.split("+")) for each in given.get("layer_types") or ()]
    _check_keys(given, {name for names in pattern for name in names} or {_usual_attention(given)})
    backbone = values_of(Backbone, given, {})
    layers = backbone["layers"]
    if len(pattern) > layers:
        cause = f"has {len(pattern):,} items for {layers:,} layers"
        raise ModelError(Flaw("model.layer_types", cause, "give one a layer, or fewer to repeat"))
    known, sizes = dict(backbone), {}
    for name, kind in SUBLAYERS.items():
        own = _own_keys(kind, given)
        is_asked_for = name in given or any(name in names for names in pattern)
        if (is_asked_for or not kind.has_table) and not missing_keys(kind, own):
            sizes[name] = from_keys(kind, own, known)
            known |= {} if kind.has_table else vars(sizes[name])
    # A multi-token prediction module is like the last layer.
    names = [
        pattern[min(index, layers - 1) % len(pattern)] if pattern else _usual(sizes, index)
        for index in range(layers + backbone["mtp_layers"])
    ]
    if backbone["parallel_residual"] and (odd := set(names) - _SIDE_BY_SIDE):
        cause = f"needs layers of attention and an MLP or experts, not {'+'.join(min(odd))}"
        raise ModelError(Flaw("model.parallel_residual", cause, "remove it"))
    if backbone["parallel_residual"] and backbone["post_norms"]:
        cause = "is not modelled together with post_norms"
        raise ModelError(Flaw("model.parallel_residual", cause, "remove one of them"))
    sublayers = tuple(tuple(sizes[name] for name in each) for each in names)
    kinds = frozenset(name for each in names for name in each)
    return Model(**backbone, sizes=tuple(sizes.values()), kinds=kinds, sublayers=sublayers)


def _check_keys(given: Keys, used: set[str]) -> None:
    """Every sublayer that is used, or that has a table, must have its required keys."""
    if unknown := sorted(used - SUBLAYERS.keys()):
        fix = f"use {', '.join(SUBLAYERS)}, alone or joined by +"
        raise ModelError(Flaw("model.layer_types", f"{unknown[0][:40]!r} is not a sublayer", fix))
    used |= {base for name in used for base in SUBLAYERS[name].builds_on}
    missing = missing_keys(Backbone, given)
    for name, kind in SUBLAYERS.items():
        if name in used or (kind.has_table and name in given):
            prefix = f"{name}." * kind.has_table
            missing += [prefix + key for key in missing_keys(kind, _own_keys(kind, given))]
    if missing:
        raise ModelError(*(Flaw(f"model.{key}", "is missing", "add it") for key in missing))


def _own_keys(kind: type[Sublayer], given: Keys) -> Keys:
    return given.get(kind.name, {}) if kind.has_table else given


def _usual(sizes: Mapping[str, Sublayer], index: int) -> tuple[str, ...]:
    """The sublayers of a transformer's layer: attention, then an MLP or experts."""
    experts = sizes["experts"]
    assert isinstance(experts, Experts)
    is_sparse = experts.experts and index not in experts.dense_layers
    return _usual_attention(sizes), "experts" if is_sparse else "mlp"


def _usual_attention(tables: Keys) -> str:
    return next((name for name in ("dsa", "mla") if name in tables), "attention")


def timed_model(layers: Sequence[Timed]) -> Model:
    """A model of layers that someone has measured. Each takes the output of the one before it."""
    joined = tuple(
        replace(layer, input_bytes=round(before.output_bytes * layer.micro / before.micro))
        for before, layer in zip([layers[0], *layers], layers)
    )
    shapeless = values_of(Backbone, {"layers": len(layers), "hidden": 0, "vocab": 0}, {})
    sublayers, kinds = tuple((layer,) for layer in joined), frozenset({Timed.name})
    return Model(**shapeless, sizes=joined, kinds=kinds, sublayers=sublayers, has_shape=False)
