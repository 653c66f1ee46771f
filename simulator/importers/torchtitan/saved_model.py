"""The tree of modules in a resolved config, as the settings that a recipe would have given.

`--print-config` names each module's class. The saved JSON does not, so there a class is told by
its fields, or is unknown.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

from simulator.errors import refuse_file
from simulator.importers.torchtitan.flavors import MLA_NAMES
from simulator.importers.torchtitan.settings import TYPE, Unknown

_MODULE = {TYPE, "param_init", "sharding_config", "preserve_dtype_params"}
_PLAIN_LINEAR = _MODULE | {"in_features", "out_features", "num_linears", "group_size", "bias"}
_PLAIN_LINEAR |= {"inplace_wgrad_accum", "backward_mode", "rank", "alpha", "expert_adapter_layout"}
_LAYER = _MODULE | {"attention", "feed_forward", "attention_norm", "ffn_norm"}
_MODELS = ("Llama3Model", "Qwen3Model", "DeepSeekV3Model", "GptOssModel", None)
_CARRIED = ("max_context_length", "local_compile", "local_compile_regions")
_SPLIT = ("Ulysses", "AllGather")
_MAX_VALUES = 10**6


def unfolded(printed: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Nest the keys of `--print-config`, such as `model.layers.{0..2,5}.attention.n_heads`."""
    tree: dict[str, Any] = {}
    count = 0
    try:
        for key, value in printed.items():
            if key.endswith("__class__"):
                key = key.replace("__class__", TYPE)
                value = value.removesuffix(".Config").removeprefix("Frozen")  # by LoRA
            steps = [_steps(each) for each in re.findall(r"\{[^}]*\}|[^.]+", key)]
            if (count := count + prod(map(len, steps))) > _MAX_VALUES:
                raise ValueError
            for *tables, name in product(*steps):
                table = tree
                for each in tables:
                    table = table.setdefault(each, {})
                table[name] = value
        return dict(_with_lists(tree))
    except (ValueError, TypeError, AttributeError, RecursionError):
        cause = "has keys that --print-config would not print"
        raise refuse_file(source, cause, "print it again") from None


def _steps(name: str) -> list[str]:
    if not re.fullmatch(r"\{\d{1,4}((,|\.\.)\d{1,4}){0,999}\}", name):
        return [name]
    runs = [list(map(int, each.split(".."))) for each in name[1:-1].split(",")]
    return [str(number) for run in runs for number in range(run[0], run[-1] + 1)]


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value and value.keys() == set(map(str, range(len(value)))):
        return [_with_lists(value[str(number)]) for number in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}


def settings_of_model(model: Mapping[str, Any]) -> dict[str, Any]:
    """The tables `model` and `transforms`. The model has a `shape`, in place of a flavor."""
    found = {key: model[key] for key in _CARRIED if key in model}
    try:
        found["shape"] = [*_shape(model).items()]
        transforms = list(_transforms(model["layers"]))
        linears = [table for _, table in _linears(model["layers"], "") if TYPE not in table]
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError):
        why = Unknown("its layers are not those of llama3, qwen3, deepseek_v3 or gpt_oss")
        return {"model": found | {"shape": why}, "transforms": why}
    if others := {name for table in linears for name in table} - _PLAIN_LINEAR:
        found["converters"] = Unknown(f"its linear layers have {min(others)[:60]}, but no class")
    return {"model": found, "transforms": transforms}


def _shape(model: Mapping[str, Any]) -> dict[str, Any]:
    layers = model["layers"]
    is_other = model.get(TYPE) not in _MODELS or model.get("vision_encoder")
    if is_other or any(layer.keys() - _LAYER for layer in layers):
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
    windows = [layer["attention"]["inner_attention"].get("sliding_window_size") for layer in layers]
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
        mla = {ours: table[theirs] for ours, theirs in MLA_NAMES.items()}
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
    classes = {name: table.get(TYPE, "") for name, table in linears if name != "gate"}
    kinds = {(table.get(TYPE, ""), "group_size" in table) for _, table in linears}
    for precision, part in product(("MXFP8", "NVFP4"), ("", "Grouped")):
        if any(precision in kind and is_grouped == bool(part) for kind, is_grouped in kinds):
            others = [name for name, kind in classes.items() if not re.search("FP[48]", kind)]
            yield {TYPE: f"{precision}{part}LinearTransform", "leaves_out": others}
    # Without its class, asynchronous tp shows only in that it turns this off.
    out = layers[0]["attention"]["wo"]
    if "Async" in out.get(TYPE, "" if out.get("inplace_wgrad_accum") else "Async"):
        yield {TYPE: "AsyncTensorParallelTransform"}
    if (kernel := layers[0]["attention"]["inner_attention"].get(TYPE, "")).startswith(_SPLIT):
        yield {TYPE: "ContextParallelTransform", "kernel": kernel}
    dispatcher = layers[-1]["feed_forward"].get("routed_experts", {}).get("token_dispatcher", {})
    if "num_max_tokens_per_rank" in dispatcher:
        capacity = "non_blocking_capacity_factor"
        yield {
            TYPE: "TokenDispatcherTransform",
            "dispatcher": f"{'Hybrid' if capacity in dispatcher else 'Deep'}EPTokenDispatcher",
            "kwargs": {capacity: dispatcher.get(capacity)},
        }
