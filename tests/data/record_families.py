"""Writes transformers-families.jsonl.gz. Needs torch and transformers.

Every causal model's default config, and every preset, is built on the meta device. Of each family
in our table, some small configs are also drawn and run. Name families, or `presets`, to record only
those again.
"""

import copy
import gzip
import json
import sys
import tomllib
from pathlib import Path
from random import Random

import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

TARGET = Path(__file__).with_name("transformers-families.jsonl.gz")
MODELS = Path(__file__).parents[2] / "simulator/scenario/huggingface"
TABLES = (MODELS / "families").glob("*.toml")
READ = {name for file in TABLES for name in tomllib.loads(file.read_text())}
DECODERS = ["qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"]
TOKENS, LAYERS, DRAWS = 16, 6, 6
NOT_DECODER = ("vision", "visual", "multi_modal", "embed_tokens_extend", "audio")

# Small values for whichever of these keys a family has.
SMALL = {
    "num_hidden_layers n_layer n_layers num_layers": [LAYERS],
    "hidden_size n_embd d_model word_embed_proj_dim": [256],
    "intermediate_size n_inner ffn_dim ffn_hidden_size dff": [192, 320],
    "intermediate_size_mlp prefix_dense_intermediate_size": [288],
    "num_attention_heads n_head n_heads num_heads attention_heads": [8],
    "num_key_value_heads num_kv_heads": [2, 4, 8],
    "vocab_size vocab_size_per_layer_input": [500],
    "max_position_embeddings n_positions": [64],
    "head_dim": [32, 64],
    "rotary_dim qk_rope_head_dim": [16],
    "sliding_window window_size attention_chunk_size index_topk": [4, 8],
    "num_local_experts num_experts n_routed_experts moe_num_experts": [8],
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": [1, 2],
    "moe_intermediate_size hidden_size_per_layer_input": [32, 48],
    "shared_expert_intermediate_size shared_intermediate_size": [80],
    "moe_shared_expert_intermediate_size": [80],
    "n_group num_expert_group": [2],
    "topk_group": [1, 2],
    "kv_lora_rank qk_nope_head_dim v_head_dim index_head_dim": [32, 48],
    "q_lora_rank": [96],
    "index_n_heads linear_num_key_heads": [2, 4],
    "linear_num_value_heads linear_num_heads": [4, 8],
    "linear_key_head_dim linear_value_head_dim linear_head_dim": [16, 32],
    "mamba_n_heads mamba_num_heads": [8],
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size": [8, 16],
    "mamba_n_groups n_groups": [1, 2],
    "attn_layer_indices": [[1, 4]],
    "attention_types": [[[["global", "local"], 3]], [[["local", "local", "global"], 2]]],
}
# These are given half of the time. So is the opposite of each default that is true or false.
SOMETIMES = {
    "max_window_layers first_k_dense_replace num_dense_layers moe_layer_start_index": [0, 2],
    "n_shared_experts num_shared_experts moe_num_shared_experts num_kv_shared_layers": [1, 2],
    "sliding_window_pattern global_attn_every_n_layers no_rope_layer_interval": [2, 3],
    "decoder_sparse_step moe_layer_interval interleave_moe_layer_step": [2],
    "mlp_only_layers": [[], [3]],
    "moe_layer_end_index": [4],
    "moe_latent_size": [64],
    "num_ln_in_parallel_attn": [1, 2],
    "mlp_layer_types": [["sparse", "dense", "sparse"] * 2],
}
NEVER = ("use_cache", "return_dict", "is_", "output_", "add_cross", "use_mamba_k", "use_bidirect")


