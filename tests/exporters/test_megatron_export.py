"""Megatron launch scripts, against our own import, bash, and Megatron's recorded verdicts."""

import gzip
import json
import shutil
import subprocess
from functools import cache

import pytest
from helpers import DATA, summary
from megatron_jobs import preset_jobs, random_jobs

import simulator
from schedules.frameworks.registry import offers
from simulator.exporters.export import launch_of
from simulator.exporters.megatron.script import write
from simulator.importers.registry import import_launch
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.resolve.setup import prepare

JOB = {
    "model": {"layers": 8, "hidden": 256, "heads": 4, "vocab": 1024, "gated_mlp": True},
    "cluster": {"preset": "dgx-h100", "gpus": 4},
    "batch": {"global": 8, "seq_len": 256},
}
EXPERTS = {"model.experts": 4, "model.top_k": 2, "parallel.ep": 2}
# Models with parts that Megatron-LM has no flag for, such as Gemma's norms after each sublayer.
FOREIGN = ("gemma", "olmo", "gpt-neox", "minimax")


@cache
def jobs():
    return list(random_jobs(120))


def figures(scenario):
    found = summary(scenario)
    return found["step_time_s"], found["peak_memory_bytes"], found["parameters"]


def test_megatron_accepted_these_very_scripts_and_made_the_same_job_of_them():
    """After a change to the export, run tests/data/record_megatron_export.py again."""
    lines = gzip.decompress((DATA / "megatron-exports.jsonl.gz").read_bytes()).splitlines()
    runnable = [*jobs(), *preset_jobs()]
    setups = [*runnable, *random_jobs(60, runnable=False)]
    for setup, row in zip(setups, map(json.loads, lines), strict=True):
        job = setup.job
        assert write(setup, {}).text == row["script"]
        assert row.get("refusal") is None
        assert setup not in runnable or row["megatron"] == {
            "dp": job.mesh.dp,
            "split": setup.pipeline.split,
            "fp32_gradients": job.grad_dtype == "fp32",
            "overlaps_pp": job.mesh.pp > 1 and "pp" in job.overlap,
        }


def test_random_jobs_come_back_with_their_time_and_memory():
    launches = [(setup, launch_of(setup, "megatron")) for setup in jobs()[:40]]
    exact = [(setup, launch) for setup, launch in launches if not launch.unsaid]
    assert len(exact) >= 38
    for setup, launch in exact[:6]:
        imported = import_launch("megatron", launch.text, "any name")
        assert not imported.not_modelled and not imported.unresolved
        assert figures(imported.scenario) == figures(setup.source.data), launch.text


def test_presets_come_back_whole_unless_megatron_lacks_their_layers():
    for setup in preset_jobs():
        unsaid = launch_of(setup, "megatron").unsaid
        assert bool(unsaid) == setup.name.startswith(FOREIGN), (setup.name, unsaid)
        assert all(each.key.startswith("model.") for each in unsaid)


@pytest.mark.parametrize(
    ("overrides", "key", "absent"),
    [
        ({"parallel.pp": 2, "parallel.schedule": "zb-v"}, "parallel.schedule", "zero-bubble"),
        ({"parallel.pp": 2, "training.offload": "activations"}, "training.offload", "offloading"),
        ({"training.moment_dtype": "bf16", "parallel.zero": 0}, "training.moment_dtype", "exp-avg"),
        ({"parallel.zero": 3, "training.optimizer": "muon"}, "parallel.zero", "fsdp"),
        (
            {"training.recompute": "full", "training.cuda_graphs": "mlp"},
            "training.cuda_graphs",
            "cuda-graph",
        ),
        (
            EXPERTS | {"training.dispatcher": "hybridep", "training.cuda_graphs": "step"},
            "training.cuda_graphs",
            "cuda-graph",
        ),
        (
            EXPERTS | {"training.overlap.ep": True, "training.recompute": "full"},
            "training.overlap.ep",
            "overlap-moe",
        ),
    ],
)
def test_what_megatron_refuses_is_warned_of_left_out_and_listed(overrides, key, absent):
    launch = launch_of(prepare(JOB, overrides), "megatron")
    assert any(each.key == key and "megatron cannot" in each.cause for each in launch.warnings)
    assert key in [each.key for each in launch.unsaid]
    assert absent not in launch.text


def test_zero_bubble_schedules_are_said_to_need_the_fork():
    (warning,) = prepare(JOB, {"parallel.pp": 2, "parallel.schedule": "zb-h1"}).warnings
    assert "fork" in warning.fix


def test_lora_and_timed_layers_are_listed():
    timed = JOB | {"model": {"layers": 4, "profile": {"forward": "1ms"}}, "batch": {"global": 8}}
    for setup, key in (
        (prepare(JOB, {"training.lora.rank": 4}), "training.lora"),
        (prepare(timed), "model.profile"),
    ):
        assert key in [each.key for each in launch_of(setup, "megatron").unsaid]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_gives_torchrun_each_value_whole_and_runs_none_of_a_name():
    name = "a'\"\necho ran # $(echo ran) `echo ran`"
    layout = {"parallel.pp": 4, "parallel.layer_split": [1, 3, 3, 1], "model.dense_layers": 1}
    setup = prepare(JOB, {"name": name, **EXPERTS, **layout, "parallel.ep": 1})
    text = launch_of(setup, "megatron").text
    script = 'torchrun() { printf "%s\\n" "$@"; }\n' + text
    words = subprocess.check_output(["bash"], input=script, text=True).splitlines()
    assert words[:5] == ["--nproc_per_node", "4", "--nnodes", "1", "pretrain_gpt.py"]
    assert {"Et|t*3|t*3|tL", "([0]*1+[1]*7)"} <= set(words)
    assert import_launch("megatron", text, "launch.sh").scenario["name"] == setup.name


