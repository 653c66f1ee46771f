"""Hugging Face configs, against what transformers builds from them."""

import gzip
import json

import pytest
from helpers import DATA, ideal, refusal, summary
from ruamel.yaml import YAML

from schedules.build.counting import parameters
from schedules.layers.attention import SelfAttention
from simulator.scenario.huggingface.reader import from_config
from simulator.scenario.huggingface.settings import ConfigError

with gzip.open(DATA / "transformers-counts.jsonl.gz") as lines:
    RECORDED = {row["name"]: row for row in map(json.loads, lines)}
PATTERN = "hybrid_override_pattern"
SMALL = RECORDED["qwen2.5-0.5b"]
TINY = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}


def family_of(row):
    return row["config"]["model_type"].removesuffix("_text")


def saved(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return str(folder / "config.json")


@pytest.mark.parametrize("family", sorted(set(map(family_of, RECORDED.values()))))
def test_parameters_and_windows_are_those_of_transformers(family):
    """These configs are offered other families' keys too, which must not be read."""
    rows = [row for row in RECORDED.values() if family_of(row) == family]
    assert len(rows) > 40
    for row in rows:
        has_experts = family == "deepseek_v2" or "E" in row["config"].get(PATTERN, "")
        if has_experts and row["config"].get("mlp_bias"):
            with pytest.raises(ConfigError, match="mlp_bias"):
                from_config(row["config"])
            continue
        model = from_config(row["config"])
        assert parameters(model) == row["parameters"], row
        windows = list(map(model.sizes_of(SelfAttention).window, range(model.layers)))
        assert windows == row["windows"], row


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


@pytest.mark.parametrize("name", ["kimi-k2", "deepseek-v2-lite", "mistral-nemo", "olmo-1b"])
def test_an_unknown_familys_refusal_has_a_shape_to_paste(name, tmp_path):
    row = RECORDED[f"{name}, saved again"]
    config = row["config"] | {"model_type": "brand_new", "num_memory_slots": 4}
    problem = refusal(ideal(saved(tmp_path, config)))
    assert "'brand_new'" in problem.cause and "not understood: num_memory_slots" in problem.fix
    pasted = YAML(typ="safe").load(problem.fix.partition("\n")[2])["model"]
    assert summary(ideal(pasted))["parameters"] == pytest.approx(row["parameters"], rel=1e-4)


def test_a_suggestion_owns_up_to_the_sizes_that_it_could_not_place(tmp_path):
    config = TINY | {"model_type": "jamba", "mamba_d_state": 16, "layer_types": ["rnn"] * 2}
    fix = refusal(ideal(saved(tmp_path, config | {"num_experts": 8}))).fix
    assert "not understood: mamba_d_state, layer_types" in fix
    assert "experts: 8" in fix and "top_k:  # not found" in fix


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"n_kv_heads": 2}, "does not read n_kv_heads, and takes its default"),
        ({"sliding_window": 64}, "does not read sliding_window"),
        ({"num_experts": 8}, "does not read num_experts"),
        ({"mlp_ratio": 2.5}, "does not read mlp_ratio"),
        ({"weight_tying": True}, "does not read weight_tying"),
        ({"layer_types": ["sliding_attention"] * 2}, "does not read layer_types"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "does not read moe_layer_freq"),
        ({"quantization_config": {"bits": 4}}, "describes the checkpoint"),
        ({"vision_config": {"depth": 2}}, "only the text decoder"),
    ],
)
def test_a_key_that_is_left_out_draws_a_warning(changes, said, tmp_path):
    (warning,) = summary(ideal(saved(tmp_path, TINY | changes)))["warnings"]
    assert said in warning


@pytest.mark.parametrize(
    "changes",
    [
        {"n_layer": 2, "layer_types": ["full_attention"] * 2, "sliding_window": None},
        {"rope_scaling": {"factor": 8}, "torch_dtype": "bfloat16", "eos_token_id": [1, 2]},
        {"model_type": "exaone4", "sliding_window": 64, "sliding_window_pattern": "LLLG"}
        | {"num_key_value_heads": 4},
    ],
)
def test_keys_that_agree_or_do_not_matter_draw_none(changes, tmp_path):
    assert summary(ideal(saved(tmp_path, TINY | changes)))["warnings"] == []


@pytest.mark.parametrize(
    ("framework", "asked", "trained"),
    [("megatron", None, 2), ("megatron", 0, 0), ("transformers", None, 0), ("transformers", 1, 1)],
)
def test_a_configs_prediction_is_trained_where_the_framework_builds_it(
    framework, asked, trained, tmp_path
):
    path = saved(tmp_path, TINY | {"num_nextn_predict_layers": 2})
    model = {"preset": path} | ({} if asked is None else {"mtp_layers": asked})
    figures = summary(ideal(model), {"training.framework": framework})
    assert figures["scenario"]["model"].get("mtp_layers", 0) == trained
    assert figures["warnings"] == []


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (SMALL["config"] | {"hidden_size": "wide"}, "hidden_size should be a whole number"),
        (SMALL["config"] | {"num_attention_heads": 0}, "num_attention_heads should be"),
        (SMALL["config"] | {"num_hidden_layers": 10**9}, "from 1 to 10,000"),
        (SMALL["config"] | {"vocab_size": float("nan")}, "vocab_size should be"),
        (SMALL["config"] | {"tie_word_embeddings": "false"}, "true or false"),
        (SMALL["config"] | {"num_key_value_heads": 3}, "does not divide heads"),
        ({"model_type": "olmo", "d_model": 2048}, "does not read d_model"),
        (TINY | {"auto_map": {}, "num_experts": 8}, "llama has no experts"),
        (TINY | {"layer_types": ["full_attention", "conv"]}, "'conv' is not modelled"),
        (TINY | {"model_type": "qwen2", "layer_types": ["mamba"] * 2}, "'mamba' is not modelled"),
        (TINY | {"model_type": "qwen2", "layer_types": ["full_attention"]}, "1 layer types for 2"),
        (TINY | {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "glm_moe_dsa", "indexer_types": ["full", "half"]}, "indexer_types"),
        (TINY | {"auto_map": {}, "latent_hidden_size": 32}, "a size that llama does not have"),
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
