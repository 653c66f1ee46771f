"""Writes transformers-counts.jsonl. Needs torch and transformers; builds no real weights."""

import copy
import json
from pathlib import Path

import torch
import transformers as hf

FAMILIES = "llama mistral mixtral qwen2 qwen3 qwen3_moe deepseek_v2 deepseek_v3 gpt2 gpt_neox"
FAMILIES += " gemma2 gemma3_text llama4_text gpt_oss olmo olmo2 gemma phi3 qwen2_moe"
SHORT = {
    "layers": "num_hidden_layers",
    "h": "hidden_size",
    "ffn": "intermediate_size",
    "heads": "num_attention_heads",
    "kv": "num_key_value_heads",
    "vocab": "vocab_size",
    "tied": "tie_word_embeddings",
    "top": "num_experts_per_tok",
    "expert": "moe_intermediate_size",
    "routed": "n_routed_experts",
    "dense": "first_k_dense_replace",
}


def config(family, *shape, **keys):
    keys = dict(zip(SHORT, shape)) | keys
    return {"model_type": family} | {SHORT.get(key, key): value for key, value in keys.items()}


def wrapped(text, **top):
    return config(text["model_type"].removesuffix("_text"), text_config=text, **top)


V2 = {"top": 6, "dense": 1}
SIZES = {
    "llama-3.2-1b": config("llama", 16, 2048, 8192, 32, 8, 128256, True, head_dim=64),
    "qwen2.5-0.5b": config("qwen2", 24, 896, 4864, 14, 2, 151936, True, sliding_window=32768),
    "qwen3-4b": config("qwen3", 36, 2560, 9728, 32, 8, 151936, True),
    "qwen3-30b-a3b": config("qwen3_moe", 48, 2048, 6144, head_dim=128, num_experts=128),
    "qwen1.5-moe-a2.7b": config("qwen2_moe", 24, 2048, 5632, 16, 16),
    "gemma3-1b": config("gemma3_text", 26, 1152, 6912, 4, 1, 262144, sliding_window=512),
    "gemma3-4b": wrapped(config("gemma3_text", 34, 2560, 10240, sliding_window=1024)),
    "deepseek-v2": config(
        "deepseek_v2", 60, 5120, 12288, 128, 128, 102400, routed=160, expert=1536, **V2
    ),
    "deepseek-v2-lite": config(
        "deepseek_v2", 27, 2048, 10944, 16, 16, 102400, expert=1408, q_lora_rank=None, **V2
    ),
    "kimi-k2": config(
        "deepseek_v3", heads=64, kv=64, vocab=163840, routed=384, dense=1, n_group=1, topk_group=1
    ),
    "gpt-oss-20b": config("gpt_oss", 24, num_local_experts=32, experts_per_token=4),
    "pythia-1.4b": config("gpt_neox", 24, 2048, 8192, 16, vocab=50304),
    "gpt2-xl": config("gpt2", n_layer=48, n_embd=1600, n_head=25, n_inner=None),
    "mistral-nemo": config("mistral", 40, 5120, vocab=131072, head_dim=128, sliding_window=None),
    "olmo-1b": config("olmo", 16, 2048, 8192, 16, 16, tied=True),
    "olmo2-7b": config("olmo2", vocab=100352),
    "phi3-medium": config("phi3", 40, 5120, 17920, 40, 10, sliding_window=2047),
}
CHANGES = [
    {"attention_bias": True},
    {"attention_bias": False},
    {"qkv_bias": False},
    {"mlp_bias": True},
    {"tied": True},
    {"tied": False},
    {"kv": None},
    {"kv": 2},
    {"head_dim": None},
    {"head_dim": 32},
    {"sliding_window": None},
    {"sliding_window": 64},
    {"use_sliding_window": True, "max_window_layers": 2},
    {"sliding_window_pattern": 3},
    {"layer_types": ["sliding_attention", "full_attention", "full_attention"] * 2},
    {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    {"moe_layers": [1, 2]},
    {"interleave_moe_layer_step": 2},
    {"no_rope_layer_interval": 2},
    {"no_rope_layers": [1, 0, 0, 1, 1, 1]},
    {"attention_chunk_size": None},
    {"q_lora_rank": None},
    {"q_lora_rank": None, "attention_bias": True},
    {"n_shared_experts": 0},
    {"num_experts": 16},
    {"num_local_experts": 32},
    {"ffn": 512},
    {"n_inner": 512},
    {"max_position_embeddings": 512},
]


def built(given):
    """What transformers makes of a config, and the config as it saves it again."""
    keys = copy.deepcopy(given)
    parsed = hf.AutoConfig.for_model(keys.pop("model_type"), **keys)
    nested = "text_config" in given
    auto = hf.AutoModelForImageTextToText if nested else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(parsed)
    weights = [w for n, w in model.named_parameters() if "vision" not in n and "multi_m" not in n]
    text = parsed.get_text_config()
    window = getattr(text, "attention_chunk_size", None) or getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding"] * text.num_hidden_layers
    if not any(hasattr(type(text), key) for key in ("sliding_window", "attention_chunk_size")):
        window = None  # a key that the family never reads
    figures = {
        "parameters": sum(w.numel() for w in weights),
        "windows": sum(window or 0 for kind in kinds if kind != "full_attention"),
    }
    return figures, json.loads(parsed.to_json_string())


def rows():
    for name, given in SIZES.items():
        figures, saved = built(given)
        yield {"name": name, "config": given} | figures
        yield {"name": f"{name}, saved again", "config": saved} | figures
    for family in FAMILIES.split():
        default = config(family, top=6) if family == "deepseek_v2" else config(family)
        yield {"name": family, "config": default} | built(default)[0]
        small = default | config(family, 6, 1280 if family == "llama4_text" else 3072)
        base = built(small)[0]
        yield {"name": f"{family}, small", "config": small} | base
        changed = []
        for change in CHANGES:
            try:
                figures = built(small | config(family, **change))[0]
            except Exception:  # transformers refuses it
                continue
            changed.append([config(family, **change), *figures.values()])
            del changed[-1][0]["model_type"]
        yield {"name": f"{family}, changed", "config": small, "changes": changed}
    for family in ("gemma3_text", "llama4_text"):
        for top in ({}, {"tied": True}, {"tied": False}):
            for own in ({}, {"tied": True}, {"tied": False}):
                given = wrapped(config(family, 2, **own), **top)
                yield {"name": f"{family}, {top} over {own}", "config": given} | built(given)[0]


if __name__ == "__main__":
    lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in rows()]
    Path(__file__).with_name("transformers-counts.jsonl").write_text("".join(lines))
