"""DeepSpeed configs, by the rules of DeepSpeed's own runtime/config.py."""

import json

import pytest
from helpers import DATA, summary

import simulator
from simulator.cli import main
from simulator.importers.deepspeed.config import import_deepspeed

REST = {"model": "gpt2", "batch.seq_len": 1024, "cluster.gpus": 8}
TOTAL, MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
STEPS = "gradient_accumulation_steps"


def imported(config, overrides=REST):
    return import_deepspeed(json.dumps(config), "ds.json", overrides)


def test_a_printed_config_runs_as_the_scenario_that_one_would_write(capsys, tmp_path):
    settings = ["--set", "model=gpt2", "--set", "batch.seq_len=1024", "--set", "cluster=dgx-a100"]
    with pytest.raises(SystemExit):
        main(["import", "deepspeed", str(DATA / "deepspeed-zero2.json"), *settings])
    (tmp_path / "job.yaml").write_text(capsys.readouterr().out, encoding="utf-8")
    by_hand = {
        "model": "gpt2",
        "cluster": {"preset": "dgx-a100", "gpus": 16},
        "batch": {"global": 64, "micro": 2, "seq_len": 1024},
        "parallel": {"zero": 2, "bucket_size": "1GB"},
        "training": {"offload": "optimizer", "overlap.dp": False},
    }
    by_hand["training"] |= {"framework": "transformers", "sharding": "deepspeed"}  # it has "auto"
    assert "allgather_bucket_size" in summary(tmp_path / "job.yaml")["warnings"][0]
    unwarned = {"name": "scenario", "not_modelled": None}
    assert summary(tmp_path / "job.yaml", unwarned) == summary(by_hand)


@pytest.mark.parametrize(
    ("config", "total", "micro"),
    [
        ({TOTAL: 64, MICRO: 2}, 64, 2),
        ({TOTAL: 64, STEPS: 2}, 64, 4),
        ({MICRO: 2, STEPS: 3}, 48, 2),
        ({TOTAL: 64}, 64, 8),
        ({MICRO: 2}, 16, 2),
        ({TOTAL: "auto", MICRO: 2, STEPS: 3}, 48, 2),
        ({MICRO: 2, "tensor_parallel": {"autotp_size": 4}}, 4, 2),
    ],
)
def test_any_two_batch_figures_give_the_third(config, total, micro):
    assert imported(config).scenario["batch"] == {"global": total, "micro": micro, "seq_len": 1024}


def test_auto_is_a_gap_unless_it_follows_from_the_model():
    config = dict.fromkeys((TOTAL, MICRO, STEPS), "auto") | {"bf16": {"enabled": "auto"}}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": "auto"}
    open_keys = {"batch.global": 16, "batch.micro": 2, "training.precision": "bf16"}
    assert imported(config).gaps.keys() == {*open_keys, "parallel.bucket_size"}
    filled = imported(config, REST | open_keys)
    assert not filled.gaps and not filled.problems
    assert filled.scenario["parallel"]["bucket_size"] == 768 * 768 * 2


@pytest.mark.parametrize(("stage", "overlaps"), [(1, False), (2, False), (3, True)])
def test_only_stage_3_overlaps_by_default_and_precision_is_fp32(stage, overlaps):
    training = imported({MICRO: 1, "zero_optimization": {"stage": stage}}).scenario["training"]
    assert (training["overlap"]["dp"], training["precision"]) == (overlaps, "fp32")


def test_what_we_do_not_model_is_listed():
    zero = {"stage": 3, "offload_param": {"device": "nvme"}, "zero_quantized_weights": False}
    config = {MICRO: 1, "zero_optimization": zero, "optimizer": {"type": "Lamb"}}
    assert imported(config | {"steps_per_print": 9}).not_modelled == [
        "zero_optimization.offload_param.device nvme: simulated as cpu",
        "optimizer.type: Lamb",
    ]


