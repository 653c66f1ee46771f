"""The `model` keys that Megatron-LM's flags imply, spelt out because its defaults are not ours."""

import re
from functools import partial
from typing import Any

from schedules.layers.backbone import MAX_LAYERS
from simulator.importers.draft import Draft, Put, missing
from simulator.importers.flags import Flags
from simulator.importers.megatron import layers as kinds

_TOKENIZERS = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000, "Llama3Tokenizer": 128256}
_NORMS = {"layernorm": "layernorm", "rmsnorm": "rmsnorm"}


def put_model(put: Put, draft: Draft, flags: Flags, entry_script: str) -> None:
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
    # Latent attention's latents are always normed.
    put("model.qk_norm", lambda: (flags.on("qk-layernorm") and not _is_latent(flags)) or None)
    put("model.attention_gate", lambda: flags.on("attention-output-gate") or None)
    put("model.attention_sinks", lambda: flags.text("softmax-type") == "learnable" or None)
    put("model.rotary", lambda: _positions(flags) in ("rope", "yarn", "mrope"))
    put("model.learned_positions", learned_positions)
    put("model.sliding_window", lambda: _window(flags))
    put("model.full_attention_layers", lambda: _full_attention(draft, flags))
    put("model.mtp_layers", lambda: mtp_layers(draft, flags))
    put("model.experts", lambda: _experts(flags))
    if "model.experts" in draft.values:
        _put_experts(put, draft, flags)
    is_hybrid = entry_script in ("pretrain_mamba.py", "pretrain_hybrid.py")
    put("model.layer_types", lambda: kinds.layer_types(draft, flags, is_hybrid))
    _put_tables(put, draft, flags)


def mtp_layers(draft: Draft, flags: Flags) -> int | None:
    """Return the number of multi-token prediction modules, or None for none."""
    given = flags.whole("mtp-num-layers", 0, least=0)
    return kinds.hybrid_mtp_layers(draft, flags) or given or None


def _is_latent(flags: Flags) -> bool:
    letters = "".join(kinds.hybrid_stages(flags))
    return kinds.attention_kind(flags) != "attention" or "+" in letters or "D" in letters


def _experts(flags: Flags) -> int | None:
    if len(set(flags.given.get("num-experts", ()))) > 1:
        missing("--num-experts differs between layers, which is not modelled")
    return flags.whole("num-experts", 0, least=0) or None


def _put_tables(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the sizes of each kind of sublayer that has a table of its own."""
    used = set("+".join(draft.values.get("model.layer_types", ())).split("+"))

    def size(table: str, name: str, default: int | None) -> int | None:
        is_latent = table == "mla" and _is_latent(flags)
        if not (table in used or is_latent or kinds.attention_kind(flags) == table):
            return None
        if name == "mamba-num-heads" and name not in flags.given:  # it is twice the model's width
            default = 2 * draft.get("model.hidden") // draft.get("model.mamba.head_dim")
        return flags.whole(name, default, least=int(default != 0))

    for table, sizes in kinds.SIZES.items():
        if table in used | {"mla"} or any(name in flags.given for name, _ in sizes.values()):
            for key, (name, default) in sizes.items():
                put(f"model.{table}.{key}", partial(size, table, name, default))


def _layers(flags: Flags) -> int:
    if stages := kinds.hybrid_stages(flags):
        flags.asked.append("num-layers")  # which the pattern overrules
        return sum(map(len, stages))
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
    if padded := flags.whole("padded-vocab-size", 0) or flags.whole("pad-vocab-size-to", 0):
        return padded
    if not (size := flags.whole("vocab-size", 0)):
        flags.asked.append("merge-file")
        tokenizer = flags.text("tokenizer-type", "GPT2BPETokenizer" * ("merge-file" in flags.given))
        size = _TOKENIZERS.get(tokenizer) or missing("the tokenizer's size: no --vocab-size")
        draft.assumed.append(f"{tokenizer} has its usual {size:,} tokens")
    size += flags.whole("vocab-extra-ids", 0, least=0)
    if (multiple := flags.whole("make-vocab-size-divisible-by", 128)) == 1:
        return size  # the simulator pads it until tp divides it, too
    unit: int = multiple * draft.get("parallel.tp")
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
    def shared() -> tuple[int | None, int | None]:
        """Megatron has one shared MLP, which counts as several if it is a multiple of an expert."""
        width = flags.whole("moe-shared-expert-intermediate-size", 0, least=0)
        count, rest = divmod(width, draft.get("model.expert_ffn_hidden")) if width else (None, 0)
        return (1, width) if rest else (count, None)

    def dense() -> int | list[int] | None:
        if not flags.given.keys() & {"moe-layer-freq", "expert-interval"}:
            return None
        layers = draft.get("model.layers")
        pattern = flags.pattern("moe-layer-freq", layers)
        if not pattern:  # Megatron-DeepSpeed's experts end each interval, and Megatron's begin it
            interval = flags.whole("expert-interval", 1)
            pattern = [(layer + 1) % interval == 0 for layer in range(layers)]
        if isinstance(pattern, int):
            pattern = [layer % pattern == 0 for layer in range(layers)]
        found = [layer for layer, sparse in enumerate(pattern) if not sparse]
        return len(found) if found == list(range(len(found))) else found

    put("model.top_k", lambda: flags.whole("moe-router-topk", 2))
    put(
        "model.expert_ffn_hidden",
        lambda: flags.whole("moe-ffn-hidden-size", 0) or draft.get("model.ffn_hidden"),
    )
    put("model.shared_experts", lambda: shared()[0])
    put("model.shared_expert_ffn_hidden", lambda: shared()[1])
    put("model.shared_expert_gate", lambda: flags.on("moe-shared-expert-gate") or None)
    put("model.expert_latent", lambda: flags.whole("moe-latent-size", 0) or None)
    put("model.dense_layers", dense)
    put("model.routing.spread", lambda: 0 if flags.on("moe-router-force-load-balancing") else None)
    put("model.routing.groups", lambda: flags.whole("moe-router-num-groups", 0) or None)
    put("model.routing.max_groups", lambda: flags.whole("moe-router-group-topk", 0) or None)
