"""torchtitan's models and flavors as `model` keys. A recording checks their parameter counts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

OWN_MODULE = "clustersim_model"  # in which an export builds a model that has no flavor
MLA_NAMES = {"q_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "v_dim": "v_head_dim"}
MLA_NAMES |= {"nope_dim": "qk_nope_head_dim", "rope_dim": "qk_rope_head_dim"}


class Flavor(NamedTuple):
    """A preset with any changes, and the longest context that 0.5.0 builds it for."""

    keys: Mapping[str, Any]
    longest: int  # 0 if only 0.2.2 has it


def _like(preset: str, longest: int, **changes: Any) -> Flavor:
    unasked = {"mtp_layers": 0} if preset == "deepseek-v3" else {}  # a recipe must ask for them
    return Flavor({"preset": preset, **unasked, **changes}, longest)


_TINY = {"hidden": 256, "vocab": 2048}
_TINY_LLAMA = {**_TINY, "layers": 6, "heads": 16, "kv_heads": 16, "head_dim": 16, "ffn_hidden": 768}
_TINY_QWEN = {**_TINY, "layers": 8, "heads": 16, "kv_heads": 8, "ffn_hidden": 3072}
_V2 = {"vocab": 102400, "dense_layers": 1, "shared_experts": 2, "top_k": 6}
_V2_LITE = {**_V2, "heads": 16, "kv_heads": 16, "mla": {"q_rank": 0}}
_V2_LITE |= {"routing": {"groups": 1, "max_groups": 1}}

FLAVORS: Mapping[str, Mapping[str, Flavor]] = {
    "llama3": {
        "debugmodel": _like("llama3.1-8b", 131072, **_TINY_LLAMA),
        **{f"{n}B": _like(f"llama3.2-{n}b", 131072) for n in (1, 3)},
        **{f"{n}B": _like(f"llama3.1-{n}b", 131072) for n in (8, 70, 405)},
    },
    "llama4": {"17bx16e": _like("llama4-scout", 0), "17bx128e": _like("llama4-maverick", 0)},
    "qwen3": {
        "debugmodel": _like("qwen3-0.6b", 4096, **_TINY_QWEN),
        "debugmodel_moe": _like("qwen3-30b-a3b", 4096, **_TINY_QWEN, experts=64),
        **{
            size: _like(f"qwen3-{size.lower()}", 40960)
            for size in ("0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B")
        },
    },
    "deepseek_v3": {
        "debugmodel": _like(
            "deepseek-v3", 16384, **_V2_LITE | _TINY | {"top_k": 3},
            layers=6, ffn_hidden=1024, experts=8, expert_ffn_hidden=256,
        ),
        "16B": _like(
            "deepseek-v3", 16384, **_V2_LITE,
            layers=27, hidden=2048, ffn_hidden=10944, experts=64, expert_ffn_hidden=1408,
        ),
        "236B": _like(
            "deepseek-v3", 16384, **_V2, routing={"max_groups": 3},
            layers=60, hidden=5120, ffn_hidden=12288, experts=160, expert_ffn_hidden=1536,
        ),
        "671B": _like("deepseek-v3", 16384),
    },
    "gpt_oss": {
        "debugmodel": _like(
            "gpt-oss-20b", 131072, **_TINY, layers=4, experts=8, full_attention_layers=[1, 3]
        ),
        **{f"{n}b": _like(f"gpt-oss-{n}b", 131072) for n in (20, 120)},
    },
}  # fmt: skip