def test_sizes_that_the_trainer_picks_draw_no_warning():
    sizes = "reduce_bucket_size stage3_prefetch_bucket_size stage3_param_persistence_threshold"
    zero = {"stage": 3} | dict.fromkeys(sizes.split(), "auto")
    found = imported({MICRO: 1, "bf16": {"enabled": True}, "zero_optimization": zero})
    assert summary(found.scenario)["warnings"] == []


def test_a_switch_that_is_on_by_default_is_listed_when_it_is_off():
    off = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    zero = {"stage": 3, "memory_efficient_linear": False, "zero_quantized_weights": False} | off
    found = imported({MICRO: 1, "zero_optimization": zero})
    assert found.not_modelled == [
        "zero_optimization.memory_efficient_linear: false",
        "zero_optimization.offload_optimizer.pin_memory: false",
    ]
    assert found.ignored == ["zero_optimization.zero_quantized_weights"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'{{"{MICRO}": 1, "{MICRO}": 2}}', "is given twice"),
        (f'{{"{MICRO}": 1,\n"bf16": [}}', "ds.json:2"),
        (f'{{"{MICRO}": -1}}', f"{MICRO}: -1 is out of range"),
        (f'{{"{TOTAL}": 10, "{MICRO}": 2, "{STEPS}": 2}}', "not a multiple"),
        ('{"bf16": {"enabled": true}, "fp16": {"enabled": true}}', "keep one"),
        ('{"zero_optimization": {"stage": 4}}', "use 0 to 3"),
        ('{"model_type": "llama"}', "has no DeepSpeed keys"),
        (f"# a trainer's\n{TOTAL}: 8\n{STEPS}: 2\n", "opens with"),
        ("zero_optimization:\n  stage: 3\n", "opens with"),
        (f'{{"bf16": true, "{STEPS}": 2}}', "bf16 is a table"),
        (f'{{"{TOTAL}": 8, "global_step": 50, "epoch": 1.0}}', "keys such as 'epoch'"),
        (f'{{"{STEPS}": 2, "train_file": "a.jsonl"}}', "has no DeepSpeed keys"),
    ],
)
def test_a_faulty_config_is_refused(text, said):
    with pytest.raises(simulator.ScenarioError, match=said):
        import_deepspeed(text, "ds.json")


PLAIN = {MICRO: 1, STEPS: 1, "bf16": {"enabled": True}}


def test_only_the_trainers_auto_brings_hugging_faces_layers():
    def stack(config):
        training = imported(PLAIN | config).scenario["training"]
        return training["framework"], training.get("sharding")

    assert stack({"gradient_clipping": "auto"}) == ("transformers", "deepspeed")
    assert stack({}) == stack({"pipeline": {"stages": "auto"}}) == ("deepspeed", None)


def test_mics_is_refused_by_name():
    with pytest.raises(simulator.ScenarioError, match=r"mics_shard_size.*removed"):
        imported(PLAIN | {"zero_optimization": {"stage": 3, "mics_shard_size": 4}})


def test_cpu_checkpointing_moves_only_the_inputs_of_checkpoints():
    config = PLAIN | {"activation_checkpointing": {"cpu_checkpointing": True}}
    training = imported(config).scenario["training"]
    assert (training["recompute"], training["offload"]) == ("full", ["activations"])
    without = imported(config, REST | {"training.recompute": "none"})
    under_trainer = imported(config | {"gradient_clipping": "auto"})
    assert not any("offload" in each.scenario["training"] for each in (without, under_trainer))


@pytest.mark.parametrize(("enabled", "ep"), [(True, 4), (False, None)])
def test_autoep_gives_expert_parallelism(enabled, ep):
    config = PLAIN | {"expert_parallel": {"enabled": enabled, "autoep_size": 4}}
    found = imported(config, REST | {"model": "mixtral-8x7b"})
    assert found.scenario["parallel"].get("ep") == ep
    assert not found.not_modelled


@pytest.mark.parametrize(("stages", "zero"), [(1, 0), (2, 1)])
def test_stage_0_in_bf16_shards_only_under_a_pipeline(stages, zero):
    assert imported(PLAIN | {"pipeline": {"stages": stages}}).scenario["parallel"]["zero"] == zero
