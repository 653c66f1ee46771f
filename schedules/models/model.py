"""A model: a sequence of layers, each made of sublayers, between an embedding and a head."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from schedules.keys import keys_of
from schedules.layers.backbone import Backbone, Dimensions
from schedules.layers.sublayer import Sublayer


@dataclass(frozen=True, kw_only=True)
class Model(Dimensions):
    """A model's dimensions, with the sublayers that each of its layers is made of."""

    sizes: tuple[Sublayer, ...]  # one of each kind whose keys are given, or else every timed layer
    # The sublayers of each layer, and then of each multi-token prediction module.
    sublayers: tuple[tuple[Sublayer, ...], ...] = field(compare=False)

    @cached_property
    def has_weights(self) -> bool:
        """False for a profiled model that leaves out its parameters."""
        return any(each.has_weights for each in self.used)

    @cached_property
    def used(self) -> tuple[Sublayer, ...]:
        """The distinct sublayers that its layers are made of."""
        return tuple({id(each): each for layer in self.sublayers for each in layer}.values())

    @property
    def keys(self) -> dict[str, Any]:
        """A model with a shape as the keys of a scenario's `model`."""
        keys = keys_of(self, Backbone)
        for each in self.sizes:
            keys |= {each.name: keys_of(each)} if each.has_table else keys_of(each)
        return keys
