"""A summary holds the scenario that made it, and stored files keep opening."""

import json

import pytest
from helpers import DATA, LLAMA, MLA, MOE, ideal, profiled, summary
from hypothesis import given
from strategies import examples, scenarios

import simulator
from simulator.actions import B, F
from simulator.scenario.resolve.setup import prepare


def assert_runs_again(first):
    stored = json.loads(json.dumps(first["scenario"], allow_nan=False))
    second = summary(stored)
    # Timed layers are held to a framework's limits only once it is named, as it is when stored.
    limits = [each for each in prepare(stored).warnings if each.kind == "framework"]
    assert len(second["warnings"]) - len(limits) <= len(first["warnings"])
    for figures in (first, second, *first.get("jobs", ()), *second.get("jobs", ())):
        del figures["warnings"]
    if stored.get("parallel", {}).get("schedule") != "auto":
        first.pop("schedule_search", None)  # a named schedule won, and is stored by its name
    assert second == first


@examples(20)
@given(scenarios())
def test_the_resolved_scenario_gives_the_same_summary(scenario):
    assert_runs_again(summary(scenario))


def test_a_key_that_rests_on_an_idle_key_is_left_out_with_it():
    kept = {"recompute": "full", "keep": ["out"], "keep_on_host": True, "offload_layers": 1}
    assert_runs_again(summary("classroom-1f1b", {"training": kept, "cluster.preset": "dgx-a100"}))


def test_auto_without_a_pipeline_is_the_1f1b_that_is_stored():
    cluster = {"preset": "dgx-h100"}
    assert_runs_again(summary(ideal(MOE, 2, 4, ep=2, schedule="auto", cluster=cluster)))


def test_layers_with_heads_of_their_own_are_stored_though_none_has_a_window():
    own = {"full_attention_layers": [0], "full_attention": {"kv_heads": 1}}
    first = summary(ideal(MOE | own))
    assert first["warnings"] == []
    assert_runs_again(first)


def test_the_kernel_of_sparse_attention_is_stored():
    model, kernel = MOE | {"mla": MLA, "dsa": {"top_k": 128}}, {"attention": "unfused"}
    first = summary(ideal(model, training=kernel))
    assert first["scenario"]["training"]["attention"] == "unfused"
    assert_runs_again(first)


def test_a_torus_of_one_pod_draws_no_warning_of_its_nics_when_run_again():
    assert_runs_again(summary(ideal(MOE, 4, cluster={"preset": "tpu-v5e"})))


def test_experts_on_one_rank_draw_no_warning_when_run_again():
    first = summary(ideal(MOE))
    assert summary(first["scenario"])["warnings"] == first["warnings"] == []


@pytest.mark.parametrize("name", ["olmo-7b", "two-jobs", "gemma2-2b", "classroom-straggler"])
def test_a_shipped_scenario_resolves_to_one_without_model_presets(name):
    first = summary(name)
    assert all(
        "preset" not in job["model"] for job in first["scenario"].get("jobs", [first["scenario"]])
    )
    assert_runs_again(first)


def test_a_function_and_a_graph_are_written_out():
    def backwards(ranks, microbatches, chunks):
        batches = range(microbatches)
        return [[F(r, i) for i in batches] + [B(r, i) for i in batches[::-1]] for r in range(ranks)]

    scenario = ideal(LLAMA, 4, 3, pp=2, schedule=backwards)
    scenario["cluster"] = {"graph": simulator.topology({"preset": "dgx-h100", "gpus": 4})}
    assert_runs_again(summary(scenario))


def test_a_saved_summary_runs_as_it_is(tmp_path):
    first = summary(ideal(profiled(4), 4, 8, pp=4))
    (tmp_path / "summary.json").write_text(json.dumps(first))
    assert summary(tmp_path / "summary.json") == first


def test_a_summary_of_format_1_still_opens():
    stored = json.loads((DATA / "summary-1.json").read_text())
    assert summary(DATA / "summary-1.json")["step_time_s"] == pytest.approx(stored["step_time_s"])