def test_a_plain_1f1b_pipeline_leaves_nothing_unsaid():
    job = {
        "model": {"preset": "llama3.1-8b", "layers": 4},
        "cluster": {"preset": "dgx-h100", "gpus": 4},
        "batch": {"global": 8, "seq_len": 1024},
        "parallel": {"pp": 4},
    }
    assert simulator.export(job, to="megatron")["unsaid"] == []
    assert (
        "overlap.pp"
        in simulator.export(job, {"training.overlap.pp": True}, to="megatron")["unsaid"][0]
    )


def test_a_configs_router_norm_and_rope_are_carried_and_the_rest_is_listed(tmp_path):
    config = presets()["qwen3-30b-a3b"] | {"num_hidden_layers": 2, "rms_norm_eps": 1e-6}
    config |= {"rope_parameters": {"rope_theta": 1e6}, "router_aux_loss_coef": 0.001}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    launch = launch_of(prepare(JOB | {"model": str(tmp_path)}), "megatron")
    flags = {line.strip() for line in launch.text.splitlines()}
    assert {"--norm-epsilon 1e-06", "--rotary-base 1000000", "--moe-aux-loss-coeff 0.001"} <= flags
    listed = [each.split(":")[0] for each in launch.in_script]
    assert listed == ["--moe-router-score-function", "--moe-router-topk-scaling-factor"]


@pytest.mark.parametrize(("cluster", "fuses"), [("dgx-h200", False), ("dgx-b200", True)])
def test_fused_experts_need_blackwell_and_their_variable(cluster, fuses):
    keys = EXPERTS | {"cluster.preset": cluster}
    fused = keys | {"training.fusions": "experts"}
    launch = launch_of(prepare(JOB, fused), "megatron")
    assert ("NVTE_CUTEDSL_FUSED_GROUPED_MLP=1" in launch.text) == fuses
    assert any("Blackwell" in each.cause for each in launch.warnings) != fuses
    assert (summary(JOB, fused)["step_time_s"] < summary(JOB, keys)["step_time_s"]) == fuses


def test_each_stage_of_megatrons_fsdp_saves_memory_in_a_pipeline_too():
    """It reduces after every backward (`_process_post_backward_gradients`, in 0.21)."""
    keys = {"model.layers": 16, "model.hidden": 2048, "cluster.gpus": 8, "parallel.pp": 2}
    peaks = [summary(JOB, keys | {"parallel.zero": z})["peak_memory_bytes"] for z in (1, 2, 3)]
    assert peaks[0] > peaks[1] > peaks[2]


def test_our_defaults_are_those_of_megatrons_parser():
    """Run tests/data/record_megatron_defaults.py again for a new release."""
    record = json.loads((DATA / "megatron-defaults.json").read_text(encoding="utf-8"))
    theirs = record["defaults"]
    grouped = EXPERTS | {"model.routing": {"groups": 2, "max_groups": 1}}
    launch = launch_of(setup := prepare(JOB, grouped), "megatron")
    assert f"megatron-core {record['version'].rpartition('.')[0]})" in launch.text
    assert f"--moe-token-dispatcher-type {theirs['moe_token_dispatcher_type']}" in launch.text
    assert (
        offers(setup.job.framework, "training.fp8_attention", True) == record["has_fp8_attention"]
    )
    for name in ("moe_permute_fusion", "moe_router_fusion", "moe_grouped_gemm"):  # as simulated
        assert theirs[name] or f"--{name.replace('_', '-')}" in launch.text
    epsilon, base, loss, function, scale = (each.split()[-1] for each in launch.in_script)
    assert (float(epsilon), float(base)) == (theirs["layernorm_epsilon"], theirs["rotary_base"])
    assert (float(loss), function) == (
        theirs["moe_aux_loss_coeff"],
        theirs["moe_router_score_function"],
    )
    assert float(scale) == (theirs["moe_router_topk_scaling_factor"] or 1)

    bare = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --vocab-size 64 --seq-length 8"
    bare += " --max-position-embeddings 8 --micro-batch-size 1 --num-experts 4"
    bare += " --expert-model-parallel-size 2 --moe-token-dispatcher-type flex"
    bare += " --use-distributed-optimizer"
    job, reducing = (
        prepare(import_launch("megatron", text, "run.sh", {"cluster.gpus": 2}).scenario).job
        for text in (bare, f"{bare} --overlap-grad-reduce")
    )
    ours = {
        "moe_flex_dispatcher_backend": job.dispatcher,
        "use_transformer_engine_op_fuser": "experts" in job.fusions,
        "moe_router_topk": job.model.keys["top_k"],
        "overlap_grad_reduce": "dp" in job.overlap,
        "overlap_param_gather": "weights" in reducing.overlap,
        "optimizer": job.optimizer,
    }
    assert ours == {name: theirs[name] for name in ours}
    assert job.dropout == bool(theirs["hidden_dropout"])
    assert job.model.norm == theirs["normalization"].lower()
