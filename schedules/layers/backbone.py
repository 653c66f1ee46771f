"""The dimensions of a model, as its sublayers see them."""

from dataclasses import dataclass, field
from typing import TypeVar

from schedules.keys import REQUIRED, Condition, key

MAX_LAYERS = 10_000
S = TypeVar("S")
_UNCOMPILED = Condition(lambda job: not job.is_compiled, "where a compiler fuses it")
_SPELLED_OUT = Condition(
    lambda job: (
        job.framework.layers.spells_out_gelu and not job.is_compiled and not job.model.gated_mlp
    ),
    "where the activation is one kernel",
)
_NORMED_AFTER = Condition(lambda job: job.model.post_norms, "without model.post_norms")
_APART = Condition(
    lambda job: not job.framework.layers.fused_projections, "where the framework always joins them"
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
        "the kind, of which plain has no weights (rmsnorm with a gated MLP, else layernorm)",
        choices=("layernorm", "rmsnorm", "plain"),
    )
    post_norms: bool = key(False, "a norm after each sublayer too")
    pre_norms: bool | None = key(
        None, "a norm before each sublayer, which OLMo 2 lacks (true)", applies=(_NORMED_AFTER,)
    )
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
    joined_qkv: bool | None = key(
        None, "Q, K and V are one matrix, as in GPT-2 (false)", applies=(_APART,)
    )
    joined_gate: bool | None = key(
        None, "an MLP's gate and up are one matrix, as in Phi-3 (false)", applies=(_APART,)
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
class Dimensions(Backbone):
    """The backbone's keys, with those of each kind of sublayer."""

    sizes: tuple[object, ...]
    kinds: frozenset[str] = field(compare=False)  # the names of the sublayers that it uses
    has_shape: bool = True  # a profiled model has only times and sizes, and no embedding or head

    def uses(self, name: str) -> bool:
        """Whether some layer has a sublayer of this kind."""
        return name in self.kinds

    def sizes_of(self, kind: type[S]) -> S:
        """The keys of one kind of sublayer, for another that builds on them."""
        return next(each for each in self.sizes if isinstance(each, kind))
