"""`export --to deepspeed`, and what all exporters share."""

import json
from pathlib import Path

import pytest
from deepspeed_jobs import deepspeed_job
from helpers import summary

import simulator
from simulator.importers.registry import import_launch
from simulator.scenario.read.source import load
from simulator.studies.plan.space import space_of
from simulator.studies.plan.switches import usual_switches

RECORD = Path(__file__).parents[1] / "data" / "deepspeed-exports.jsonl"
JOB = {
    "model": {"preset": "gpt2", "layers": 2},
    "cluster": {"preset": "dgx-a100", "gpus": 16, "nic_bandwidth": "25Gb/s"},
    "batch": {"global": 32, "seq_len": 512},
    "parallel": {"zero": 2},
    "training": {"framework": "deepspeed"},
}


def exported(job, overrides=None):
    return simulator.export(job, overrides, to="deepspeed")


@pytest.mark.parametrize("seed", range(25))
def test_export_then_import_gives_the_same_time_and_memory(seed):
    job = deepspeed_job(seed)
    if not job["parallel"]["zero"]:  # which cannot have gradients of another dtype
        job["training"].pop("grad_dtype", None)
    launch = exported(job)
    imported = import_launch("deepspeed", launch["text"], "any name")
    ours, theirs = summary(job), summary(imported.scenario)
    for key in ("step_time_s", "peak_memory_bytes", "name"):
        assert theirs[key] == ours[key]
    assert launch["unsaid"] == []
    assert not imported.not_modelled


def test_deepspeed_reads_each_export_as_the_job():
    rows = [json.loads(line) for line in RECORD.read_text().splitlines()]
    assert {row["read"]["zero"] for row in rows if "stepped" in row} == {0, 1, 2, 3}
    for row in rows:
        job = deepspeed_job(row["seed"])
        config = json.loads(exported(job)["text"])
        del config["clustersim"]
        assert config == row["config"], "run tests/data/record_deepspeed_exports.py again"
        parallel, training, batch = job["parallel"], job["training"], job["batch"]
        assert row.get("stepped", True)  # where a CPU can, its engine trained a tiny model with it
        replicas = 8 // (parallel["tp"] * parallel["cp"] * parallel["pp"])
        assert row["read"] == {
            "microbatches": batch["global"] // (replicas * batch["micro"]),
            "micro": batch["micro"],
            "zero": parallel["zero"],
            "bf16": training["precision"] == "bf16",
            "fp16": training["precision"] == "fp16",
            "tp": parallel["tp"],
            "ep": parallel.get("ep", 1),
            "offload": training["offload"],
        }


def test_what_cannot_be_said_is_listed():
    changes = {
        "parallel": {"zero": 1, "pp": 2, "schedule": "gpipe"},
        "training.framework": "pytorch",
    }
    unsaid = exported(JOB, changes)["unsaid"]
    assert unsaid[0].startswith("training.framework: is pytorch")
    assert "parallel.schedule: is gpipe, but the launch gives 1f1b" in unsaid
    assert exported(JOB)["unsaid"] == []


def test_another_cluster_replaces_the_whole_carried_one():
    text = exported(JOB)["text"]
    assert "nic_bandwidth" in import_launch("deepspeed", text, "f").scenario["cluster"]
    moved = import_launch("deepspeed", text, "f", {"cluster.preset": "dgx-h100"})
    assert moved.scenario["cluster"] == {"preset": "dgx-h100", "gpus": 16}


@pytest.mark.parametrize("broken", ['"cluster.presett"', '"cluster.preset" 1'])
def test_a_damaged_context_is_refused_by_name(broken):
    text = exported(JOB)["text"].replace('"cluster.preset"', broken)
    with pytest.raises(simulator.ScenarioError, match="`clustersim`"):
        import_launch("deepspeed", text, "f")


def test_the_commands_go_round_and_every_run_warns_of_what_is_not_modelled(cli, tmp_path):
    job, config, again = (tmp_path / name for name in ("job.json", "launch.txt", "again.yaml"))
    job.write_text(json.dumps(JOB))
    text = cli("export", job, "--to", "deepspeed").out
    config.write_text(text.replace('"stage": 2', '"stage": 2, "zero_quantized_gradients": true'))
    imported = cli("import", "deepspeed", config)
    assert "zero_quantized_gradients" in imported.err
    again.write_text(imported.out)
    figures = json.loads(cli("run", again, "--json").out)
    assert figures["step_time_s"] == summary(JOB)["step_time_s"]
    for each in (figures, summary(figures["scenario"])):
        assert "zero_quantized_gradients" in each["warnings"][0]
    assert cli("export", job, "--to", "jax").status == 2


@pytest.mark.parametrize(
    ("layout", "warned"),
    [
        ({"cp_style": "ulysses"}, []),
        ({"cp_style": "ring"}, ["deepspeed has no ring attention"]),
        ({"cp_style": "ulysses", "tp": 2}, ["deepspeed cannot run Ulysses beside AutoTP"]),
    ],
)
def test_context_parallelism_that_deepspeed_lacks_is_warned_of(layout, warned):
    warnings = exported(JOB | {"parallel": {"zero": 2, "cp": 2, **layout}})["warnings"]
    assert len(warnings) == len(warned)
    assert all(cause in warning for cause, warning in zip(warned, warnings))


def test_the_training_script_is_told_whole_values():
    launch = exported(JOB, {"training.lora": {"rank": 8, "targets": ["q", "out"]}})
    assert 'training.lora.targets: ["q", "out"]' in launch["in_script"]


@pytest.mark.parametrize(
    ("changes", "key", "absent"),
    [
        ({"parallel.zero": 3, "parallel.shard_group": 8}, "parallel.shard_group", "mics"),
        ({"parallel.zero": 0, "training.grad_dtype": "fp32"}, "training.grad_dtype", "grad_accum"),
    ],
)
def test_what_deepspeed_refuses_is_warned_of_left_out_and_listed(changes, key, absent):
    launch = exported(JOB, changes)
    assert absent not in launch["text"]
    assert key in launch["warnings"][0] and launch["unsaid"][0].startswith(key)


def test_a_plan_that_needs_context_parallelism_takes_ulysses():
    space = space_of(load(JOB, {"batch.global": 1, "cluster.gpus": 4}))
    layout = {"parallel.cp": 4, "parallel.schedule": "1f1b"}
    layout |= usual_switches(space, layout, space.job(layout))
    assert space.job(layout).cp_style == "ulysses"
