"""The tree of modules in a saved config, as the settings that a recipe would have given.

The JSON names no classes, so a class is told by its fields, or is unknown.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from simulator.importers.torchtitan.settings import TYPE, Unknown

_PLAIN_LINEAR = {"in_features", "out_features", "num_linears", "group_size", "bias", "param_init"}
_PLAIN_LINEAR |= {"sharding_config", "inplace_wgrad_accum", "backward_mode", "rank", "alpha"}
_LAYER = {"attention", "feed_forward", "attention_norm", "ffn_norm", "param_init"}
_LAYER |= {"sharding_config"}


def settings_of_model(model: Mapping[str, Any]) -> dict[str, Any]:
    """The tables `model` and `transforms`. The model has a `shape`, in place of a flavor."""
    try:
        shape = _shape(model)
        transforms = list(_transforms(model["layers"]))
        linears = [table for _, table in _linears(model["layers"], "")]
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        why = "its layers are not those of llama3, qwen3, deepseek_v3 or gpt_oss"
        return {"model": {"shape": Unknown(why)}}
    found = {"shape": [*shape.items()], "local_compile_regions": model.get("local_compile_regions")}
    if others := {name for table in linears for name in table} - _PLAIN_LINEAR:
        found["converters"] = Unknown(f"its linear layers have {min(others)[:60]}, but no class")
    return {"model": found, "transforms": transforms}


def _shape(model: Mapping[str, Any]) -> dict[str, Any]:
    layers = model["layers"]
    if any(layer.keys() - _LAYER for layer in layers):
        raise LookupError
    mlps = [layer["feed_forward"] for layer in layers]
    dense = [number for number, mlp in enumerate(mlps) if "router" not in mlp]
    shape = {
        "layers": len(layers),
        "hidden": model["dim"],
        "vocab": model["vocab_size"],
        "gated_mlp": True,
        "tied_embeddings": model.get("enable_weight_tying"),
        "mtp_layers": len(model.get("mtp_layers") or ()),
        **_same([_attention(layer["attention"]) for layer in layers]),
        **_same([{"ffn_hidden": mlps[number]["w2"]["in_features"]} for number in dense]),
        **_same([_experts(mlp) for mlp in mlps if "router" in mlp]),
        "dense_layers": dense if len(dense) < len(layers) else None,
    }
    windows = [layer["attention"].get("sliding_window_size") for layer in layers]
    if any(windows):
        shape |= _same([{"sliding_window": window} for window in windows if window])
        shape["full_attention_layers"] = [n for n, window in enumerate(windows) if not window]
    return {key: value for key, value in shape.items() if value}


def _same(tables: list[dict[str, Any]]) -> dict[str, Any]:
    if any(table != tables[0] for table in tables):
        raise ValueError
    return tables[0] if tables else {}


def _attention(table: Mapping[str, Any]) -> dict[str, Any]:
    if "kv_lora_rank" in table:
        names = {"q_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "v_dim": "v_head_dim"}
        names |= {"nope_dim": "qk_nope_head_dim", "rope_dim": "qk_rope_head_dim"}
        mla = {ours: table[theirs] for ours, theirs in names.items()}
        return {
            "heads": table["n_heads"],
            "head_dim": mla["nope_dim"] + mla["rope_dim"],
            "mla": mla,
        }
    qkv = table["qkv_linear"]
    return {
        "heads": qkv["n_heads"],
        "kv_heads": qkv["n_kv_heads"],
        "head_dim": qkv["head_dim"],
        "qkv_bias": qkv["wqkv"]["bias"],
        "output_bias": table["wo"]["bias"],
        "qk_norm": bool(table.get("qk_norm")),
        "attention_sinks": "sinks" in (table.get("param_init") or {}),
    }


def _experts(table: Mapping[str, Any]) -> dict[str, Any]:
    router, width = table["router"], table["routed_experts"]["w2"]["in_features"]
    shared = table["shared_experts"]["w2"]["in_features"] if table["shared_experts"] else 0
    groups = router.get("num_expert_groups")
    return {
        "experts": table["num_experts"],
        "top_k": router["top_k"],
        "expert_ffn_hidden": width,
        "mlp_bias": router["gate"]["bias"],
        "shared_experts": 1 if shared % width else shared // width,
        "shared_expert_ffn_hidden": shared if shared % width else None,
        "routing": groups and {"groups": groups, "max_groups": router["num_limited_groups"]},
    }


def _linears(value: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and "in_features" in value:
        yield name, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _linears(item, str(key))


def _transforms(layers: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    linears = list(_linears(layers, ""))
    if ranks := {name: table["rank"] for name, table in linears if "rank" in table}:
        yield {TYPE: "LoRATransform", "rank": max(ranks.values()), "target_modules": [*ranks]}
    # Asynchronous tp is the one transform that turns this off.
    if any(name == "wo" and not table.get("inplace_wgrad_accum") for name, table in linears):
        yield {TYPE: "AsyncTensorParallelTransform"}
    dispatcher = layers[-1]["feed_forward"].get("routed_experts", {}).get("token_dispatcher", {})
    if "num_max_tokens_per_rank" in dispatcher:
        capacity = "non_blocking_capacity_factor"
        yield {
            TYPE: "TokenDispatcherTransform",
            "dispatcher": f"{'Hybrid' if capacity in dispatcher else 'Deep'}EPTokenDispatcher",
            "kwargs": {capacity: dispatcher.get(capacity)},
        }
