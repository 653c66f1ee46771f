"""A model as torchtitan builds it: one of its flavors, or a config made with its own builders."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from schedules.models.model import Model
from simulator.errors import ScenarioError
from simulator.importers.draft import leaves
from simulator.importers.torchtitan.flavors import FLAVORS, MLA_NAMES
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import validated

Shape = dict[str, Any]  # the model's keys that are set and matter, by dotted name
_ALWAYS = {"gated_mlp": True, "norm": "rmsnorm", "rotary": True}
_SIZES = {"layers", "hidden", "vocab", "heads", "kv_heads", "head_dim", "ffn_hidden", "experts"}
_SIZES |= {"top_k", "expert_ffn_hidden", "routing.groups", "routing.max_groups"}
_GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "sliding_window": 128}
_GPT_OSS |= dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "attention_sinks"), True)
_MODULE = '''\
"""This model's sizes. Its RoPE base, norm epsilon, router and init are {family} {flavor}'s."""

from dataclasses import replace

from torchtitan.models.common import attention, config_utils
from torchtitan.models.{family} import flavors


def build_model_config(*, seq_len, parallelism, attn_backend="varlen", **options):
    build, _ = flavors.MODEL_FLAVORS["{flavor}"]
    like = build(attn_backend, seq_len=seq_len, parallelism=parallelism, **options)
    sp, ep = parallelism.enable_sequence_parallel, parallelism.expert_parallel_degree > 1
    rope = replace(like.layers[0].attention.rope, dim={rotated})
    common = dict(n_layers={layers}, dim={hidden}, rope=rope)
    common |= dict(attn_backend=attn_backend, enable_sp=sp)
{body}
    return replace(
        like,
        dim={hidden},
        vocab_size={vocab},
        layers=layers,
        tok_embeddings=replace(like.tok_embeddings, num_embeddings={vocab}, embedding_dim={hidden}),
        norm=replace(like.norm, normalized_shape={hidden}),
        lm_head=replace(like.lm_head, in_features={hidden}, out_features={vocab}),
    )
'''


class Built(NamedTuple):
    """Where a recipe gets its model from."""

    family: str
    flavor: str
    layers: int | None = None  # how many of the flavor's it keeps, if not all
    module: str = ""  # the Python that resizes the flavor, if its own shape is another


def built_by_torchtitan(model: Model, seq_len: int) -> Built | None:
    """How torchtitan can build this model, if its classes can."""
    wanted, found = _shape(model, model.layers), []
    for family, flavors in FLAVORS.items():
        for name, flavor in flavors.items():
            with suppress(ScenarioError):
                own = resolve_model(validated(schema.Model, dict(flavor.keys)), Source(), [])
                has_mtp = family == "deepseek_v3" or not model.mtp_layers
                if has_mtp and own.layers >= model.layers and _shape(own, model.layers) == wanted:
                    found += [(own.layers, family, name, flavor.longest)] * bool(flavor.longest)
    for layers, family, name, longest in sorted(found):
        if seq_len <= longest:
            return Built(family, name, model.layers if layers > model.layers else None)
    return _resized(wanted, model.mtp_layers)


def _shape(model: Model, layers: int) -> Shape:
    keys: Shape = dict(leaves(model.keys, "")) | {"layers": layers}
    for name in ("dense_layers", "full_attention_layers"):
        keys[name] = [layer for layer in keys.get(name, ()) if layer < layers]
    idle = {"mtp_layers", "routing.skew", "routing.spread"}
    idle |= set() if model.uses("mlp") else {"ffn_hidden"}
    return {key: value for key, value in keys.items() if key not in idle and value}


def _resized(shape: Shape, mtp_layers: int) -> Built | None:
    """Each family's builders take some keys beside the sizes, and fix the values of others."""

    def fits(free: set[str], fixed: Shape) -> bool:
        needed = {key: value for key, value in (_ALWAYS | fixed).items() if value}
        return needed.items() <= shape.items() and shape.keys() <= _SIZES | free | needed.keys()

    layers, dense = shape["layers"], shape.get("dense_layers", [])
    is_plain = not mtp_layers and shape.get("routing.max_groups") == shape.get("routing.groups")
    mixed, rotated = {"dense_layers", "shared_experts"}, shape.get("head_dim")
    latent = {"shared_experts", *(f"mla.{key}" for key in MLA_NAMES)}
    if {"mla.kv_rank", "shared_experts"} <= shape.keys():
        if not fits(latent, {"dense_layers": list(range(len(dense)))}):
            return None
        family, flavor, body, rotated = "deepseek_v3", "671B", _deepseek, shape["mla.rope_dim"]
    elif is_plain and fits(set(), _GPT_OSS | {"full_attention_layers": [*range(1, layers, 2)]}):
        family, flavor, body = "gpt_oss", "20b", _gpt_oss
    elif is_plain and fits(
        {"tied_embeddings", "qk_norm", "qkv_bias", "sliding_window"} | mixed, {}
    ):
        family, flavor, body = "qwen3", "0.6B" if "tied_embeddings" in shape else "8B", _qwen
    else:
        return None
    lines = "\n".join(f"    {line}" for text in body(shape) for line in text.split("\n"))
    sizes = {key: shape[key] for key in ("layers", "hidden", "vocab")}
    module = _MODULE.format(family=family, flavor=flavor, rotated=rotated, body=lines, **sizes)
    return Built(family, flavor, None, module)


