"""A Hugging Face config, already parsed, as the keys of a scenario's `model`.

An absent key takes its family's default in transformers 5.27, which is often not the neutral
value. As there, a family reads only its own keys: those that have a default here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from schedules.models.assembly import model_of
from schedules.models.model import MAX_LAYERS, Model

Config = dict[str, Any]


class ConfigError(ValueError):
    """A config that does not describe a model that we know."""


@dataclass(frozen=True)
class _Family:
    shape: tuple[int, int, int | None, int, int]  # the defaults of _SHAPE_KEYS
    defaults: Mapping[str, Any]
    traits: Callable[[Config], Config]
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the first found counts


_LAYERS, _HIDDEN, _WIDTH, _HEADS, _VOCAB = _SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "vocab_size",
)
_KV, _TIED, _BIAS = "num_key_value_heads", "tie_word_embeddings", "attention_bias"
_EXPERTS, _TOP_K, _WINDOW = "num_local_experts", "num_experts_per_tok", "sliding_window"
_LISTS = ("layer_types", "mlp_only_layers", "moe_layers", "no_rope_layers", "layers_block_type")
_MAY_BE_NULL = {_WINDOW, "attention_chunk_size", "q_lora_rank", "n_shared_experts", _KV}
_MAY_BE_NULL |= {"head_dim", "n_group", "topk_group"}
_MAY_BE_ZERO = ("max_window_layers", "first_k_dense_replace", "qk_rope_head_dim", *_MAY_BE_NULL)


def _layers(config: Config, test: Callable[[int], bool]) -> list[int]:
    return list(filter(test, range(config[_LAYERS])))


def _windows(config: Config, window: int | None, is_full: Callable[[int], bool]) -> Config:
    if types := config.get("layer_types"):
        full = [i for i, kind in enumerate(types) if kind == "full_attention"]
    else:
        full = _layers(config, is_full)
    return {"sliding_window": window, "full_attention_layers": full} if window else {}


def _experts(config: Config, width: str) -> Config:
    return {
        "experts": config[_EXPERTS],
        "top_k": config[_TOP_K] or 0,
        "expert_ffn_hidden": config[width],
    }


def _mistral(config: Config) -> Config:
    return _windows(config, config[_WINDOW], lambda layer: False)


def _qwen_windows(config: Config) -> Config:
    window = config["use_sliding_window"] and config[_WINDOW]
    return _windows(config, window, lambda layer: layer < config.get("max_window_layers", 0))


def _qwen3_moe(config: Config) -> Config:
    step, listed = config["decoder_sparse_step"], set(config["mlp_only_layers"] or ())
    return _experts(config, "moe_intermediate_size") | {
        "qk_norm": True,
        "dense_layers": _layers(config, lambda i: i in listed or (i + 1) % step != 0),
        **_qwen_windows(config),
    }


def _deepseek(config: Config) -> Config:
    if config.get("mlp_bias"):
        raise ConfigError("mlp_bias puts biases in only some of its MLPs, which is not modelled")
    nope, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    ranks = {"q_rank": config["q_lora_rank"] or 0, "kv_rank": config["kv_lora_rank"]}
    groups = (config.get("topk_method") != "greedy" and config["n_group"]) or 1
    return _experts(config, "moe_intermediate_size") | {
        "head_dim": nope + rope,
        "mla": ranks | {"nope_dim": nope, "rope_dim": rope, "v_dim": config["v_head_dim"]},
        "shared_experts": config["n_shared_experts"] or 0,
        "dense_layers": _layers(config, lambda i: i < config["first_k_dense_replace"]),
        "routing": {"groups": groups, "max_groups": min(config["topk_group"] or groups, groups)},
    }


def _gpt(config: Config) -> Config:
    return {"gated_mlp": False, "norm": "layernorm", "mlp_bias": True}


def _gpt2(config: Config) -> Config:
    if config["add_cross_attention"]:
        raise ConfigError("add_cross_attention needs an encoder, which is not modelled")
    biases = {"qkv_bias": True, "output_bias": True}
    return (
        _gpt(config)
        | biases
        | {"learned_positions": config["n_positions"], "rotary": False, "tanh_gelu": True}
    )


def _gemma(config: Config) -> Config:
    period = config.get("sliding_window_pattern", 2)
    return _windows(config, config[_WINDOW], lambda i: (i + 1) % period == 0) | {"post_norms": True}


def _llama4(config: Config) -> Config:
    def periodic(key: str) -> set[int]:
        return set(range(config[key] - 1, config[_LAYERS], config[key]))

    sparse, turned = config["moe_layers"], config["no_rope_layers"]  # despite its name, 1 is rotary
    sparse = periodic("interleave_moe_layer_step") if sparse is None else set(sparse)
    full = {i for i, x in enumerate(turned) if not x} if turned else None
    full = periodic("no_rope_layer_interval") if full is None else full
    return _experts(config, _WIDTH) | {
        "ffn_hidden": config["intermediate_size_mlp"],
        "shared_experts": 1,
        "dense_layers": _layers(config, lambda i: i not in sparse),
        # Attention within chunks is treated as a window of the chunk's length.
        **_windows(config, config["attention_chunk_size"], full.__contains__),
    }


def _gpt_oss(config: Config) -> Config:
    windows = _windows(config, config[_WINDOW], lambda i: i % 2 == 1)
    return _experts(config, _WIDTH) | windows | {"mlp_bias": True, "attention_sinks": True}


def _mamba(config: Config, heads: str, dim: str, state: str) -> Config:
    return {
        "heads": config[heads],
        "head_dim": config[dim],
        "state": config[state],
        "groups": config["n_groups"],
        "conv_kernel": config["conv_kernel"],
        "chunk": config["chunk_size"],
        "conv_bias": config["use_conv_bias"],
        "bias": config["use_bias"],
    }


def _nemotron_h(config: Config) -> Config:
    """Each of its layers is one sublayer, and their list gives their number."""
    listed = config["layers_block_type"] or config["hybrid_override_pattern"]
    if unknown := [each for each in listed if each not in _NEMOTRON_LAYERS]:
        raise ConfigError(f"the layer type {repr(unknown[0])[:40]} is not modelled")
    types = [_NEMOTRON_LAYERS[each] for each in listed]
    keys = {"layers": len(types), "layer_types": types, "gated_mlp": False, "rotary": False}
    keys |= {"mlp_bias": config["mlp_bias"], "tied_embeddings": False}  # it never ties them
    if "mamba" in types:
        keys["mamba"] = _mamba(config, "mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    if "experts" not in types:
        return keys
    if config["moe_latent_size"] or config["mlp_bias"]:
        raise ConfigError("experts with moe_latent_size or mlp_bias are not modelled")
    groups = config["n_group"] or 1
    return (
        keys
        | _experts(config, "moe_intermediate_size")
        | {
            "shared_experts": 1,
            "shared_expert_ffn_hidden": config["moe_shared_expert_intermediate_size"],
            "routing": {
                "groups": groups,
                "max_groups": min(config["topk_group"] or groups, groups),
            },
        }
    )


def _qwen3_next(config: Config) -> Config:
    """The gate on its shared expert, one vector a layer, is left out."""
    period, step = config["full_attention_interval"], config["decoder_sparse_step"]
    usual = (
        "linear_attention" if (i + 1) % period else "full_attention" for i in range(config[_LAYERS])
    )
    kinds = config["layer_types"] or list(usual)
    mixers = {"linear_attention": "deltanet", "full_attention": "attention"}
    if unknown := [kind for kind in kinds if kind not in mixers]:
        raise ConfigError(f"the layer type {repr(unknown[0])[:40]} is not modelled")
    dense = set(config["mlp_only_layers"] or ())
    types = [
        f"{mixers[kind]}+{'mlp' if i in dense or (i + 1) % step else 'experts'}"
        for i, kind in enumerate(kinds)
    ]
    deltanet = {
        "key_heads": config["linear_num_key_heads"],
        "value_heads": config["linear_num_value_heads"],
        "key_dim": config["linear_key_head_dim"],
        "value_dim": config["linear_value_head_dim"],
        "conv_kernel": config["linear_conv_kernel_dim"],
    }
    return _experts(config, "moe_intermediate_size") | {
        "layer_types": types,
        "deltanet": deltanet,
        "qk_norm": True,
        "attention_gate": True,
        "shared_experts": 1,
        "shared_expert_ffn_hidden": config["shared_expert_intermediate_size"],
    }


_NEMOTRON_LAYERS = {
    spelling: name
    for name, spellings in {
        "mamba": "M mamba linear_attention",
        "attention": "* attention full_attention",
        "experts": "E moe",
        "mlp": "- mlp",
    }.items()
    for spelling in spellings.split()
}
_MAMBA = {"n_groups": 8, "conv_kernel": 4, "use_conv_bias": True, "use_bias": False}
_GROUPED: Config = {_KV: None, "head_dim": None}
_LLAMA = _GROUPED | {_BIAS: False}
_QWEN = _GROUPED | {_KV: 32, "use_sliding_window": False, _WINDOW: 4096}
_QWEN_LAYERS: Config = {"max_window_layers": 28, "layer_types": None}
_GEMMA = {_KV: 4, "head_dim": 256, _TIED: True, _BIAS: False, _WINDOW: 4096, "layer_types": None}
_DEEPSEEK = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, _BIAS: False}
_DEEPSEEK |= {"qk_rope_head_dim": 64, "v_head_dim": 128}

FAMILIES: Mapping[str, _Family] = {
    "llama": _Family(
        (32, 4096, 11008, 32, 32000),
        _LLAMA | {"mlp_bias": False},
        lambda c: {"mlp_bias": c["mlp_bias"]},
    ),
    "mistral": _Family((32, 4096, 14336, 32, 32000), _GROUPED | {_KV: 8, _WINDOW: 4096}, _mistral),
    "mixtral": _Family(
        (32, 4096, 14336, 32, 32000),
        _GROUPED | {_KV: 8, _WINDOW: None, _EXPERTS: 8, _TOP_K: 2},
        lambda c: _mistral(c) | _experts(c, _WIDTH),
        {_EXPERTS: ("num_experts", _EXPERTS)},
    ),
    "qwen2": _Family(
        (32, 4096, 22016, 32, 151936),
        _QWEN | _QWEN_LAYERS,
        lambda c: _qwen_windows(c) | {"qkv_bias": True},
    ),
    "qwen3": _Family(
        (32, 4096, 22016, 32, 151936),
        _QWEN | _QWEN_LAYERS | {"head_dim": 128, _BIAS: False},
        lambda c: _qwen_windows(c) | {"qk_norm": True},
    ),
    "qwen3_moe": _Family(
        (24, 2048, 6144, 32, 151936),
        _QWEN
        | {_KV: 4, _BIAS: False, _EXPERTS: 128, _TOP_K: 8, "moe_intermediate_size": 768}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        _qwen3_moe,
        {_EXPERTS: (_EXPERTS, "num_experts")},
    ),
    "deepseek_v2": _Family(
        (32, 4096, 11008, 32, 102400),
        _DEEPSEEK
        | {_EXPERTS: 64, _TOP_K: None, "moe_intermediate_size": 1407, "n_shared_experts": 2}
        | {"first_k_dense_replace": 0, "n_group": None, "topk_group": None}
        | {"topk_method": "greedy", "mlp_bias": False},
        _deepseek,
        {_EXPERTS: ("num_experts", "n_routed_experts")},
    ),
    "deepseek_v3": _Family(
        (61, 7168, 18432, 128, 129280),
        _DEEPSEEK
        | {_EXPERTS: 256, _TOP_K: 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
        | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4},
        _deepseek,
        {_EXPERTS: (_EXPERTS, "n_routed_experts")},
    ),
    "gpt2": _Family(
        (12, 768, None, 12, 50257),
        {_TIED: True, "n_positions": 1024, "add_cross_attention": False},
        _gpt2,
        {_LAYERS: (_LAYERS, "n_layer"), _HIDDEN: (_HIDDEN, "n_embd"), _HEADS: (_HEADS, "n_head")}
        | {_WIDTH: ("n_inner",), "n_positions": ("max_position_embeddings", "n_positions")},
    ),
    "gpt_neox": _Family((44, 6144, 24576, 64, 50432), {_BIAS: True}, _gpt),
    "gemma2": _Family(
        (26, 2304, 9216, 8, 256000), _GEMMA, lambda c: _gemma(c) | {"logit_cap": True}
    ),
    "gemma3": _Family(
        (26, 2304, 9216, 8, 262208),
        _GEMMA | {"sliding_window_pattern": 6},
        lambda c: _gemma(c) | {"qk_norm": True},
    ),
    "llama4": _Family(
        (48, 5120, 8192, 40, 202048),
        {_KV: 8, "head_dim": 128, _BIAS: False, _EXPERTS: 16, _TOP_K: 1}
        | {"intermediate_size_mlp": 16384, "interleave_moe_layer_step": 1, "moe_layers": None}
        | {"attention_chunk_size": 8192, "no_rope_layer_interval": 4, "no_rope_layers": None}
        | {"layer_types": None},
        _llama4,
    ),
    "gpt_oss": _Family(
        (36, 2880, 2880, 64, 201088),
        {_KV: 8, "head_dim": 64, _BIAS: True, _EXPERTS: 128, _TOP_K: 4}
        | {_WINDOW: 128, "layer_types": None},
        _gpt_oss,
        {_EXPERTS: ("num_experts", _EXPERTS), _TOP_K: (_TOP_K, "experts_per_token")},
    ),
    "nemotron_h": _Family(
        (4, 4096, 21504, 32, 131072),
        _MAMBA
        | {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 128}
        | {_KV: 8, "head_dim": 128, "mlp_bias": False, "moe_latent_size": None}
        | {_EXPERTS: 8, _TOP_K: 2, "moe_intermediate_size": 7688, "n_group": 1, "topk_group": 1}
        | {"moe_shared_expert_intermediate_size": 7688}
        | {"layers_block_type": None, "hybrid_override_pattern": "ME*-"},
        _nemotron_h,
        {_EXPERTS: (_EXPERTS, "n_routed_experts"), "n_groups": ("mamba_n_groups", "n_groups")}
        | {"layers_block_type": ("layer_types", "layers_block_type")}
        | {"conv_kernel": ("mamba_d_conv", "conv_kernel")}
        | {"use_conv_bias": ("mamba_conv_bias", "use_conv_bias")}
        | {"chunk_size": ("mamba_chunk_size", "chunk_size")},
    ),
    "qwen3_next": _Family(
        (48, 2048, 5632, 16, 151936),
        {_KV: 2, "head_dim": 256, _BIAS: False, _EXPERTS: 512, _TOP_K: 10}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None}
        | {"layer_types": None, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        _qwen3_next,
        {_EXPERTS: ("num_experts",)},
    ),
    "olmo": _Family((32, 4096, 11008, 32, 50304), _LLAMA, lambda c: {"norm": "plain"}),
}


def from_config(given: Mapping[str, Any]) -> Model:
    """The model that transformers would build from a config."""
    return model_of(keys_of_config(given))


def keys_of_config(given: Mapping[str, Any]) -> Config:
    """A config as the keys of a scenario's `model`. Of a multimodal model, only the decoder."""
    text = given.get("text_config") or given
    if not isinstance(text, Mapping):
        raise ConfigError("text_config should be a table of keys")
    family = _family(text, given)
    if text is not given and given.get("model_type") == "gemma3":  # whose wrapper owns the head
        text = {**text, _TIED: given.get(_TIED, True)}
    config: Config = dict(zip(_SHAPE_KEYS, family.shape)) | {_TIED: False, **family.defaults}
    for key, default in config.items():
        if written := next((n for n in family.names.get(key, (key,)) if n in text), None):
            config[key] = _checked(written, key, text[written], default)
    hidden, heads, bias = config[_HIDDEN], config[_HEADS], config.get(_BIAS, False)
    common: Config = {
        "layers": config[_LAYERS],
        "hidden": hidden,
        "ffn_hidden": config[_WIDTH] or 4 * hidden,
        "heads": heads,
        "kv_heads": config.get(_KV) or heads,
        "head_dim": config.get("head_dim") or hidden // heads,
        "vocab": config[_VOCAB],
        "tied_embeddings": config[_TIED],
        "gated_mlp": True,
        "norm": "rmsnorm",
        "rotary": True,
        "mlp_bias": False,
        "qkv_bias": bias,
        "output_bias": bias,
    }
    return common | family.traits(config)


