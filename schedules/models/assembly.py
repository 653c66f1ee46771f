"""Makes a model from the keys of a scenario's `model` section."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from schedules.keys import Flaw, from_keys, missing_keys, values_of
from schedules.layers.experts import Experts
from schedules.layers.registry import SUBLAYERS
from schedules.layers.sublayer import Sublayer
from schedules.layers.timed import Timed
from schedules.models.model import Backbone, Model

Keys = Mapping[str, Any]


class ModelError(ValueError):
    """Keys that do not make a model. Its arguments are `Flaw`s."""


def model_of(given: Keys) -> Model:
    """A model with a shape. Keys that are not given take their defaults."""
    needed = {"attention", *(name for name in given if name in SUBLAYERS)}
    missing = missing_keys(Backbone, given)
    for kind in (SUBLAYERS[name] for name in SUBLAYERS if name in needed):
        prefix = f"{kind.name}." * kind.has_table
        missing += [prefix + name for name in missing_keys(kind, _own_keys(kind, given))]
    if missing:
        raise ModelError(*(Flaw(f"model.{name}", "is missing", "add it") for name in missing))
    backbone = values_of(Backbone, given, {})
    known, sizes = dict(backbone), {}
    for name, kind in SUBLAYERS.items():
        if not missing_keys(kind, own := _own_keys(kind, given)):
            sizes[name] = from_keys(kind, own, known)
            known |= {} if kind.has_table else vars(sizes[name])
    layers = range(backbone["layers"] + backbone["mtp_layers"])
    sublayers = tuple(tuple(sizes[name] for name in _names(sizes, index)) for index in layers)
    return Model(**backbone, sizes=tuple(sizes.values()), sublayers=sublayers)


def _own_keys(kind: type[Sublayer], given: Keys) -> Keys:
    return given.get(kind.name, {}) if kind.has_table else given


def _names(sizes: Mapping[str, Sublayer], index: int) -> tuple[str, ...]:
    """The sublayers of a transformer's layer: attention, then an MLP or experts."""
    experts = sizes["experts"]
    assert isinstance(experts, Experts)
    is_sparse = experts.experts and index not in experts.dense_layers
    return "mla" if "mla" in sizes else "attention", "experts" if is_sparse else "mlp"


def timed_model(layers: Sequence[Timed]) -> Model:
    """A model of layers that someone has measured. Each takes the output of the one before it."""
    joined = tuple(
        replace(layer, input_bytes=round(before.output_bytes))
        for before, layer in zip([layers[0], *layers], layers)
    )
    shapeless = values_of(Backbone, {"layers": len(layers), "hidden": 0, "vocab": 0}, {})
    return Model(**shapeless, sizes=joined, sublayers=tuple((layer,) for layer in joined))
