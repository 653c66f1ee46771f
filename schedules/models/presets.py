"""Model presets: the shape keys of each model's published Hugging Face config."""

import json
from functools import cache
from pathlib import Path

from schedules.models.huggingface import from_config
from schedules.models.model import Model


@cache
def presets() -> dict[str, Model]:
    """The models that a scenario can name."""
    configs = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    return {name: from_config(config) for name, config in configs.items()}