def _checked(written: str, key: str, value: Any, default: Any) -> Any:
    if value is None and (default is None or key in _MAY_BE_NULL):
        return value
    if isinstance(default, str):
        wanted, is_right = "text", isinstance(value, str | None)
        value = value or default
    elif isinstance(default, bool):
        wanted, is_right = "true or false", isinstance(value, bool | None)
        value = bool(value) if is_right else value
    elif key in _LISTS:
        wanted = "a list of layers"
        is_right = isinstance(value, list) and all(isinstance(x, int | str) for x in value)
    else:
        least, most = int(key not in _MAY_BE_ZERO), MAX_LAYERS if key == _LAYERS else 10**9
        wanted = f"a whole number from {least} to {most:,}"
        is_right = type(value) in (int, float) and least <= value <= most and value % 1 == 0
        value = int(value) if is_right else value
    if not is_right:
        raise ConfigError(f"{written} should be {wanted}, not {repr(value)[:40]}")
    return value


def _family(*configs: Mapping[str, Any]) -> _Family:
    """By `model_type`, or else by a class in `architectures`."""
    names = [str(config["model_type"]) for config in configs if config.get("model_type")]
    listed = [config.get("architectures") for config in configs]
    names += [str(name) for each in listed if isinstance(each, list) for name in each]
    known = {name.replace("_", ""): family for name, family in FAMILIES.items()}
    for name in names:
        plain = name.split("For")[0].removesuffix("Model").removesuffix("LMHead")
        if family := known.get(plain.lower().replace("_", "").removesuffix("text")):
            return family
    found = f"the family {names[0][:60]!r}" if names else "a config with no model_type"
    raise ConfigError(f"{found} is not one of {', '.join(FAMILIES)}")