def nested(kind, random):
    """What a family needs beyond small values under its own top-level keys."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    sections = {"rope_parameters": rope}
    return {
        "dbrx": {
            "attn_config": {"kv_n_heads": random.choice([2, 4]), "rope_theta": 1e4, "clip_qkv": 8},
            "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 8, "moe_top_k": 2},
            "tie_word_embeddings": False,
        },
        "dots1": {"n_shared_experts": 2},
        "ernie4_5_moe": {"use_bias": False},
        "glm_moe_dsa": {"mlp_bias": False, "index_topk_freq": random.choice([1, 2, 4])},
        "minimax": {"sliding_window": None},
        "qwen2_vl_text": sections,
        "qwen2_5_vl_text": sections,
        "mamba2": {"head_dim": 64},
        "helium": {"head_dim": 32},
        "gemma4_text": {"global_head_dim": 96, "num_global_key_value_heads": 1},
        "gemma4_unified_text": {"num_global_key_value_heads": 1},
    }.get(kind, {})


def drawn(kind, defaults, random):
    keys = {"model_type": kind, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    for table, share in ((SMALL, 1), (SOMETIMES, 0.5)):
        for names, values in table.items():
            found = [name for name in names.split() if name in defaults]
            keys |= {name: random.choice(values) for name in found if random.random() < share}
    if "kv_lora_rank" in keys:  # latent attention has no grouped queries, and sets its head_dim
        keys["num_key_value_heads"] = keys["num_attention_heads"]
        keys.pop("head_dim", None)
    elif "head_dim" not in defaults and random.random() < 0.3:
        keys["head_dim"] = 64  # many read it without declaring it
    for name, value in defaults.items():
        if isinstance(value, bool) and not name.startswith(NEVER) and random.random() < 0.4:
            keys[name] = not value
    if defaults.get("layer_types") and random.random() < 0.5:
        others = sorted(set(defaults["layer_types"]) - {"full_attention"})
        if others and others != ["indexed_attention"]:
            keys["layer_types"] = [others[0], "full_attention", others[-1]] * 2
    return keys | nested(kind, random)


def parsed(given):
    keys = copy.deepcopy(given)
    if given["model_type"] in DECODERS:  # their wrappers' default
        keys.setdefault("tie_word_embeddings", False)
    return hf.AutoConfig.for_model(keys.pop("model_type"), **keys)


def build(config, **options):
    if config.model_type not in DECODERS:
        return hf.AutoModelForCausalLM.from_config(config, **options)
    model = hf.AutoModel.from_config(config, **options)  # the head belongs to the wrapper
    model.head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    if getattr(config, "tie_word_embeddings", False):
        model.head.weight = model.embed_tokens.weight
    return model


def parameters(model):
    weights = model.named_parameters()
    return sum(w.numel() for name, w in weights if not any(n in name for n in NOT_DECODER))


def default_row(kind):
    row = {"name": f"{kind}, defaults", "config": {"model_type": kind}}
    try:
        config = parsed(row["config"])
        with torch.device("meta"):
            row["parameters"] = parameters(build(config))
        return row | {"saved": json.loads(config.to_json_string())}
    except Exception:  # transformers cannot build it
        return row | {"parameters": None}


def run(given):
    """The forward FLOPs of the projections, and the most keys that a query sees in each layer."""
    config = parsed(given)
    model = build(config, attn_implementation="eager", experts_implementation="eager")
    model.eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        output = model(torch.arange(3, 3 + TOKENS)[None], output_attentions=True, use_cache=False)
        if hasattr(model, "head"):
            model.head(output[0])
    counts = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    scores = [each for each in getattr(output, "attentions", None) or () if each is not None]
    return {
        "parameters": parameters(model),
        "flops": counts.get("aten.mm", 0) + counts.get("aten.addmm", 0),
        "batched_flops": counts.get("aten.bmm", 0),
        "reach": [int((s > 0).sum(-1).max()) for s in scores if s.shape[-2:] == (TOKENS, TOKENS)],
    }


def preset_rows():
    for name, given in json.loads((MODELS / "presets.json").read_text()).items():
        with torch.device("meta"):
            count = parameters(build(parsed(given).get_text_config()))
        yield {"name": f"presets, {name}", "parameters": count}


def rows(kind):
    if kind == "presets":
        yield from preset_rows()
        return
    yield default_row(kind)
    if kind.removesuffix("_text") not in READ or (f"{kind}_text" in CAUSAL):
        return
    defaults, left = parsed({"model_type": kind}).to_dict(), DRAWS
    for seed in range(4 * DRAWS if "text_config" not in defaults else 0):
        given = drawn(kind, defaults, Random(f"{kind} {seed}"))
        try:
            yield {"name": f"{kind}, draw {seed}", "config": given} | run(given)
        except Exception as error:  # transformers refuses it
            print(kind, seed, repr(error)[:100], file=sys.stderr)
        else:
            if not (left := left - 1):
                return


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    kinds, kept = sys.argv[1:] or [*CAUSAL, *DECODERS, "presets"], []
    if sys.argv[1:]:
        with gzip.open(TARGET) as lines:
            kept = [r for r in map(json.loads, lines) if r["name"].split(",")[0] not in kinds]
    found = sorted(kept + [row for kind in kinds for row in rows(kind)], key=lambda r: r["name"])
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in found)
    TARGET.write_bytes(gzip.compress(text.encode(), mtime=0))
