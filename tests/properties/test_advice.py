"""Each piece of advice, when followed, does what it said."""

import random
import re
import shlex
import subprocess

import pytest
from helpers import LLAMA, MOE, advice, summary

import simulator
from simulator.cli.options import parse_overrides
from simulator.studies.advice import estimates, fitting
from simulator.units import format_bytes, format_time

FRAMEWORKS = ("megatron", "deepspeed", "pytorch", "torchtitan", "transformers", "maxtext")
WIDE = {"layers": 4, "hidden": 4096, "heads": 32, "ffn_hidden": 14336, "vocab": 32000}

BALANCED_MIXTRAL = {"preset": "mixtral-8x7b", "routing": {"spread": 0}}


def on_h100s(model, gpus, sequences, seq_len, **keys):
    batch = {"global": sequences, "seq_len": seq_len}
    return {"model": model, "cluster": {"preset": "dgx-h100", "gpus": gpus}, "batch": batch} | keys


def random_job(seed):
    """A job under each framework in turn, on GPUs that hold only a part of its peak."""
    pick, framework = random.Random(seed).choice, FRAMEWORKS[seed % len(FRAMEWORKS)]
    model = pick([LLAMA, MOE | {"expert_ffn_hidden": 2048}]) | WIDE
    pp = 1 if framework == "transformers" else pick([1, 2])
    keys = {
        "batch.micro": pick([1, 2]),
        "parallel": {"tp": pick([1, 2]), "pp": pp, "zero": pick([0, 1, 3][: 4 - pp])},
        "training": {"framework": framework, "recompute": pick(["none", "none", "full"])},
    }
    keys |= {"parallel.schedule": "gpipe"} if framework == "maxtext" and pp > 1 else {}
    keys |= pick([{}, {}, {"training.lora.rank": 8}, {"training.overlap.dp": False}])
    job = on_h100s(model, pick([4, 8]), 16, pick([1024, 8192]), **keys)
    memory = summary(job)["peak_memory_bytes"] * pick([0.5, 0.8, 1.0]) / 0.94 + 1.4e9
    return job, {"cluster.gpu.memory": round(memory)}


def settings_in(tip):
    words = shlex.split(tip[tip.index("--set") :])
    assert set(words[::2]) == {"--set"}
    return parse_overrides(words[1::2])


def new_warnings(before, after):
    keys = [{re.search(r"\w+\.[\w.]+: ", w)[0] for w in x["warnings"]} for x in (before, after)]
    return keys[1] - keys[0]


@pytest.mark.parametrize("seed", range(12))
def test_memory_advice_makes_a_random_job_fit_as_it_said(seed):
    job, small = random_job(seed)
    before = simulator.run(job, small).summary()
    assert before["memory_verdict"] != "fits" and before["memory_advice"]
    for tip in before["memory_advice"]:
        after = summary(job, small | settings_in(tip))
        assert after["fits"] and (after["memory_verdict"] == "fits") == tip.startswith("Fits")
        peak, step = format_bytes(after["peak_memory_bytes"]), format_time(after["step_time_s"])
        assert f" in {peak}, with a step of {step} (" in tip
        added = after["step_time_s"] / before["step_time_s"] - 1
        assert f"({abs(added):.1%} {'longer' if added > 0 else 'shorter'})" in tip or (
            abs(added) < 0.001
        )
        assert not new_warnings(before, after), tip
        assert ("numerics" in tip) == bool(re.search("nf4|adam8bit|moment_dtype", tip))


@pytest.mark.parametrize("seed", range(6))
def test_speed_advice_gains_what_it_said_and_still_fits(seed):
    job, _ = random_job(seed)
    tight = {"cluster.gpu.memory": round(summary(job)["peak_memory_bytes"] * 1.4 + 3e9)}
    result = simulator.run(job, tight)
    before, rows = result.summary(), result.what_if()
    assert set(rows["kind"][rows["settings"].isna()]) == {"thought experiment"}
    for row in rows[rows["settings"].notna()].itertuples():
        after = summary(job, tight | row.settings)
        assert after["step_time_s"] == row.step_time_s and not new_warnings(before, after)
        helps = after["step_time_s"] <= 0.995 * before["step_time_s"]
        assert (row.kind == "advice") == (helps and after["memory_verdict"] == "fits")


def test_a_moe_job_far_over_memory_is_told_to_raise_ep():
    job = on_h100s("qwen3-30b-a3b", 32, 32, 4096, parallel={"zero": 1})
    assert settings_in(advice(job)[0])["parallel.ep"] >= 8


