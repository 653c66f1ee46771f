"""Model presets: the shape keys of each model's published Hugging Face config."""

import json
from functools import cache
from pathlib import Path

from schedules.models.model import Model
from simulator.scenario.huggingface.reader import from_config
from simulator.scenario.huggingface.settings import Config


@cache
def presets() -> dict[str, Config]:
    """The configs of the models that a scenario can name."""
    return dict(json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8")))


@cache
def preset(name: str) -> Model:
    """One of those models."""
    return from_config(presets()[name])
