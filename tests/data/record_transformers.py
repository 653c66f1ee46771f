"""Writes transformers-counts.jsonl.gz. Needs torch and transformers; builds no real weights."""

import copy
import gzip
import json
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import torch
import transformers as hf

FAMILIES = "llama mistral mixtral qwen2 qwen3 qwen3_moe deepseek_v2 deepseek_v3 gpt2 gpt_neox"
FAMILIES += " gemma2 gemma3_text llama4_text gpt_oss olmo nemotron_h qwen3_next"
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
}
# Every family is offered every key, since it matters as much which ones it does not read.
CHOICES = {
    "h": [1280, 2560],
    "ffn": [512, 1000],
    "vocab": [1000, 32001],
    "tied": [True, False],
    "kv": [None, 1, 2, 4],
    "head_dim": [None, 32, 96],
    "attention_bias": [True, False],
    "mlp_bias": [True, False],
    "sliding_window": [None, 64],
    "use_sliding_window": [True, False],
    "max_window_layers": [0, 2],
    "sliding_window_pattern": [2, 3],
    "layer_types": [["sliding_attention", "full_attention", "full_attention"] * 2],
    "num_experts": [16],
    "num_local_experts": [32],
    "routed": [48],
    "expert": [96, 200],
    "n_shared_experts": [0, 1, 3],
    "dense": [0, 2, 9],
    "decoder_sparse_step": [2, 3],
    "mlp_only_layers": [[], [0, 3]],
    "moe_layers": [[], [1, 2]],
    "interleave_moe_layer_step": [2, 4],
    "intermediate_size_mlp": [768],
    "no_rope_layer_interval": [2],
    "no_rope_layers": [[], [1, 0, 0, 1, 1, 1]],
    "attention_chunk_size": [None, 256],
    "q_lora_rank": [None, 192],
    "kv_lora_rank": [64],
    "qk_nope_head_dim": [48],
    "qk_rope_head_dim": [16],
    "v_head_dim": [40],
    "n_inner": [None, 512],
    "n_positions": [256],
    "max_position_embeddings": [512],
}
# Hybrids have keys of their own, which are always drawn.
HYBRID_CHOICES = {
    "qwen3_next": {
        "full_attention_interval": [2, 3, 4],
        "linear_num_key_heads": [4, 16],
        "linear_num_value_heads": [16, 32],
        "linear_key_head_dim": [64, 128],
        "linear_value_head_dim": [96, 128],
        "linear_conv_kernel_dim": [3, 4],
        "shared_expert_intermediate_size": [96, 512],
    },
    "nemotron_h": {
        "hybrid_override_pattern": ["MMMMMM", "M-M*-M", "MEM*EM", "E*E-ME"],
        "mamba_num_heads": [16, 64],
        "mamba_head_dim": [32, 64],
        "ssm_state_size": [16, 128],
        "n_groups": [1, 8],
        "conv_kernel": [3, 4],
        "use_conv_bias": [True, False],
        "use_bias": [True, False],
        "moe_shared_expert_intermediate_size": [96, 3712],
    },
}


def drawn(family, random):
    keys = {key: random.choice(each) for key, each in CHOICES.items() if random.random() < 0.3}
    if family in HYBRID_CHOICES:
        keys = {k: v for k, v in keys.items() if k not in ("layer_types", "sliding_window")}
        keys |= {key: random.choice(each) for key, each in HYBRID_CHOICES[family].items()}
    if family == "llama4_text" and "layer_types" in keys:
        return drawn(family, random)  # its layers are chunked, not sliding
    given = config(family, layers=6, heads=32, top=random.choice([1, 2]), **keys)
    if not family.endswith("_text") or random.random() < 0.5:
        return given
    return wrapped(given, **random.choice([{}, {"tied": True}, {"tied": False}]))


def built(given):
    """What transformers makes of a config, and the config as it saves it again."""
    keys = copy.deepcopy(given)
    if keys["model_type"] == "mistral" and "layer_types" in keys:  # as from_pretrained does
        head_dim = keys.get("head_dim") or keys.get("hidden_size", 4096) // 32
        keys |= {"model_type": "ministral", "head_dim": head_dim}
    parsed = hf.AutoConfig.for_model(keys.pop("model_type"), **keys)
    nested = "text_config" in given
    auto = hf.AutoModelForImageTextToText if nested else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(parsed)
    weights = [w for n, w in model.named_parameters() if "vision" not in n and "multi_m" not in n]
    text = parsed.get_text_config()
    # Only keys that the family declares: it keeps the others, but its layers never read them.
    name = next(
        (k for k in ("attention_chunk_size", "sliding_window") if hasattr(type(text), k)), ""
    )
    kinds = text.layer_types if hasattr(type(text), "layer_types") else None
    windows = [
        0 if kind == "full_attention" else getattr(text, name, None) or 0
        for kind in kinds or ["sliding_attention"] * text.num_hidden_layers
    ]
    figures = {"parameters": sum(w.numel() for w in weights), "windows": windows}
    return figures, json.loads(parsed.to_json_string())


def rows(draws):
    for name, given in SIZES.items():
        figures, saved = built(given)
        yield {"name": name, "config": given} | figures
        yield {"name": f"{name}, saved again", "config": saved} | figures
    for family in FAMILIES.split():
        yield from family_rows(family, draws)


def family_rows(family, draws):
    default = config(family, top=6) if family == "deepseek_v2" else config(family)
    yield {"name": f"{family}, defaults", "config": default} | built(default)[0]
    for seed in range(draws):
        given = drawn(family, Random(f"{family} {seed}"))
        with suppress(Exception):  # transformers refuses it
            yield {"name": f"{family}, draw {seed}", "config": given} | built(given)[0]


if __name__ == "__main__":
    draws = int(sys.argv[1]) if sys.argv[1:] else 60
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows(draws))
    target = Path(__file__).with_name("transformers-counts.jsonl.gz")
    target.write_bytes(gzip.compress(text.encode(), mtime=0))
