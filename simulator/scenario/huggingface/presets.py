"""Model presets: the shape keys of each model's published Hugging Face config."""

import json
from functools import cache
from pathlib import Path

from schedules.models.assembly import model_of
from schedules.models.model import Model
from simulator.scenario.huggingface.reader import from_config
from simulator.scenario.huggingface.settings import Config


@cache
def presets() -> dict[str, Config]:
    """The configs of the models that a scenario can name."""
    return dict(json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8")))


@cache
def preset(name: str) -> Model:
    """One of those models, with the multi-token prediction that it was trained with."""
    config = presets()[name]
    model, modules = from_config(config), config.get("num_nextn_predict_layers")
    return model_of(model.keys | {"mtp_layers": modules}) if modules else model
