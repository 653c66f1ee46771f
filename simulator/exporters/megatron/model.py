"""The Megatron-LM flags that describe a model. Each flag is a tuple of its name and values."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from schedules.models.model import Model
from simulator.importers.megatron.layers import SIZES, SYMBOLS, repeating_unit

Flag = tuple[Any, ...]

_MIXERS = {"attention", "mla", "dsa", "deltanet"}


def layer_kinds(model: Model) -> list[tuple[str, ...]]:
    """The names of each layer's sublayers, but for those that Megatron has nothing like."""
    nearest = {"wide_mlp": "mlp", "lightning": "attention"}
    names = [[nearest.get(each.name, each.name) for each in layer] for layer in model.sublayers]
    return [tuple(name for name in layer if name in SYMBOLS) or ("mlp",) for layer in names]


def is_hybrid(model: Model) -> bool:
    """Whether it needs a layer pattern, because some layer is not attention and then an MLP."""
    return model.has_shape and not all(
        len(layer) == 2 and layer[0] in _MIXERS and layer[1] in ("mlp", "experts")
        for layer in layer_kinds(model)
    )


def hybrid_pattern(model: Model, split: Sequence[int]) -> str:
    """A letter for each sublayer, with `|` between stages and `/` before each MTP module."""
    letters = ("".join(SYMBOLS[name] for name in layer) for layer in layer_kinds(model))
    stages = ["".join(next(letters) for _ in range(size)) for size in split]
    return "/".join(["|".join(stages), *letters])


def model_flags(model: Model, seq_len: int) -> Iterator[Flag]:
    """All of the model but its experts, and the pattern of a hybrid's layers."""
    keys, kinds = model.keys, layer_kinds(model)[: model.layers]
    used = {name for layer in kinds for name in layer}
    if is_hybrid(model):
        yield "spec", "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"
    else:
        yield "num-layers", model.layers
    yield "hidden-size", model.hidden
    yield "ffn-hidden-size", keys["ffn_hidden"]
    yield from _attention(keys, bool(used & {"mla", "dsa"}))
    if model.gated_mlp:
        yield ("swiglu",)
    yield "normalization", "RMSNorm" if model.norm == "rmsnorm" else "LayerNorm"
    if not keys["mlp_bias"]:
        yield ("disable-bias-linear",)
    positions = "rope" if keys.get("rotary") else "none"
    if model.learned_positions:
        positions = "rope" if model.mtp_layers else "learned_absolute"  # which MTP cannot have
    yield "position-embedding-type", positions
    yield "max-position-embeddings", max(model.learned_positions, seq_len)
    yield "vocab-size", model.vocab
    yield "make-vocab-size-divisible-by", 1  # times tp, as it is simulated
    if not model.tied_embeddings:
        yield ("untie-embeddings-and-output-weights",)
    if model.mtp_layers:
        yield "mtp-num-layers", model.mtp_layers
    if "deltanet" in used and not is_hybrid(model):
        yield "experimental-attention-variant", "gated_delta_net"
        yield "linear-attention-freq", _expression([layer[0] == "deltanet" for layer in kinds])
    elif "dsa" in used:
        yield "experimental-attention-variant", "dsa"
        yield ("no-rope-fusion",)  # which it cannot have
    for table, sizes in SIZES.items():
        if table in used or (table == "mla" and "dsa" in used):
            given = keys[table]
            yield from ((name, given[key]) for key, (name, _) in sizes.items() if given.get(key))


def _attention(keys: dict[str, Any], is_latent: bool) -> Iterator[Flag]:
    if "heads" not in keys:  # Megatron asks for heads even where no layer has attention
        yield "num-attention-heads", keys.get("mamba", {}).get("groups", 1)
        return
    yield "num-attention-heads", keys["heads"]
    yield "kv-channels", keys["head_dim"]
    if is_latent:
        yield ("multi-latent-attention",)
    elif keys["kv_heads"] != keys["heads"]:
        yield ("group-query-attention",)
        yield "num-query-groups", keys["kv_heads"]
    if keys["qk_norm"] or is_latent:
        yield ("qk-layernorm",)
    if keys["qkv_bias"] and not keys["mlp_bias"]:
        yield ("add-qkv-bias",)
    if keys.get("attention_gate"):
        yield ("attention-output-gate",)
    if keys["attention_sinks"]:
        yield "softmax-type", "learnable"
    if keys["sliding_window"]:
        yield "window-size", f"{keys['sliding_window']},0"
        if full := set(keys["full_attention_layers"]):
            windowed = [layer not in full for layer in range(keys["layers"])]
            yield "window-attn-skip-freq", _expression(windowed)


def expert_flags(model: Model) -> Iterator[Flag]:
    """The experts' sizes, and the layers that have them."""
    keys = model.keys
    yield "num-experts", keys["experts"]
    yield "moe-router-topk", keys["top_k"]
    yield "moe-ffn-hidden-size", keys["expert_ffn_hidden"]
    sparse = ["experts" in layer for layer in layer_kinds(model)[: model.layers]]
    if not all(sparse) and not is_hybrid(model):
        yield "moe-layer-freq", _expression(sparse)
    if keys["shared_experts"]:
        width = keys.get("shared_expert_ffn_hidden") or keys["expert_ffn_hidden"]
        yield "moe-shared-expert-intermediate-size", keys["shared_experts"] * width
        if keys.get("shared_expert_gate"):
            yield ("moe-shared-expert-gate",)
    if keys.get("expert_latent"):
        yield "moe-latent-size", keys["expert_latent"]
    if keys["routing"]["groups"] > 1:
        yield "moe-router-num-groups", keys["routing"]["groups"]
        yield "moe-router-group-topk", keys["routing"]["max_groups"]


def _expression(marks: Sequence[bool]) -> str:
    """A 0 or 1 for each layer, as a short Python expression such as `([0]*3+[1]*58)`."""
    unit = repeating_unit(marks)
    runs = "+".join(f"[{mark:d}]*{len(list(run))}" for mark, run in groupby(unit))
    return f"({runs})" + (f"*{len(marks) // len(unit)}" if len(unit) < len(marks) else "")