def call(name: str, arguments: dict[str, Any], depth: int = 0) -> str:
    """A call with an argument on each line. The values are Python already, and None is left out."""
    pad = "    " * depth
    lines = [f"{pad}    {key}={value},\n" for key, value in arguments.items() if value is not None]
    return f"{name}(\n{''.join(lines)}{pad})"


def _layers(builder: str, arguments: dict[str, Any]) -> str:
    return (
        call(f"flavors._build_{builder}_layers", arguments).removesuffix(")") + "    **common,\n)"
    )


def _qwen(shape: Shape) -> Iterator[str]:
    """Without its norms of queries and keys, Qwen3's layer is Llama's, or Mixtral's."""
    heads = {f"n_{key}": shape[key] for key in ("heads", "kv_heads")}
    heads["head_dim"] = shape["head_dim"]
    dense = _layers("qwen3", heads | {"hidden_dim": shape.get("ffn_hidden")})
    if "experts" not in shape:
        yield f"layers = {dense}"
    else:
        width = shape["expert_ffn_hidden"]
        experts = {"moe_hidden_dim": width, "num_experts": shape["experts"]}
        experts |= {"top_k": shape["top_k"], "enable_ep": "ep"}
        yield f"layers = {_layers('qwen3_moe', heads | experts)}"
        if count := shape.get("shared_experts"):
            shared = {"dim": shape["hidden"], "hidden_dim": count * width, "enable_sp": "sp"}
            shared |= dict.fromkeys(("w13_param_init", "w2_param_init"), "flavors._LINEAR_INIT")
            made = call("config_utils.make_shared_expert_ffn_config", shared, 1)
            yield f"for layer in layers:\n    layer.feed_forward.shared_experts = {made}"
        if numbers := shape.get("dense_layers"):
            yield f"dense = {dense}\nfor number in {numbers}:\n    layers[number] = dense[number]"
    changes = ["qk_norm = None"] * ("qk_norm" not in shape)
    changes += ["qkv_linear.wqkv.bias = True"] * ("qkv_bias" in shape)
    if window := shape.get("sliding_window"):
        yield 'kind = attention.SlidingWindowFlexInnerAttention if attn_backend == "flex" else ('
        yield "    attention.SlidingWindowVarlenInnerAttention\n)"
        yield "sharding = layers[0].attention.inner_attention.sharding_config"
        changes += [
            f"inner_attention = kind.Config(sliding_window_size={window}, sharding_config=sharding)"
        ]
    if changes:
        yield "for layer in layers:"
        yield from (f"    layer.attention.{each}" for each in changes)


def _deepseek(shape: Shape) -> Iterator[str]:
    is_limited = shape["routing.max_groups"] < shape["routing.groups"]
    arguments = {
        "n_dense_layers": len(shape.get("dense_layers", ())),
        "n_heads": shape["heads"],
        **{theirs: shape.get(f"mla.{ours}", 0) for ours, theirs in MLA_NAMES.items()},
        "mscale": 1.0,
        "dense_hidden_dim": shape.get("ffn_hidden", 0),
        "moe_hidden_dim": shape["expert_ffn_hidden"],
        "num_experts": shape["experts"],
        "num_shared_experts": shape["shared_experts"],
        "router_top_k": shape["top_k"],
        "router_num_expert_groups": shape["routing.groups"] if is_limited else None,
        "router_num_limited_groups": shape["routing.max_groups"] if is_limited else None,
        **{f"router_{n}": f"router.{n}" for n in ("score_func", "route_scale", "route_norm")},
        "aux_loss_coeff": "router.aux_loss.coeff",
        "enable_ep": "ep",
    }
    yield "router = like.layers[-1].feed_forward.router"
    yield f"layers = {_layers('dsv3', arguments)}"
    modules = {"dim": shape["hidden"], "num_mtp_layers": "len(like.mtp_layers)", "enable_sp": "sp"}
    modules["inner_cfg"] = "layers[-1]"
    yield f"like.mtp_layers = {call('flavors._build_mtp_layers', modules)}"


def _gpt_oss(shape: Shape) -> Iterator[str]:
    arguments = {"hidden_dim": shape["expert_ffn_hidden"], "num_experts": shape["experts"]}
    arguments |= {"top_k": shape["top_k"], "load_balance_coeff": "None", "enable_ep": "ep"}
    yield f"layers = {_layers('gptoss', arguments)}"
