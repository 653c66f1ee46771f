"""A Hugging Face name as `model`, and what is said of multimodal models."""

import json

import pytest
from helpers import refusal

from schedules.build.counting import parameters
from simulator.scenario.resolve.setup import prepare

JOB = {"cluster": {"preset": "dgx-h100", "gpus": 1}, "batch": {"global": 1, "seq_len": 64}}
SMALL = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("name", "billions"),  # as on the models' cards
    [
        ("Qwen/Qwen3-8B", 8.19),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", 30.5),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8.03),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46.7),
        ("google/gemma-2-9b-it", 9.24),
        ("allenai/OLMo-2-1124-7B", 7.3),
    ],
)
def test_a_makers_name_finds_its_preset(name, billions):
    setup = prepare(JOB | {"model": name})
    assert parameters(setup.job.model) == pytest.approx(billions * 1e9, rel=0.005)
    assert not setup.warnings


@pytest.mark.parametrize("name", ["models/qwen3-8b", "Qwen/Qwen3-VL-8B", "microsoft/Phi-4-mini"])
def test_a_like_name_is_not_taken_for_a_preset(name):
    assert f"hf download {name} config.json" in refusal(JOB | {"model": name}).fix


def test_a_folder_comes_before_the_cache_and_the_cache_before_a_preset(tmp_path):
    folder, job = tmp_path / "hub" / "models--Qwen--Qwen3-8B", JOB | {"model": "Qwen/Qwen3-8B"}
    save(folder / "refs" / "main", "b2")
    for revision, layers in ("a1", 2), ("b2", 3), ("c3", 4):
        config = SMALL | {"num_hidden_layers": layers}
        save(folder / "snapshots" / revision / "config.json", json.dumps(config))
    assert prepare(job).job.model.layers == 3
    save(tmp_path / "Qwen/Qwen3-8B/config.json", json.dumps(SMALL | {"num_hidden_layers": 5}))
    assert prepare(job).job.model.layers == 5


def test_a_vision_language_model_says_that_only_its_decoder_was_read(tmp_path):
    save(tmp_path / "config.json", json.dumps({"model_type": "llava", "text_config": SMALL}))
    for model, name in ("config.json", "llava"), ("google/gemma-3-4b-it",) * 2:
        (warning,) = prepare(JOB | {"model": model}).warnings
        assert f"only the text decoder of {name}" in warning.cause


def test_a_causal_model_with_encoders_built_in_is_refused(tmp_path):
    save(tmp_path / "config.json", json.dumps(SMALL | {"model_type": "phi4_multimodal"}))
    assert "encoders" in refusal(JOB | {"model": "config.json"}).cause
