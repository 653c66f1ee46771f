"""A Hugging Face config, already parsed, as a Transformer.

An absent key takes its family's default in transformers, which is often not the neutral value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from schedules.models import ExpertRouting, Latent, Transformer

Config = dict[str, Any]


class ConfigError(ValueError):
    """A config that does not describe a model that we know."""


@dataclass(frozen=True)
class _Family:
    shape: tuple[int, int, int, int, int]  # default layers, hidden, MLP width, heads, vocabulary
    defaults: Mapping[str, Any] = field(default_factory=dict)
    traits: Callable[[Config], Config] = lambda config: {}


_SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "vocab_size",
)
_RENAMED = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "num_experts": "num_local_experts",
    "n_routed_experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
}
_GPT = {"gated_mlp": False, "norm": "layernorm", "mlp_bias": True}


def _layers(config: Config, test: Callable[[int], bool]) -> tuple[int, ...]:
    return tuple(filter(test, range(config["num_hidden_layers"])))


def _windows(config: Config, window: int | None, is_full: Callable[[int], bool]) -> Config:
    if not window:
        return {}
    if types := config.get("layer_types"):
        full = tuple(i for i, kind in enumerate(types) if kind == "full_attention")
    else:
        full = _layers(config, is_full)
    return {"sliding_window": window, "full_attention_layers": full}


def _experts(config: Config, width: str) -> Config:
    return {
        "experts": config["num_local_experts"] or 0,
        "top_k": config["num_experts_per_tok"] or 0,
        "expert_ffn_hidden": config[width],
    }


def _mistral(config: Config) -> Config:
    return _windows(config, config.get("sliding_window"), lambda layer: False)


def _qwen_windows(config: Config) -> Config:
    window = config.get("use_sliding_window") and config.get("sliding_window", 4096)
    return _windows(config, window, lambda layer: layer < config.get("max_window_layers", 28))


def _qwen3_moe(config: Config) -> Config:
    step, listed = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    return _experts(config, "moe_intermediate_size") | {
        "qk_norm": True,
        "dense_layers": _layers(config, lambda i: i in listed or (i + 1) % step != 0),
        **_qwen_windows(config | {"max_window_layers": 0}),
    }


def _deepseek(config: Config) -> Config:
    nope, rope = config.get("qk_nope_head_dim", 128), config.get("qk_rope_head_dim", 64)
    ranks = config.get("q_lora_rank", 1536) or 0, config.get("kv_lora_rank", 512)
    groups = config.get("n_group") or 1
    return _experts(config, "moe_intermediate_size") | {
        "head_dim": nope + rope,
        "mla": Latent(*ranks, nope, rope, config.get("v_head_dim", 128)),
        "shared_experts": config["n_shared_experts"] or 0,
        "dense_layers": _layers(config, lambda i: i < config["first_k_dense_replace"]),
        "routing": ExpertRouting(1.0, groups, config.get("topk_group") or groups),
    }


def _gemma(config: Config, period: int) -> Config:
    window = config.get("sliding_window", 4096)
    return {"post_norms": True, **_windows(config, window, lambda i: (i + 1) % period == 0)}


def _llama4(config: Config) -> Config:
    step, listed = config.get("interleave_moe_layer_step", 1), config.get("moe_layers")
    chunk = config.get("attention_chunk_size", 8192)
    return _experts(config, "intermediate_size") | {
        "ffn_hidden": config.get("intermediate_size_mlp", 16384),
        "shared_experts": 1,
        "dense_layers": _layers(
            config, lambda i: (i + 1) % step != 0 if listed is None else i not in listed
        ),
        # Attention within chunks is treated as a window of the chunk's length.
        **_windows(config, chunk, lambda i: (i + 1) % 4 == 0),
    }


def _gpt_oss(config: Config) -> Config:
    return _experts(config, "intermediate_size") | {
        "mlp_bias": True,
        "attention_sinks": True,
        **_windows(config, config.get("sliding_window", 128), lambda i: i % 2 == 1),
    }


def _moe(experts: int, top_k: int | None, **more: Any) -> Config:
    return {"num_local_experts": experts, "num_experts_per_tok": top_k, **more}


_KV, _TIED = "num_key_value_heads", "tie_word_embeddings"
_GEMMA = {_KV: 4, "head_dim": 256, _TIED: True}

FAMILIES: Mapping[str, _Family] = {
    "llama": _Family(
        (32, 4096, 11008, 32, 32000), {}, lambda c: {"mlp_bias": c.get("mlp_bias", False)}
    ),
    "mistral": _Family((32, 4096, 14336, 32, 32000), {_KV: 8, "sliding_window": 4096}, _mistral),
    "mixtral": _Family(
        (32, 4096, 14336, 32, 32000),
        _moe(8, 2) | {_KV: 8},
        lambda c: _mistral(c) | _experts(c, "intermediate_size"),
    ),
    "qwen2": _Family(
        (32, 4096, 22016, 32, 151936),
        {_KV: 32},
        lambda c: _qwen_windows(c) | {"qkv_bias": True, "output_bias": False},
    ),
    "qwen3": _Family(
        (32, 4096, 22016, 32, 151936),
        {_KV: 32, "head_dim": 128},
        lambda c: _qwen_windows(c) | {"qk_norm": True},
    ),
    "qwen3_moe": _Family(
        (24, 2048, 6144, 32, 151936), _moe(128, 8, moe_intermediate_size=768) | {_KV: 4}, _qwen3_moe
    ),
    "deepseek_v2": _Family(
        (32, 4096, 11008, 32, 32000),
        _moe(64, None, moe_intermediate_size=1407, n_shared_experts=2, first_k_dense_replace=0),
        _deepseek,
    ),
    "deepseek_v3": _Family(
        (61, 7168, 18432, 128, 129280),
        _moe(256, 8, moe_intermediate_size=2048, n_shared_experts=1, first_k_dense_replace=3)
        | {"n_group": 8, "topk_group": 4},
        _deepseek,
    ),
    "gpt2": _Family(
        (12, 768, 0, 12, 50257),
        {_TIED: True, "attention_bias": True},
        lambda c: _GPT | {"learned_positions": c.get("n_positions", 1024), "rotary": False},
    ),
    "gpt_neox": _Family((44, 6144, 24576, 64, 50432), {"attention_bias": True}, lambda c: _GPT),
    "gemma2": _Family((26, 2304, 9216, 8, 256000), _GEMMA, lambda c: _gemma(c, 2)),
    "gemma3": _Family(
        (26, 2304, 9216, 8, 262208),
        _GEMMA,
        lambda c: _gemma(c, c.get("sliding_window_pattern", 6)) | {"qk_norm": True},
    ),
    "llama4": _Family((48, 5120, 8192, 40, 202048), _moe(16, 1, head_dim=128) | {_KV: 8}, _llama4),
    "gpt_oss": _Family(
        (36, 2880, 2880, 64, 201088),
        _moe(128, 4, head_dim=64, attention_bias=True) | {_KV: 8},
        _gpt_oss,
    ),
    "olmo": _Family((32, 4096, 11008, 32, 50304), {}, lambda c: {"norm": "plain"}),
}


def from_config(given: Mapping[str, Any]) -> Transformer:
    text = given.get("text_config") or given
    family = _family(text, given)
    config = dict(zip(_SHAPE_KEYS, family.shape)) | dict(family.defaults)
    config |= {_RENAMED.get(key, key): value for key, value in text.items()}
    layers, hidden, width, heads, vocab = (config[key] for key in _SHAPE_KEYS)
    bias = bool(config.get("attention_bias"))
    common: Config = {
        "layers": layers,
        "hidden": hidden,
        "ffn_hidden": width or 4 * hidden,
        "heads": heads,
        "kv_heads": config.get(_KV) or heads,
        "head_dim": config.get("head_dim") or hidden // heads,
        "vocab": vocab,
        "tied_embeddings": bool(config.get(_TIED)),
        "qkv_bias": bias,
        "output_bias": bias,
    }
    return Transformer(**common | family.traits(config))


def _family(*configs: Mapping[str, Any]) -> _Family:
    """By `model_type`, or else by a class in `architectures`."""
    names = [str(config["model_type"]) for config in configs if "model_type" in config]
    classes = [str(name) for config in configs for name in config.get("architectures") or ()]
    known = {name.replace("_", ""): family for name, family in FAMILIES.items()}
    for name in names + classes:
        plain = name.split("For")[0].removesuffix("LMHeadModel").lower().replace("_", "")
        if family := known.get(plain.removesuffix("text")):
            return family
    found = (
        f"the family {(names + classes)[0]!r}" if names + classes else "a config with no model_type"
    )
    raise ConfigError(f"{found} is not one of {', '.join(FAMILIES)}")
