"""Hugging Face configs, against what transformers builds from them."""

import gzip
import json

import pytest
from helpers import DATA, ideal, refusal, summary

from schedules.layers.attention import SelfAttention
from schedules.models.counting import parameters
from schedules.models.huggingface import FAMILIES, ConfigError, from_config

with gzip.open(DATA / "transformers-counts.jsonl.gz") as lines:
    RECORDED = {row["name"]: row for row in map(json.loads, lines)}
PATTERN = "hybrid_override_pattern"
SMALL = RECORDED["qwen2.5-0.5b"]


def family_of(row):
    return row["config"]["model_type"].removesuffix("_text")


def saved(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return str(folder / "config.json")


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_and_windows_are_those_of_transformers(family):
    rows = [row for row in RECORDED.values() if family_of(row) == family]
    assert len(rows) > 40
    for row in rows:
        has_experts = family == "deepseek_v2" or "E" in row["config"].get(PATTERN, "")
        if has_experts and row["config"].get("mlp_bias"):
            with pytest.raises(ConfigError, match="mlp_bias"):
                from_config(row["config"])
            continue
        model = from_config(row["config"])
        gates = sum(kinds.endswith("experts") for kinds in model.layer_types or ()) * model.hidden
        left_out = gates if family == "qwen3_next" else 0  # those of its shared experts
        assert parameters(model) + left_out == row["parameters"], row
        assert (
            list(map(model.sizes_of(SelfAttention).window, range(model.layers))) == row["windows"]
        ), row


@pytest.mark.parametrize("model", ["qwen", "qwen/config.json", "{preset: qwen}"])
def test_a_file_or_a_folder_is_found_beside_the_scenario(model, tmp_path):
    saved(tmp_path / "qwen", SMALL["config"])
    rest = "cluster: {preset: ideal, gpus: 1}\nbatch: {global: 1, seq_len: 8}"
    (tmp_path / "job.yaml").write_text(f"model: {model}\n{rest}")
    assert summary(tmp_path / "job.yaml")["parameters"] == SMALL["parameters"]


@pytest.mark.parametrize("nested", [False, True])
def test_an_unknown_type_falls_back_on_its_architecture(nested):
    row = RECORDED["kimi-k2"]
    config = row["config"] | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    if nested:
        config = {"model_type": "kimi_k25", "text_config": config}
    assert parameters(from_config(config)) == row["parameters"]


@pytest.mark.parametrize(
    ("kind", "architecture"), [("mamba", "MambaForCausalLM"), ("olmo2", "Olmo2ForCausalLM")]
)
def test_an_unknown_family_is_named_with_the_keys_to_give(kind, architecture, tmp_path):
    path = saved(tmp_path, {"model_type": kind, "architectures": [architecture]})
    problem = refusal(ideal(path))
    assert problem.where == path and repr(kind) in problem.cause
    assert "model.layers, hidden, heads and vocab" in problem.fix


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (SMALL["config"] | {"hidden_size": "wide"}, "hidden_size should be a whole number"),
        (SMALL["config"] | {"num_attention_heads": 0}, "num_attention_heads should be"),
        (SMALL["config"] | {"num_hidden_layers": 10**9}, "from 1 to 10,000"),
        (SMALL["config"] | {"vocab_size": float("nan")}, "vocab_size should be"),
        (SMALL["config"] | {"tie_word_embeddings": "false"}, "true or false"),
        (SMALL["config"] | {"num_key_value_heads": 3}, "does not divide heads"),
        ({"model_type": "llama4", "moe_layers": [[1]]}, "moe_layers should be a list"),
        ({"model_type": "gemma3", "text_config": "small"}, "text_config"),
        ('{"model_type": "llama", "vocab_size": 1, "vocab_size": 2}', "vocab_size: is given twice"),
        ('{"model_type": "llama",\n}', "config.json:2: is not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "not a Hugging Face config"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_faulty_config_is_refused_by_its_key(config, said, tmp_path):
    problem = refusal(ideal(saved(tmp_path, config)))
    assert said in str(problem) and "config.json" in problem.where
