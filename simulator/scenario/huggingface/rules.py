"""The families whose row is not enough. A rule completes the settings, in place.

It returns the model's keys only where they differ from those that the settings amount to.
"""

from collections.abc import Callable, Mapping
from typing import Any

from simulator.scenario.huggingface.settings import Config, ConfigError, Keys, checked
from simulator.scenario.huggingface.shape import Settings, layer_kinds, model_keys, shortest


def _set_kinds(s: Settings, other: str, is_full: Callable[[int], object]) -> None:
    """The layers' types, unless the config lists them."""
    usual = ["full_attention" if is_full(i) else other for i in range(s.layers)]
    s.layer_types = s.layer_types or usual


def _has_rope(s: Settings, layer: int) -> bool:
    if s.no_rope_layers and len(s.no_rope_layers) < s.layers:
        raise ConfigError("no_rope_layers is too short", "give one item for each layer")
    # Despite the list's name, 1 is rotary.
    return bool(s.no_rope_layers[layer] if s.no_rope_layers else (layer + 1) % s.no_rope_period)


def _llama4(s: Settings, config: Config) -> None:
    """Attention within chunks is treated as a window of the chunk's length."""
    _set_kinds(s, "chunked_attention", lambda i: not _has_rope(s, i))
    if s.moe_layers is not None:
        s.sparse_step, s.dense = 1, set(range(s.layers)).difference(s.moe_layers)


def _smollm3(s: Settings, config: Config) -> None:
    _set_kinds(s, "sliding_attention", lambda i: not s.use_window or _has_rope(s, i))
    s.use_window = True


def _qwen2_moe(s: Settings, config: Config) -> None:
    _set_kinds(s, "sliding_attention", lambda i: i % 2 or i >= s.full_first)


def _gpt_neo(s: Settings, config: Config) -> None:
    runs = config.get("attention_types") or [[["global", "local"], 12]]
    try:
        s.layer_types = [str(x) for kinds, n in runs for x in kinds * min(n, s.layers + 1)]
    except (TypeError, ValueError):
        fix = 'write it as in [[["global", "local"], 12]]'
        raise ConfigError("attention_types should list kinds of layer with counts", fix) from None


def _falcon(s: Settings, config: Config) -> Keys:
    if s.new_decoder_architecture:
        s.multi_query, s.parallel_norms = False, s.num_ln_in_parallel_attn or 2
        if not s.parallel:
            raise ConfigError("new_decoder_architecture needs parallel_attn", "set it to true")
    else:
        s.kv_heads = s.heads
    return model_keys(s) | {"rotary": not s.alibi}


def _opt(s: Settings, config: Config) -> None:
    if s.word_embed_proj_dim not in (0, s.hidden):
        raise ConfigError("an embedding narrower than hidden_size is not modelled")


def _mpt(s: Settings, config: Config) -> None:
    s.ffn_hidden = s.expansion_ratio * s.hidden


def _deepseek_v2(s: Settings, config: Config) -> None:
    s.groups = s.groups if s.topk_method != "greedy" else 1


def _glm_dsa(s: Settings, config: Config) -> Keys:
    def usual(layer: int) -> str:
        since = max(layer - s.index_skip_topk_offset + 1, 0)
        return "shared" if since % s.index_topk_freq else "full"

    types = s.indexer_types or list(map(usual, range(s.layers)))
    if len(types) != s.layers or not {"full", "shared"}.issuperset(types):
        raise ConfigError("indexer_types should say full or shared for each layer", "mend it")
    keys = model_keys(s)
    if shared := [layer for layer, kind in enumerate(types) if kind == "shared"]:
        keys["dsa"]["reused_in"] = shared
    return keys


def _ernie_moe(s: Settings, config: Config) -> None:
    last = config.get("moe_layer_end_index", -1)
    if last != -1:
        s.dense = range(checked("moe_layer_end_index", "", last, 0) + 1, s.layers)


def _cohere2_moe(s: Settings, config: Config) -> None:
    s.expert_width, s.ffn_hidden = s.ffn_hidden, s.prefix_dense_intermediate_size or s.ffn_hidden
    first, first_period = s.dense_first, s.prefix_dense_sliding_window_pattern
    _set_kinds(
        s,
        "sliding_attention",
        lambda i: not ((i + 1) % first_period if i < first else (i + 1 - first) % s.period),
    )


def _bamba(s: Settings, config: Config) -> None:
    _set_kinds(s, "mamba", set(s.attn_layer_indices or ()).__contains__)


