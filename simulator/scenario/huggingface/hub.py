"""A model's name on the Hugging Face Hub, such as Qwen/Qwen3-8B. Nothing is downloaded."""

import os
import re
from pathlib import Path

from simulator.scenario.huggingface.presets import presets
from simulator.scenario.read.files import read_text
from simulator.scenario.schema.fields import squashed

NAME = re.compile(r"(\w[\w.-]{0,95})/(\w[\w.-]{0,95})(?<!\.json)", re.ASCII)
# Anyone else's model may have a preset's name and another shape.
_MAKERS = {
    *("01-ai", "allenai", "deepseek-ai", "eleutherai", "google", "huggingfacetb", "meta-llama"),
    *("microsoft", "minimaxai", "mistralai", "moonshotai", "nvidia", "openai", "openai-community"),
    *("qwen", "zai-org"),
}
# These parts of a name tell apart checkpoints of one shape.
_VARIANT = re.compile(r"^(meta|nvidia)-|-(instruct|thinking|chat|base|it|pt|hf|bf16|\d{4})(?=-|$)")
_SHORT_NAMES = {
    "llama-3-8b": "llama3.1-8b",
    "llama-3-70b": "llama3.1-70b",
    "llama-4-scout-17b-16e": "llama4-scout",
    "llama-4-maverick-17b-128e": "llama4-maverick",
    "mixtral-8x7b-v0.1": "mixtral-8x7b",
    "mixtral-8x22b-v0.1": "mixtral-8x22b",
    "nemotron-3-nano-30b-a3b": "nemotron-3-nano",
}
# These presets are the text decoders of vision-language models.
WITH_VISION = re.compile(r"gemma3-(4|12|27)b|gemma4|llama4|qwen3\.5")


def cached_config(name: str) -> Path | None:
    """The config of a model's main branch, if huggingface_hub has downloaded it."""
    setting = os.environ.get
    home = setting("HF_HOME") or Path(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.path.expanduser(setting("HF_HUB_CACHE") or Path(home, "hub"))
    folder = Path(cache, f"models--{name.replace('/', '--')}")
    if not os.path.isfile(main := folder / "refs" / "main"):
        return None
    path = folder / "snapshots" / read_text(main).strip() / "config.json"
    return path if os.path.isfile(path) else None


def preset_named(name: str) -> str | None:
    """The preset that has this model's shape."""
    owner, _, model = name.lower().partition("/")
    model = _VARIANT.sub("", model)
    wanted = squashed(_SHORT_NAMES.get(model, model))
    return next((each for each in presets() if owner in _MAKERS and squashed(each) == wanted), None)
