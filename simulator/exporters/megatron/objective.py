"""The flags that decide which model is trained, and that no scenario key gives.

They barely change a step's cost. Megatron's defaults for them would train another model.
"""

from collections.abc import Iterator
from typing import Any

from schedules.models.model import Model
from simulator.exporters.megatron.model import Flag
from simulator.scenario.huggingface.settings import Config

# Each flag's meaning, Megatron's default, and its names in Hugging Face configs.
_FLAGS = {
    "norm-epsilon": (
        "the norms' epsilon",
        "1e-5",
        "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps",
    ),
    "rotary-base": ("the RoPE base", "10000", "rope_theta rotary_emb_base"),
    "moe-aux-loss-coeff": (
        "the weight of the balancing loss",
        "0",
        "router_aux_loss_coef aux_loss_alpha",
    ),
    "moe-router-score-function": (
        "the router's scores",
        "softmax",
        "scoring_func score_function",
    ),
    "moe-router-topk-scaling-factor": ("the router's scaling factor", "1", "routed_scaling_factor"),
}
_SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")


def objective(model: Model, config: Config) -> tuple[list[Flag], list[str]]:
    """The flags that the model's config gives, and those that the user must fill in."""
    given = _merged(_merged(config, "text_config"), "rope_parameters")
    flags: list[Flag] = []
    lacking = []
    for name in _applicable(model):
        meaning, default, keys = _FLAGS[name]
        values = [given[key] for key in keys.split() if _is_valid(name, given.get(key))]
        if values:
            flags.append((name, round(values[0]) if name == "rotary-base" else values[0]))
        else:
            lacking.append(f"--{name}: {meaning}, which is otherwise {default}")
    is_scaled = given.get("rope_scaling") or given.get("rope_type") not in (None, "default")
    if is_scaled and model.keys.get("rotary"):
        lacking.append("--use-rope-scaling or --rope-type: the config's scaling of RoPE")
    if model.uses("experts"):
        is_softmax = not any(value in _SCORE_FUNCTIONS[1:] for _, value in flags)
        flags += _router(given, is_softmax, model.keys["top_k"])
    return flags, lacking


def _merged(config: Config, table: str) -> Config:
    return {**config, **config[table]} if isinstance(config.get(table), dict) else config


def _applicable(model: Model) -> Iterator[str]:
    if model.has_shape:
        yield "norm-epsilon"
        yield from ["rotary-base"] * bool(model.keys.get("rotary"))
        yield from (name for name in _FLAGS if name.startswith("moe-") and model.uses("experts"))


def _is_valid(flag: str, value: Any) -> bool:
    if flag == "moe-router-score-function":
        return value in _SCORE_FUNCTIONS
    return type(value) in (int, float) and 0 <= value < 1e18


def _router(config: Config, is_softmax: bool, top_k: int) -> Iterator[Flag]:
    if config.get("seq_aux"):
        yield "moe-router-load-balancing-type", "seq_aux_loss"
    if config.get("topk_method") == "noaux_tc" and not is_softmax:
        yield ("moe-router-enable-expert-bias",)
    # A softmax over one score would give the router no gradient.
    if top_k == 1 or (is_softmax and config.get("norm_topk_prob") is False):
        yield ("moe-router-pre-softmax",)