def _granite_hybrid(s: Settings, config: Config) -> Keys:
    """Without experts, the shared MLP is the only one."""
    s.ffn_hidden = s.ffn_hidden if s.experts else s.shared_width
    return model_keys(s) | {"rotary": s.position_embedding_type == "rope"}


def _nemotron_h(s: Settings, config: Config) -> None:
    """The list of its layers gives their number."""
    s.layer_types = s.layer_types or list(s.hybrid_override_pattern)
    s.layers = len(s.layer_types)
    if s.mlp_bias and "E" in layer_kinds(s):
        raise ConfigError("mlp_bias puts biases in only some of its MLPs, which is not modelled")


def _olmo_hybrid(s: Settings, config: Config) -> None:
    s.key_heads, s.value_heads = s.key_heads or s.heads, s.value_heads or s.heads
    s.key_dim = s.key_dim or 3 * s.hidden // (4 * s.key_heads)
    s.value_dim = s.value_dim or 2 * s.key_dim
    s.last = "F" * (s.layers < s.period)


def _kimi_linear(s: Settings, config: Config) -> Keys:
    if s.full_layers is not None:  # counted from 1
        full = set(s.full_layers)
        _set_kinds(s, "linear_attention", lambda i: i + 1 in full)
    s.value_heads, s.value_dim = s.key_heads, s.key_dim
    keys = model_keys(s)
    keys.get("deltanet", {})["gate_rank"] = s.key_dim
    return keys


def _gemma4(s: Settings, config: Config) -> Keys:
    s.last = "F"
    s.layer_types = s.layer_types and [*s.layer_types[:-1], "full_attention"]
    s.experts *= getattr(s, "enable_moe_block", False)
    s.shared_width = s.ffn_hidden  # the dense MLP stays, beside the experts
    keys = model_keys(s)
    full = _gemma4_full_heads(s, config, [i for i, x in enumerate(layer_kinds(s)) if x == "F"])
    keys["full_attention"] = full | {"keys_as_values": s.attention_k_eq_v}
    if config.get("final_logit_softcapping"):
        keys["logit_cap"] = True
    if shared := s.num_kv_shared_layers:
        keys["shared_kv_layers"] = shared
    wide_from = s.layers - shared * s.use_double_wide_mlp
    if s.experts and wide_from < s.layers:
        raise ConfigError("use_double_wide_mlp is not modelled together with experts")
    usual = "experts" if s.experts else "mlp"
    types = [f"attention+{usual if i < wide_from else 'wide_mlp'}" for i in range(s.layers)]
    if width := getattr(s, "hidden_size_per_layer_input", 0):
        keys["layer_embedding"] = {"width": width, "vocab": s.vocab_size_per_layer_input}
        types = [f"{each}+layer_embedding" for each in types]
    return keys | {"layer_types": shortest(types)}


def _gemma4_full_heads(s: Settings, config: Config, full: list[int]) -> Keys:
    """transformers saves them as `per_layer_config`, with an entry for each full layer."""
    if "per_layer_config" not in config:
        kv_heads = s.num_global_key_value_heads * s.attention_k_eq_v
        return {"head_dim": s.global_head_dim} | ({"kv_heads": kv_heads} if kv_heads else {})
    given: Any = config["per_layer_config"] or {}
    names = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}
    first: Any = next(iter(given.values()), {}) if isinstance(given, dict) else None
    if isinstance(first, dict) and first.keys() <= names.keys():
        by_layer = {str(layer).lstrip("0"): each for layer, each in given.items() if each}
        if by_layer == {str(layer).lstrip("0"): first for layer in full if first}:
            return {names[key]: checked(key, key, value, 1) for key, value in first.items()}
    raise ConfigError("per_layer_config is modelled only for the heads of all full layers alike")


RULES: Mapping[str, Callable[[Settings, Config], Keys | None]] = {
    "bamba": _bamba,
    "cohere2_moe": _cohere2_moe,
    "deepseek_v2": _deepseek_v2,
    "ernie4_5_moe": _ernie_moe,
    "falcon": _falcon,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "glm_moe_dsa": _glm_dsa,
    "gpt_neo": _gpt_neo,
    "granitemoehybrid": _granite_hybrid,
    "kimi_linear": _kimi_linear,
    "llama4": _llama4,
    "mpt": _mpt,
    "nemotron_h": _nemotron_h,
    "olmo_hybrid": _olmo_hybrid,
    "opt": _opt,
    "qwen2_moe": _qwen2_moe,
    "smollm3": _smollm3,
}
