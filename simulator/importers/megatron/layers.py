"""The kinds of layer that Megatron-LM's flags ask for, where they are not all a transformer's."""

from collections.abc import Sequence
from typing import TypeVar

from schedules.layers.backbone import MAX_LAYERS
from simulator.importers.draft import Draft, missing
from simulator.importers.flags import Flags

T = TypeVar("T")

SYMBOLS = {"mamba": "M", "deltanet": "G", "attention": "*", "mla": "+", "dsa": "D"}
SYMBOLS |= {"mlp": "-", "experts": "E"}
# For each table of a scenario's model: its keys, with their flags and Megatron's defaults.
SIZES: dict[str, dict[str, tuple[str, int | None]]] = {
    "mla": {
        "q_rank": ("q-lora-rank", 0),
        "kv_rank": ("kv-lora-rank", 32),
        "nope_dim": ("qk-head-dim", 128),
        "rope_dim": ("qk-pos-emb-head-dim", 64),
        "v_dim": ("v-head-dim", 128),
    },
    "dsa": {
        "heads": ("dsa-indexer-n-heads", None),
        "head_dim": ("dsa-indexer-head-dim", None),
        "top_k": ("dsa-indexer-topk", None),
    },
    "mamba": {
        "head_dim": ("mamba-head-dim", 64),
        "heads": ("mamba-num-heads", None),
        "state": ("mamba-state-dim", 128),
        "groups": ("mamba-num-groups", 8),
    },
    "deltanet": {
        "key_heads": ("linear-num-key-heads", 16),
        "value_heads": ("linear-num-value-heads", 32),
        "key_dim": ("linear-key-head-dim", 128),
        "value_dim": ("linear-value-head-dim", 128),
        "conv_kernel": ("linear-conv-kernel-dim", 4),
    },
}
_KINDS = {symbol: name for name, symbol in SYMBOLS.items()}
_PATTERNS = ("hybrid-layer-pattern", "hybrid-override-pattern")
_RATIOS = ("hybrid-attention-ratio", "hybrid-mlp-ratio")
_DELTANET = ("gated_delta_net", "gdn")
# Flags that make another architecture, which no key describes.
_OTHER_LAYERS = ["heterogeneous-layers-config-path", "heterogeneous-layers-config-encoded-json"]
_OTHER_LAYERS += ["linear-attention-type", "decoder-num-layers"]


def repeating_unit(items: Sequence[T]) -> Sequence[T]:
    """The shortest start of a sequence that gives all of it when it is repeated."""
    sizes = (size for size in range(1, len(items) + 1) if len(items) % size == 0)
    return next((items[:size] for size in sizes if items[size:] == items[:-size]), items)


def hybrid_stages(flags: Flags) -> list[str]:
    """The letters of each stage of a hybrid's pattern, or nothing if there is no pattern."""
    main = _pattern(flags)[0]
    return main.split("|") if main else []


def hybrid_mtp_layers(draft: Draft, flags: Flags) -> int:
    """How many MTP modules a hybrid's pattern has."""
    main, *modules = _pattern(flags)
    if modules and modules[0] != main[-1:]:
        draft.not_modelled.append(f"MTP modules {modules[0][:20]}: simulated as the last layer")
    return len(modules)


def _pattern(flags: Flags) -> list[str]:
    name = next((name for name in _PATTERNS if name in flags.given), _PATTERNS[0])
    if len(text := flags.text(name).strip("'\"")) > 2 * MAX_LAYERS:
        raise flags.refusal(name, "is too long", f"give it up to {MAX_LAYERS:,} layers")
    return text.split("/")


def attention_kind(flags: Flags) -> str:
    """The sublayer that stands where a transformer has attention."""
    if flags.text("experimental-attention-variant") == "dsa":
        return "dsa"
    return "mla" if flags.on("multi-latent-attention") else "attention"


def layer_types(draft: Draft, flags: Flags, is_hybrid_script: bool) -> list[str] | None:
    """Return `model.layer_types`, or None for a transformer. Other layers leave a gap."""
    variant = flags.text("experimental-attention-variant")
    if other := next((name for name in _OTHER_LAYERS if name in flags.given), None):
        missing(f"--{other} makes layers that are not read")
    if variant not in ("", "dsa", *_DELTANET):
        missing(f"--experimental-attention-variant {variant[:40]} is not modelled")
    if letters := "".join(hybrid_stages(flags)):
        flags.asked += [*_RATIOS, "is-hybrid-model"]
        if unknown := sorted(set(letters) - _KINDS.keys()):
            missing(f"the hybrid pattern has layers that are not modelled: {' '.join(unknown[:9])}")
        if draft.get("model.experts") and "E" not in letters:
            missing(
                "there are experts but the hybrid pattern has no E, so its letters are a fork's"
            )
        kinds = _KINDS | {"*": attention_kind(flags)}
        return [kinds[letter] for letter in repeating_unit(letters)]
    if any(flags.number(name, 0) for name in _RATIOS):
        missing("the hybrid's layers are given as ratios: the launch's log prints their pattern")
    if is_hybrid_script or flags.on("is-hybrid-model"):
        return ["mamba"]
    return _with_deltanet(draft, flags) if variant in _DELTANET else None


def _with_deltanet(draft: Draft, flags: Flags) -> list[str]:
    layers = draft.get("model.layers")
    linear = flags.pattern("linear-attention-freq", layers) or missing("no --linear-attention-freq")
    if isinstance(linear, int):
        linear = [(layer + 1) % linear != 0 for layer in range(layers)]
    dense = draft.get("model.dense_layers", 0) if draft.get("model.experts") else layers
    dense = set(range(dense) if isinstance(dense, int) else dense)
    draft.values.pop("model.dense_layers", None)  # the types say it
    attention = attention_kind(flags)
    types = [
        f"{'deltanet' if is_linear else attention}+{'mlp' if layer in dense else 'experts'}"
        for layer, is_linear in enumerate(linear)
    ]
    return list(repeating_unit(types))
