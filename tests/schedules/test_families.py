"""Every causal model of transformers: ours is the one that it builds, or the config is refused."""

import gzip
import json
from collections import defaultdict

import pytest
from helpers import DATA

from schedules.build.counting import parameters
from schedules.build.layers import ModelLayers
from schedules.job import textbook_job
from schedules.layers.attention import SelfAttention
from simulator.scenario.huggingface.presets import preset, presets
from simulator.scenario.huggingface.reader import from_config, read_config
from simulator.scenario.huggingface.settings import ConfigError
from simulator.scenario.huggingface.table import rows

TOKENS = 16
RECORDED = defaultdict(dict)
with gzip.open(DATA / "transformers-families.jsonl.gz") as lines:
    for row in map(json.loads, lines):
        kind, name = row["name"].split(", ")
        RECORDED[kind][name] = row
PRESETS = RECORDED.pop("presets")
DRAWN = [kind for kind, found in RECORDED.items() if len(found) > 1]


def model_or_none(config):
    try:
        return from_config(config)
    except ConfigError:
        return None


def forward_flops(model, of_projections=True):
    """Projections are the parts that have a weight gradient."""
    layers = ModelLayers(textbook_job(model, TOKENS)).stage(range(model.layers), True, True)
    parts = [p for _, layer in layers for p in layer.parts if bool(p.weight_grad) == of_projections]
    return sum(k.flops for part in parts for ops in part.forward for op in ops for k in op.kernels)


def reach(model):
    """The most keys that a query sees, in each layer that has softmax attention."""
    return [
        each.top_k if each.name == "dsa" else model.sizes_of(SelfAttention).window(index) or TOKENS
        for index, layer in enumerate(model.sublayers)
        for each in layer
        if each.name in ("attention", "mla", "dsa")
    ]


def test_a_default_config_is_counted_right_or_refused():
    read = set()
    for kind, found in RECORDED.items():
        row = found["defaults"]
        for config in [row["config"], row["saved"]] if row["parameters"] else []:
            if model := model_or_none(config):
                assert parameters(model) == pytest.approx(row["parameters"], rel=0.005), kind
                assert not [w for w in read_config(config).warnings if "not read" in w.cause], kind
                read.add(kind.removesuffix("_text"))
    assert len(read) >= 100


@pytest.mark.parametrize("kind", DRAWN)
def test_a_small_model_has_the_weights_work_and_windows_that_transformers_ran(kind):
    drawn = [row for name, row in RECORDED[kind].items() if name != "defaults"]
    models = [(row, model) for row in drawn if (model := model_or_none(row["config"]))]
    assert models
    for row, model in models:
        assert parameters(model) == pytest.approx(row["parameters"], rel=0.005), row
        # transformers sends every token through all of Llama 4's experts, in one batched product.
        routed = row["batched_flops"] if kind == "llama4_text" else 0
        assert row["flops"] <= forward_flops(model) <= row["flops"] + routed, row
        assert reach(model) == row["reach"], row


def test_every_row_of_the_table_was_run():
    borrowed = {"emu3", "fuyu", "mimo"}  # these have another family's decoder
    assert set(rows()) - borrowed == {kind.removesuffix("_text") for kind in DRAWN}


def test_presets_have_the_parameters_that_transformers_builds():
    for name in presets():
        assert parameters(preset(name)) == PRESETS[name]["parameters"], name


def test_presets_have_the_sizes_that_their_makers_state():
    """In billions, and for the text decoder alone. Makers round, so 2% is allowed."""
    stated = {"llama3.2-1b": 1.23, "llama3.2-3b": 3.21, "llama3.3-70b": 70.6, "smollm3-3b": 3.08}
    stated |= {"qwen2.5-0.5b": 0.49, "qwen2.5-1.5b": 1.54, "qwen2.5-3b": 3.09, "qwen2.5-14b": 14.7}
    stated |= {"qwen2.5-32b": 32.5, "qwen2.5-72b": 72.7, "qwen3-0.6b": 0.6, "qwen3-1.7b": 1.7}
    stated |= {"qwen3-4b": 4.0, "qwen3-8b": 8.2, "qwen3-14b": 14.8, "qwen3.5-9b": 9}
    stated |= {"qwen3.5-35b-a3b": 35, "gemma3-1b": 1.0, "gemma3-4b": 3.88, "gemma3-12b": 11.77}
    stated |= {"gemma4-31b": 30.7, "gpt-oss-20b": 20.9, "phi-4": 14.7, "mistral-small-24b": 24}
    stated |= {"glm-4.5-air": 106, "olmo2-7b": 7.3, "olmo3-7b": 7.3, "minimax-m2": 230}
    stated |= {"deepseek-v3.2": 671}
    assert {name: parameters(preset(name)) / 1e9 for name in stated} == pytest.approx(stated, 0.02)
