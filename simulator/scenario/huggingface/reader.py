"""Reads a Hugging Face config, already parsed, by its family's row in the table.

An absent key takes its family's default in transformers 5.27, which is often not the neutral
value. As there, a family reads only its own keys.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from schedules.keys import Flaw
from schedules.models.assembly import model_of
from schedules.models.model import Model
from simulator.scenario.huggingface import table, unread
from simulator.scenario.huggingface.rules import RULES
from simulator.scenario.huggingface.settings import Config, ConfigError, Keys
from simulator.scenario.huggingface.shape import model_keys
from simulator.scenario.huggingface.suggestion import suggestion
from simulator.scenario.huggingface.table import Family

_NESTED = ("attn_config", "ffn_config", "linear_attn_config")
_TIED = "tie_word_embeddings"
# Keys of a scenario that mean something only beside another.
_NEEDS = {"shared_expert_gate": "shared_experts"}


class Reading(NamedTuple):
    """A config as the keys of a scenario's `model`. A warning's key is one that silences it."""

    keys: Keys
    warnings: list[Flaw]


def from_config(given: Config) -> Model:
    """The model that a config describes."""
    return model_of(read_config(given).keys)


def read_config(given: Config) -> Reading:
    """Read a config. Of a multimodal model, only the decoder is read."""
    config = _decoder(given)
    try:
        family, is_its_own = _family(config, given)
        settings, read = family.read(config)
        unread.check_modelled(family, config, read)
        rule = RULES.get(family.name)
        own_keys = rule(settings, config) if rule else None
        keys = (own_keys or model_keys(settings)) | dict(family.keys)
        keys = {key: value for key, value in keys.items() if _NEEDS.get(key, key) in keys}
        keys |= _prediction({**given, **config})
        is_remote = "auto_map" in given or not is_its_own
        warnings = list(unread.unread_keys(family, settings, keys, config, read, is_remote))
    except ConfigError as error:
        error.fix = error.fix or suggestion(config)
        raise
    return Reading(keys, [*warnings, *unread.left_out(given, config)])


def _prediction(config: Config) -> Keys:
    """The modules of multi-token prediction that the checkpoint has."""
    name = next((each for each in unread.MTP if config.get(each)), None)
    if not name or config.get("use_mtp") is False:
        return {}
    if type(config[name]) is not int or config[name] < 0:
        raise ConfigError(f"{name} should be a whole number", "correct it, or remove it")
    return {"mtp_layers": config[name]}


def _decoder(given: Config) -> Config:
    """The decoder's keys, with those of its nested tables as `table.key`."""
    name = next((each for each in unread.DECODERS if given.get(each)), "")
    text = given[name] if name else given
    if str(given.get("model_type")).endswith("_assistant"):
        cause = "a drafter, which reads another model's keys and values, is not modelled"
        raise ConfigError(cause, "give the config of the model that it assists")
    if given.get("model_type") in ("phi4_multimodal", "phi4mm"):
        raise ConfigError("always has vision and audio encoders, which are not modelled")
    if not isinstance(text, Mapping):
        raise ConfigError(f"{name} should be a table of keys", "mend that value")
    config: dict[str, Any] = {}
    for key, value in text.items():
        is_table = key in _NESTED and isinstance(value, Mapping)
        config |= {f"{key}.{k}": v for k, v in value.items()} if is_table else {key: value}
    # The wrapper owns the head, except in Llama 4.
    if name and given.get("model_type") != "llama4":
        config |= {_TIED: True} if given.get("model_type") == "gemma3" else {}
        config |= {_TIED: given[_TIED]} if _TIED in given else {}
    return config


def _family(*configs: Config) -> tuple[Family, bool]:
    """The config's family, and whether `model_type` named it rather than `architectures`."""
    names = [str(config["model_type"]) for config in configs if config.get("model_type")]
    listed = [config.get("architectures") for config in configs]
    # A wrapper's name says nothing of a decoder that names another family.
    names = names[:1] + [str(name) for each in listed if isinstance(each, list) for name in each]
    known = {_plain(name): name for name in table.rows()}
    for name in names:
        if _plain(name) in known:
            return table.family(known[_plain(name)]), name == names[0]
    if not names:
        raise ConfigError("has no model_type, so its family is not known")
    raise ConfigError(f"the family {names[0][:60]!r} is not known")


def _plain(name: str) -> str:
    name = name.split("For")[0].removesuffix("Model").removesuffix("LMHead")
    return name.lower().replace("_", "").replace("-", "").removesuffix("model").removesuffix("text")
