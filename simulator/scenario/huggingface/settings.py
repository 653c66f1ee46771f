"""What a config can say about a model, whatever name its family says it under."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from schedules.layers.backbone import MAX_LAYERS

Config = Mapping[str, Any]
Keys = dict[str, Any]


class ConfigError(ValueError):
    """A config that cannot be read. `key` is the setting or the config's key that is at fault."""

    def __init__(self, cause: str, fix: str = "", key: str = "") -> None:
        super().__init__(cause)
        self.fix, self.key = fix, key


class Setting(NamedTuple):
    """One fact about a model."""

    neutral: Any  # in a family that lacks it. Its type is the setting's; None is a list's
    names: tuple[str, ...]  # the usual one, and then those that only some families use


def _all(neutral: Any, **names: str) -> dict[str, Setting]:
    return {name: Setting(neutral, tuple(each.split())) for name, each in names.items()}


SHAPE = ("layers", "hidden", "ffn_hidden", "heads", "vocab")
SIZES = _all(
    0,
    layers="num_hidden_layers n_layer n_layers num_layers",
    hidden="hidden_size n_embd d_model dim n_embed model_dim",
    ffn_hidden="intermediate_size n_inner ffn_dim ffn_hidden_size d_ff dff mlp_hidden_size",
    heads="num_attention_heads n_head n_heads num_heads attention_heads",
    vocab="vocab_size padded_vocab_size n_vocab",
    kv_heads="num_key_value_heads num_kv_heads n_kv_heads n_head_kv kv_n_heads num_query_groups"
    " multi_query_group_num",
    head_dim="head_dim kv_channels attention_head_dim d_head",
    experts="num_local_experts num_experts n_routed_experts moe_num_experts",
    top_k="num_experts_per_tok num_experts_per_token experts_per_token moe_topk moe_top_k moe_k"
    " top_k_experts",
    expert_width="moe_intermediate_size expert_ffn_hidden_size moe_ffn_hidden_size",
    shared="n_shared_experts num_shared_experts moe_num_shared_experts num_shared_expert",
    shared_width="shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size",
)
SETTINGS: Mapping[str, Setting] = {
    **SIZES,
    **_all(
        False,
        tied="tie_word_embeddings weight_tying tie_embeddings",
        bias="attention_bias",  # on all four of attention's projections
        qkv_bias="qkv_bias use_qkv_bias add_qkv_bias",
        output_bias="attention_out_bias",
        mlp_bias="mlp_bias",
        qk_norm="use_qk_norm qk_layernorm",
        post_norms="use_post_norm",
        parallel="use_parallel_residual parallel_attn",
        multi_query="multi_query",
        mamba_bias="mamba_proj_bias",
    ),
    **_all(True, use_window="use_sliding_window", conv_bias="mamba_conv_bias"),
    **_all(
        0,
        positions="max_position_embeddings",  # of a learned table
        window="sliding_window",
        full_first="max_window_layers",  # so many first layers have no window
        period="sliding_window_pattern full_attention_interval",  # its last layer is a full one
        dense_first="first_k_dense_replace num_dense_layers",
        groups="n_group num_expert_group",
        max_groups="topk_group",
        expert_latent="moe_latent_size",
        q_rank="q_lora_rank",
        kv_rank="kv_lora_rank",
        nope_dim="qk_nope_head_dim",
        rope_dim="qk_rope_head_dim",
        v_dim="v_head_dim",
        index_heads="index_n_heads",
        index_dim="index_head_dim",
        index_top_k="index_topk",
        mamba_heads="mamba_n_heads mamba_num_heads",
        mamba_dim="mamba_d_head mamba_head_dim",
        mamba_state="mamba_d_state ssm_state_size",
        mamba_groups="mamba_n_groups",
        mamba_conv="mamba_d_conv",
        mamba_chunk="mamba_chunk_size",
        mamba_expand="mamba_expand",
        key_heads="linear_num_key_heads",
        value_heads="linear_num_value_heads",
        key_dim="linear_key_head_dim",
        value_dim="linear_value_head_dim",
        linear_conv="linear_conv_kernel_dim",
    ),
    **_all(1, sparse_step="decoder_sparse_step"),  # the last layer of so many has experts
    **_all(None, layer_types="layer_types", mlp_types="mlp_layer_types", dense="mlp_only_layers"),
}
# Whole numbers for which 0 or null means none, or that it follows from others.
_OPTIONAL = {"kv_heads", "head_dim", "window", "full_first", "dense_first", "shared", "groups"}
_OPTIONAL |= {"max_groups", "q_rank", "rope_dim", "experts", "top_k", "shared_width"}
_OPTIONAL |= {"hidden_size_per_layer_input"}


def checked(written: str, setting: str, value: Any, default: Any) -> Any:
    """A config's value, which must be of the default's type. `written` is its key there."""
    result: Any
    if isinstance(default, bool):
        wanted, is_right = "true or false", isinstance(value, bool | None)
        result = bool(value)
    elif isinstance(default, str):
        wanted, is_right, result = "text", isinstance(value, str | None), value or default
    elif default is None or isinstance(default, list):
        items = value if isinstance(value, list) else [] if value is None else [value, None]
        wanted, is_right = "a list of layers", all(isinstance(x, int | str) for x in items)
        result = default if value is None else value
    else:
        least = int(bool(default) and setting not in _OPTIONAL)
        most = MAX_LAYERS if setting == "layers" else 10**9
        result = _number(setting, value or default if setting == "period" else value)
        wanted = f"a whole number from {least} to {most:,}"
        is_right = type(result) in (int, float) and least <= result <= most and result % 1 == 0
        result = int(result) if is_right else result
    if not is_right:
        fix = "mend that value, or remove it to take the family's default"
        raise ConfigError(f"{written} should be {wanted}, not {repr(value)[:40]}", fix, setting)
    return result


def _number(setting: str, value: Any) -> Any:
    """Some families spell a number in another way."""
    if value is None or (setting, value) == ("mamba_dim", "auto"):
        return 0
    if setting == "period" and isinstance(value, str) and value.lstrip("L") == "G":
        return len(value)  # local layers, then a global one
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        return value if setting in SHAPE else value[0]  # the same for each layer
    return value