@pytest.mark.parametrize(
    ("model", "parallel", "by_hand"),
    [
        (BALANCED_MIXTRAL, {"zero": 1}, {"ep": 8, "tp": 2, "pp": 2}),
        ("qwen3-32b", {"zero": 1}, {"tp": 8, "pp": 2, "zero": 0}),
    ],
)
def test_advice_is_as_quick_as_a_layout_that_needs_both_tp_and_pp(model, parallel, by_hand):
    job = on_h100s(model, 16, 64, 4096, parallel=parallel)
    known = summary(job, {f"parallel.{key}": value for key, value in by_hand.items()})
    assert known["memory_verdict"] == "fits"
    assert summary(job, settings_in(advice(job)[0]))["step_time_s"] <= known["step_time_s"]


def test_a_job_whose_state_is_many_times_its_gpus_is_told_how_many_it_needs():
    job = on_h100s("qwen3-235b-a22b", 16, 128, 4096, parallel={"zero": 1})
    settings = settings_in(advice(job)[0])
    assert settings["cluster.gpus"] >= 64 and summary(job, settings)["memory_verdict"] == "fits"


def test_a_large_marginal_job_says_that_it_was_not_searched(monkeypatch):
    monkeypatch.setattr(fitting, "_SMALL_WORK", 0)
    [tip] = advice(on_h100s("llama3.1-8b", 16, 32, 4096, parallel={"zero": 1}))
    assert tip.startswith("No changes were tried") and "--what-if" in tip


def test_the_trainer_is_told_of_context_parallelism_only_with_fsdp():
    training = {"framework": "transformers", "lora": {"rank": 16}}
    tips = advice(on_h100s("llama3.1-8b", 2, 2, 16384, training=training, parallel={"zero": 0}))
    with_cp = [settings_in(tip) for tip in tips if "parallel.cp" in tip]
    assert with_cp and all(settings.get("parallel.zero", 0) >= 2 for settings in with_cp)


def test_a_job_over_on_weights_is_told_to_shard_them_and_not_its_activations():
    tips = advice(on_h100s("llama3.1-8b", 8, 8, 512))
    assert settings_in(tips[0]).keys() == {"parallel.zero"}
    assert not re.search("recompute|parallel.cp|activations", " ".join(tips))


def test_changes_to_the_numerics_come_after_those_that_keep_them():
    training = {"framework": "transformers", "lora": {"rank": 8}}
    first, second, *_ = advice(on_h100s("llama3.1-70b", 1, 1, 2048, training=training))
    assert "training.offload" in first and "numerics" not in first
    assert "base=nf4" in second and "changes the numerics" in second


def test_a_job_that_no_change_fits_is_told_so():
    model = {"layers": 1, "profile": {"forward": "1ms", "saved": "200GB"}}
    assert advice(on_h100s(model, 1, 1, 1)) == ["No change that was tried makes it fit."]


def test_the_flags_in_the_terminal_can_be_pasted_into_a_shell():
    job = on_h100s("llama3.1-70b", 1, 1, 512, training={"framework": "deepspeed"})
    result = simulator.run(job)
    blocks = re.findall(r"^    --set (?:.*\\\n)*.*", repr(result), re.MULTILINE)
    assert any("\\\n" in block for block in blocks)
    for block, tip in zip(blocks, result.summary()["memory_advice"], strict=True):
        words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {block}"], text=True).split()
        assert parse_overrides(words[1::2]) == settings_in(tip)


def test_a_comparison_or_a_sweep_does_not_search_for_advice(monkeypatch):
    monkeypatch.setattr(estimates, "program_bounds", None)  # so that a search would fail
    vary = {"cluster.gpu.memory": ["5GB"]}
    assert not simulator.compare("classroom-gpipe", vary).table["fits"].any()
    assert not simulator.sweep("classroom-gpipe", vary, workers=1)["fits"].any()


def test_what_ifs_offer_pytorchs_tp_overlap_with_the_compiler_that_it_needs():
    scenario = {
        "model": {"preset": "llama3.1-8b", "layers": 2},
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 8, "micro": 8, "seq_len": 8192},
        "parallel": {"tp": 8},
        "training": {"framework": "pytorch"},
    }
    offered = list(simulator.run(scenario).what_if()["settings"])
    assert {"training.overlap.tp": True, "training.compile": True} in offered
