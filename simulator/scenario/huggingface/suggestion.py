"""What to offer for a config that cannot be read: the shape that its keys suggest."""

import json

from simulator.scenario.huggingface import unread
from simulator.scenario.huggingface.settings import SETTINGS, Config, ConfigError, Keys
from simulator.scenario.huggingface.shape import model_keys
from simulator.scenario.huggingface.table import Family

# Settings that are understood only if the shape comes out with this key.
_BELONG_TO = {
    "mamba": [name for name in SETTINGS if name.startswith("mamba_")],
    "deltanet": ["key_heads", "value_heads", "key_dim", "value_dim", "linear_conv"],
    "experts": ["top_k", "expert_width", "shared", "shared_width", "mlp_types"],
    "mla": ["q_rank", "nope_dim", "rope_dim", "v_dim", "index_top_k"],
    "dsa": ["index_heads", "index_dim"],
}


def suggestion(config: Config) -> str:
    """The shape as a scenario's `model`, with comments on what was guessed or not understood."""
    try:
        keys, read, has_width = _shape(config)
    except ZeroDivisionError:
        return "in place of this file, give the model's shape under model"
    activation = str(config.get("hidden_act") or config.get("activation_function") or "silu")
    keys["gated_mlp"] = any(name in activation.lower() for name in ("silu", "swi", "glu"))
    keys["norm"] = "layernorm" if any("layer_norm_ep" in key for key in config) else "rmsnorm"
    guessed = {"gated_mlp", "norm", "rotary", *["ffn_hidden"] * (not has_width)}
    if not keys.get("full_attention_layers"):  # the family may well have some
        guessed.add("sliding_window")
    needed = ["layers", "hidden", "heads", "vocab", *["top_k"] * ("experts" in keys)]
    lines = [
        f"{key}: " + json.dumps(value).replace('"', "") + "  # a guess" * (key in guessed)
        for key, value in keys.items()
        if value or key.endswith(("_bias", "_mlp"))
    ]
    lines += [f"{key}:  # not found" for key in needed if not keys.get(key)]
    if others := unread.not_understood(config, read):
        lines.append(f"# not understood: {unread.listed(others)}")
    intro = "its keys suggest this shape. Check it, and give it in place of the file:\n    model:"
    return "\n      ".join([intro, *lines])


def _shape(config: Config) -> tuple[Keys, set[str], bool]:
    """Reads each setting under any of its names, and leaves out those that make no sense."""
    names = {
        setting: found
        for setting, each in SETTINGS.items()
        if setting != "positions"
        if (found := tuple(k for n in each.names for k in config if k.rpartition(".")[2] == n))
    }
    while True:
        linear = "mamba" if "mamba_heads" in names else "deltanet" if "key_heads" in names else ""
        defaults = {setting: SETTINGS[setting].neutral for setting in names}
        try:
            settings, read = Family("", defaults, names, {"linear": linear}).read(config)
            keys = model_keys(settings)
        except ConfigError as error:
            del names[error.key]
            continue
        idle = [
            s for key, each in _BELONG_TO.items() if key not in keys for s in each if s in names
        ]
        if not idle:
            return keys, read, bool(settings.ffn_hidden)
        names = {setting: each for setting, each in names.items() if setting not in idle}
