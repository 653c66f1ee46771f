"""A config's settings as the keys of a scenario's `model`."""

from types import SimpleNamespace

from simulator.scenario.huggingface.settings import ConfigError, Keys

Settings = SimpleNamespace

# Each kind of layer has a letter: full or sliding attention, the family's linear mixer, and, where
# a layer is one sublayer, experts or a dense MLP.
_SPELLINGS = {
    "F": "full_attention attention global *",
    "S": "sliding_attention chunked_attention local",
    "L": "linear_attention mamba M",
    "I": "indexed_attention deepseek_sparse_attention",
    "E": "moe E",
    "D": "mlp -",
}
LETTERS = {name: letter for letter, names in _SPELLINGS.items() for name in names.split()}
# Settings that only a row or a family's own rule gives. `dense.toml` explains them.
UNWRITTEN = {"first": "", "repeat": "S", "last": "", "linear": "", "one_sublayer": False}
UNWRITTEN |= {"parallel_norms": 1, "extra_positions": 0}


def model_keys(s: Settings) -> Keys:
    """The keys that these settings amount to."""
    kinds, dense = layer_kinds(s), _dense_layers(s)
    keys: Keys = {
        "layers": s.layers,
        "hidden": s.hidden,
        "vocab": s.vocab,
        "tied_embeddings": s.tied,
        "gated_mlp": True,
        "norm": "rmsnorm",
        "ffn_hidden": s.ffn_hidden or 4 * s.hidden,
        "mlp_bias": s.mlp_bias,
    }
    if s.post_norms:
        keys["post_norms"] = True
    if s.positions:
        keys["learned_positions"] = s.positions + s.extra_positions
    if s.parallel:
        keys["parallel_residual"] = "shared-norm" if s.parallel_norms == 1 else "own-norms"
    if s.heads:
        keys |= _attention(s, kinds)
    if s.experts and ("E" in kinds or not s.one_sublayer):
        keys |= _experts(s)
    if "L" in kinds or s.one_sublayer:
        keys |= {"layer_types": _layer_types(s, kinds, dense)} | _mixer(s, kinds)
    elif s.experts:
        keys["dense_layers"] = sorted(dense)
    return keys


def layer_kinds(s: Settings) -> str:
    """A letter for each layer."""
    if not s.layer_types:
        if s.period:
            return _repeated("", ("L" if s.linear else "S") * min(s.period - 1, s.layers) + "F", s)
        return _repeated(s.first or "F" * min(s.full_first, s.layers), s.repeat, s)
    known = "FS" + "L" * bool(s.linear) + "I" * bool(s.index_top_k) + "ED" * s.one_sublayer
    for each in s.layer_types:
        if LETTERS.get(each, "?") not in known:
            cause = f"the layer type {repr(each)[:40]} is not modelled in this family"
            raise ConfigError(cause, key="layer_types")
    _check_length(s, "layer_types", "layer types")
    return "".join(LETTERS[each] for each in s.layer_types)


def _repeated(first: str, repeat: str, s: Settings) -> str:
    kinds = first + (repeat * (s.layers // len(repeat) + 1))[len(first) :]
    return str(kinds[: s.layers - len(s.last)] + s.last)


def _check_length(s: Settings, setting: str, what: str) -> None:
    if (count := len(getattr(s, setting))) != s.layers:
        cause = f"lists {count:,} {what} for {s.layers:,} layers"
        raise ConfigError(cause, "give one for each layer", setting)


def _dense_layers(s: Settings) -> set[int]:
    layers = range(s.layers)
    if not s.experts:
        return set(layers)
    if not s.mlp_types:
        listed = set(s.dense or ())
        return {i for i in layers if i < s.dense_first or i in listed or (i + 1) % s.sparse_step}
    if unknown := [each for each in s.mlp_types if each not in ("dense", "sparse")]:
        raise ConfigError(f"the MLP type {repr(unknown[0])[:40]} is not modelled", key="mlp_types")
    _check_length(s, "mlp_types", "MLP types")
    return {i for i in layers if s.mlp_types[i] == "dense"}


def _attention(s: Settings, kinds: str) -> Keys:
    keys: Keys = {
        "heads": s.heads,
        "kv_heads": 1 if s.multi_query else s.kv_heads or s.heads,
        "head_dim": s.head_dim or s.hidden // s.heads,
        "rotary": not s.positions,
        "qkv_bias": s.bias or s.qkv_bias,
        "output_bias": s.bias or s.output_bias,
    }
    if s.qk_norm:
        keys["qk_norm"] = True
    if s.window and s.use_window:
        full = [i for i, kind in enumerate(kinds) if kind == "F"]
        keys |= {"sliding_window": s.window, "full_attention_layers": full}
    if s.kv_rank:
        keys["mla"] = {
            name: getattr(s, name) for name in ("q_rank", "kv_rank", "nope_dim", "rope_dim")
        }
        keys["mla"]["v_dim"] = s.v_dim or s.hidden // s.heads
        keys |= {"kv_heads": s.heads, "head_dim": s.nope_dim + s.rope_dim}
    if s.index_top_k:
        keys["dsa"] = {"heads": s.index_heads, "head_dim": s.index_dim, "top_k": s.index_top_k}
    return keys


def _experts(s: Settings) -> Keys:
    keys: Keys = {"experts": s.experts, "top_k": s.top_k}
    keys["expert_ffn_hidden"] = s.expert_width or s.ffn_hidden
    if s.shared_width:
        keys |= {"shared_experts": 1, "shared_expert_ffn_hidden": s.shared_width}
    elif s.shared:
        keys["shared_experts"] = s.shared
    if s.groups:
        keys["routing"] = {
            "groups": s.groups,
            "max_groups": min(s.max_groups or s.groups, s.groups),
        }
    if s.expert_latent:
        keys["expert_latent"] = s.expert_latent
    return keys


def _layer_types(s: Settings, kinds: str, dense: set[int]) -> list[str]:
    attention = "mla" if s.kv_rank else "attention"
    names = {"F": attention, "S": attention, "L": s.linear, "E": "experts", "D": "mlp"}
    types = [names[kind] for kind in kinds]
    if not s.one_sublayer:
        types = [f"{each}+{'mlp' if i in dense else 'experts'}" for i, each in enumerate(types)]
    return shortest(types)


def shortest(types: list[str]) -> list[str]:
    """The shortest list that gives these layers when it is repeated."""
    periods = range(1, len(types) // 2 + 1)
    return next((types[:n] for n in periods if types[n:] == types[:-n]), types)


def _mixer(s: Settings, kinds: str) -> Keys:
    if s.linear == "mamba" and "L" in kinds:
        mamba = {
            "heads": s.mamba_heads,
            "head_dim": s.mamba_dim or s.mamba_expand * s.hidden // s.mamba_heads,
            "state": s.mamba_state,
            "groups": s.mamba_groups,
            "conv_kernel": s.mamba_conv,
            "chunk": s.mamba_chunk,
            "conv_bias": s.conv_bias,
            "bias": s.mamba_bias,
        }
        return {"mamba": mamba}
    if s.linear == "deltanet":
        names = ("key_heads", "value_heads", "key_dim", "value_dim")
        return {"deltanet": {n: getattr(s, n) for n in names} | {"conv_kernel": s.linear_conv}}
    return {}
