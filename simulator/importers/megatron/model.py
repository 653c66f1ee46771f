"""The `model` keys that Megatron-LM's flags imply, spelt out because its defaults are not ours."""

import re
from collections.abc import Callable
from typing import Any

from schedules.models.model import MAX_LAYERS
from simulator.importers.draft import Draft, missing
from simulator.importers.flags import Flags

Put = Callable[[str, Callable[[], Any]], None]

_TOKENIZERS = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000, "Llama3Tokenizer": 128256}
_NORMS = {"layernorm": "layernorm", "rmsnorm": "rmsnorm"}
_MLA = {
    "q_rank": ("q-lora-rank", 0),
    "kv_rank": ("kv-lora-rank", 32),
    "nope_dim": ("qk-head-dim", 128),
    "rope_dim": ("qk-pos-emb-head-dim", 64),
    "v_dim": ("v-head-dim", 128),
}


def put_model(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the draft's `model` keys from Megatron-LM's flags and defaults."""

    def biased() -> bool:
        return not flags.on("disable-bias-linear")

    def kv_heads() -> Any:
        grouped = flags.on("group-query-attention")
        return flags.whole("num-query-groups", 1) if grouped else draft.get("model.heads")

    def learned_positions() -> int | None:
        learned = _positions(flags) == "learned_absolute" and not flags.on("no-position-embedding")
        return flags.whole("max-position-embeddings") if learned else None

    put("model.layers", lambda: _layers(flags))
    put("model.hidden", lambda: flags.whole("hidden-size"))
    put("model.heads", lambda: flags.whole("num-attention-heads"))
    put("model.kv_heads", kv_heads)
    put("model.head_dim", lambda: flags.whole("kv-channels", 0) or None)
    put("model.gated_mlp", lambda: flags.on("swiglu", "quick-geglu"))
    put("model.ffn_hidden", lambda: flags.whole("ffn-hidden-size", 0) or _mlp_width(draft, flags))
    put("model.vocab", lambda: _vocabulary(draft, flags))
    put("model.tied_embeddings", lambda: not flags.on("untie-embeddings-and-output-weights"))
    put("model.qkv_bias", lambda: flags.on("add-qkv-bias") or biased())
    put("model.output_bias", biased)
    put("model.mlp_bias", biased)
    put("model.norm", lambda: flags.choice("normalization", "layernorm", _NORMS))
    latent = "multi-latent-attention" in flags.given  # whose latents are always normed
    put("model.qk_norm", lambda: (flags.on("qk-layernorm") and not latent) or None)
    put("model.attention_sinks", lambda: flags.text("softmax-type") == "learnable" or None)
    put("model.rotary", lambda: _positions(flags) in ("rope", "yarn", "mrope"))
    put("model.learned_positions", learned_positions)
    put("model.sliding_window", lambda: _window(flags))
    put("model.full_attention_layers", lambda: _full_attention(draft, flags))
    put("model.mtp_layers", lambda: flags.whole("mtp-num-layers", 0, least=0) or None)
    if latent:
        for key, (name, default) in _MLA.items():
            put(f"model.mla.{key}", _latent(flags, name, default))
    put("model.experts", lambda: flags.whole("num-experts", 0, least=0) or None)
    if "model.experts" in draft.values:
        _put_experts(put, draft, flags)


def _latent(flags: Flags, name: str, default: int) -> Callable[[], int | None]:
    return lambda: flags.whole(name, default, 0) if flags.on("multi-latent-attention") else None


def _layers(flags: Flags) -> int:
    name = "encoder-num-layers" if "encoder-num-layers" in flags.given else "num-layers"
    if (layers := flags.whole(name)) > MAX_LAYERS:
        raise flags.refusal(name, f"{layers} is too large", f"make it at most {MAX_LAYERS:,}")
    return layers


def _positions(flags: Flags) -> str:
    if flags.on("use-rotary-position-embeddings"):
        return "rope"
    return flags.text("position-embedding-type", "learned_absolute").lower()


def _mlp_width(draft: Draft, flags: Flags) -> int:
    hidden: int = draft.get("model.hidden")
    return 8 * hidden // 3 // 64 * 64 if flags.on("swiglu") else 4 * hidden


def _vocabulary(draft: Draft, flags: Flags) -> int:
    """The vocabulary's size, padded as Megatron allocates it."""
    if padded := flags.whole("padded-vocab-size", 0):
        return padded
    if not (size := flags.whole("vocab-size", 0)):
        flags.asked.append("merge-file")
        tokenizer = flags.text("tokenizer-type", "GPT2BPETokenizer" * ("merge-file" in flags.given))
        size = _TOKENIZERS.get(tokenizer) or missing("the tokenizer's size: no --vocab-size")
        draft.assumed.append(f"{tokenizer} has its usual {size:,} tokens")
    unit: int = flags.whole("make-vocab-size-divisible-by", 128) * draft.get("parallel.tp")
    if size % unit:
        draft.assumed.append(f"model.vocab is {size:,} padded to a multiple of {unit:,}")
    return -(-size // unit) * unit


def _window(flags: Flags) -> int | None:
    found = re.match(r"[(\[ ]*+([0-9]{1,9})", flags.text("window-size"))
    return int(found[1]) if found else None


def _full_attention(draft: Draft, flags: Flags) -> list[int] | None:
    if "window-attn-skip-freq" not in flags.given:
        return None
    layers = draft.get("model.layers")
    pattern = flags.pattern("window-attn-skip-freq", layers) or layers + 1
    if isinstance(pattern, int):
        return list(range(pattern - 1, layers, pattern))
    return [layer for layer, windowed in enumerate(pattern) if not windowed]


def _put_experts(put: Put, draft: Draft, flags: Flags) -> None:
    def shared() -> int | None:
        if not (width := flags.whole("moe-shared-expert-intermediate-size", 0, least=0)):
            return None
        each: int = draft.get("model.expert_ffn_hidden") or width
        count = max(1, round(width / each))
        if width % each:
            draft.assumed.append(f"the shared expert is {count * each} wide, not {width}")
        return count

    def dense() -> int | list[int] | None:
        if "moe-layer-freq" not in flags.given:
            return None
        layers = draft.get("model.layers")
        pattern = flags.pattern("moe-layer-freq", layers) or 1
        if isinstance(pattern, int):
            pattern = [layer % pattern == 0 for layer in range(layers)]
        found = [layer for layer, sparse in enumerate(pattern) if not sparse]
        return len(found) if found == list(range(len(found))) else found

    put("model.top_k", lambda: flags.whole("moe-router-topk", 2))
    put(
        "model.expert_ffn_hidden",
        lambda: flags.whole("moe-ffn-hidden-size", 0) or draft.get("model.ffn_hidden"),
    )
    put("model.shared_experts", shared)
    put("model.dense_layers", dense)
    put("model.routing.groups", lambda: flags.whole("moe-router-num-groups", 0) or None)
    put("model.routing.max_groups", lambda: flags.whole("moe-router-group-topk", 0) or None)
