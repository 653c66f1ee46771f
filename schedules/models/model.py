"""A model: a sequence of layers, each made of sublayers, between an embedding and a head."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from schedules.keys import REQUIRED, Condition, key, keys_of

if TYPE_CHECKING:
    from schedules.layers.sublayer import Sublayer

MAX_LAYERS = 10_000
S = TypeVar("S", bound="Sublayer")
_UNCOMPILED = Condition(lambda job: not job.is_compiled, "where a compiler fuses it")
_SPELLED_OUT = Condition(
    lambda job: (
        job.framework.layers.spells_out_gelu and not job.is_compiled and not job.model.gated_mlp
    ),
    "where the activation is one kernel",
)


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """The keys of a scenario's `model` that belong to no one kind of sublayer."""

    layers: int = key(REQUIRED, "decoder layers", most=MAX_LAYERS)
    hidden: int = key(REQUIRED, "width of the residual stream")
    vocab: int = key(REQUIRED, "vocabulary size; padded until TP divides it")
    gated_mlp: bool = key(False, "an MLP of three matrices, as in Llama")
    tied_embeddings: bool = key(False, "the head shares the embedding's table")
    norm: str = key(
        lambda known: "rmsnorm" if known.gated_mlp else "layernorm",
        "`plain` has no weights (rmsnorm with a gated MLP, else layernorm)",
        choices=("layernorm", "rmsnorm", "plain"),
    )
    post_norms: bool = key(False, "a norm after each sublayer too")
    parallel_residual: str | None = key(
        None,
        "attention and the MLP read the same input, through one norm or two (none)",
        choices=("shared-norm", "own-norms"),
    )
    learned_positions: int = key(0, "rows of a learned position table", least=0)
    logit_cap: bool | None = key(
        None, "a tanh caps the logits, as in Gemma 2 (false)", applies=(_UNCOMPILED,)
    )
    tanh_gelu: bool | None = key(
        None, "the activation is GELU's tanh form, as in GPT-2 (false)", applies=(_SPELLED_OUT,)
    )
    layer_types: tuple[str, ...] | None = key(
        None,
        "each layer's sublayers joined by `+`, as in `[mamba+mlp, attention+mlp]`;"
        " a shorter list repeats (attention, then an MLP or experts)",
    )
    mtp_layers: int = key(
        0,
        "multi-token prediction modules on the last stage; not in `parameters` or MFU",
        least=0,
        most=100,
    )


@dataclass(frozen=True, kw_only=True)
class Model(Backbone):
    """A model whose layers were timed has no shape: its sizes are 0, and it has no ends."""

    sizes: tuple[Sublayer, ...]  # one of each kind whose keys are given, or else every timed layer
    # The sublayers of each layer, and then of each multi-token prediction module.
    sublayers: tuple[tuple[Sublayer, ...], ...] = field(compare=False)

    @property
    def has_shape(self) -> bool:
        """False for a profiled model, which is only times and sizes."""
        return self.hidden > 0

    @cached_property
    def has_weights(self) -> bool:
        """False for a profiled model that leaves out its parameters."""
        return any(each.has_weights for each in self.used)

    @cached_property
    def used(self) -> tuple[Sublayer, ...]:
        """The distinct sublayers that its layers are made of."""
        return tuple({id(each): each for layer in self.sublayers for each in layer}.values())

    def uses(self, name: str) -> bool:
        """Whether some layer has a sublayer of this kind."""
        return any(each.name == name for each in self.used)

    def sizes_of(self, kind: type[S]) -> S:
        """The keys of one kind of sublayer, for another that builds on them."""
        return next(each for each in self.sizes if isinstance(each, kind))

    @property
    def keys(self) -> dict[str, Any]:
        """A model with a shape as the keys of a scenario's `model`."""
        keys = keys_of(self, Backbone)
        for each in self.sizes:
            keys |= {each.name: keys_of(each)} if each.has_table else keys_of(each)
        return keys
