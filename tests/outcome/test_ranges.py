"""The range of step times, its evidence, and which pairs are too close to call."""

import json
from dataclasses import replace
from itertools import combinations
from math import exp
from pathlib import Path
from statistics import NormalDist, mean, median

import pytest

import simulator
from simulator.outcome.trust.evidence import published_evidence
from simulator.outcome.trust.measured_runs import measured_runs
from simulator.outcome.trust.ranking import margin, too_close
from simulator.outcome.trust.spread import published_spread
from simulator.outcome.trust.traits import Feature, traits_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.studies.accuracy.run_tables import RL_RUNS, published_runs, read_runs
from simulator.studies.accuracy.validation import validate

JOB = {
    "model": {"preset": "llama3.1-8b", "layers": 2},
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 8, "micro": 1, "seq_len": 4096},
}


def summary(**overrides):
    return simulator.run(JOB, {k.replace("__", "."): v for k, v in overrides.items()}).summary()


def half_width(figures):
    low, high = figures["step_time_range_s"]
    return (high - low) / 2 / figures["step_time_s"]


def test_a_familys_range_from_the_others_holds_four_runs_in_five():
    held, widths = [], []
    for run in measured_runs():
        others = [each for each in measured_runs() if each.family != run.family]
        low, high = published_spread(
            run.traits, run.traffic_share, run.predicted_s, others, run.host_share
        ).factors
        held.append(low <= run.measured_s / run.predicted_s <= high)
        widths.append((high - low) / 2)
    assert 0.75 <= mean(held) <= 0.85
    assert median(widths) <= 0.18


def test_the_range_of_normal_errors_is_their_quantiles():
    errors, like = NormalDist(0.05, 0.1), measured_runs()[0]
    runs = [
        replace(like, measured_s=like.predicted_s * exp(error)) for error in errors.quantiles(1000)
    ]
    low, high = published_spread(like.traits, 0.3, 1.0, runs).factors
    assert low == pytest.approx(exp(errors.inv_cdf(0.09)), rel=0.01)
    assert high == pytest.approx(exp(errors.inv_cdf(0.91)), rel=0.01)


def test_the_table_of_left_out_runs_is_of_the_published_runs():
    published, left_out = published_runs(), measured_runs()
    assert [(r.id, r.measured.step_time) for r in published] == [
        (r.id, r.measured_s) for r in left_out
    ]
    assert [traits_of(r.setup()) for r in published[::25]] == [r.traits for r in left_out[::25]]


def test_the_simulator_still_predicts_what_it_did_when_that_table_was_written():
    then_s = json.loads((Path(__file__).parents[1] / "data/left_out_probes.json").read_text())
    probes = [run for run in published_runs() if run.id in then_s]
    assert {run.family for run in probes} == {run.family for run in measured_runs()}
    now_s = {run.id: simulate(run.setup()).step_time_s for run in probes}
    assert now_s == pytest.approx(then_s, rel=0.005), "left_out.csv is stale: run `make refit`"


def test_the_range_leans_to_the_slow_side_and_names_its_runs():
    figures = summary()
    (low, high), step_s = figures["step_time_range_s"], figures["step_time_s"]
    assert 0 < step_s - low < high - step_s
    assert "published runs are like this job" in figures["evidence"]
    assert "No run checks" not in figures["evidence"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"cluster__preset": "mi300x"}, "the MI300X"),
        ({"cluster__gpu__flops": 3e15}, "a peak FLOP/s of your own"),
        ({"training__precision": "tf32"}, "tf32"),
        ({"training__framework": "textbook"}, "the textbook framework"),
    ],
)
def test_what_no_run_checks_is_named_and_widens_the_range(change, named):
    figures = summary(**change)
    assert f"No run checks {named}" in figures["evidence"]
    assert half_width(figures) > half_width(summary())


@pytest.mark.parametrize(
    ("preset", "is_checked"),
    [("tpu-v4", False), ("tpu-v6e", False), ("tpu-v5p", True), ("h800", True)],
)
def test_a_chip_is_not_checked_by_another_generation_that_shares_its_constants(preset, is_checked):
    evidence = summary(cluster__preset=preset)["evidence"]
    assert (f"No run checks the {preset.upper()}" not in evidence) == is_checked


def test_a_range_widens_where_the_host_sets_the_pace():
    like = measured_runs()[0]
    runs = [replace(run, host_share=0) for run in measured_runs()]
    free, bound = (published_spread(like.traits, 0, 1, runs, host).factors for host in (0, 0.5))
    assert bound[0] < 0.9 * free[0]
    assert bound[1] > 1.05 * free[1]


def test_runs_are_not_like_a_job_that_differs_in_what_decides_its_step():
    run = measured_runs()[0]
    runs, traits = [replace(run, traffic_share=0, host_share=0)], run.traits
    assert "like this job" in published_evidence(traits, 0.1, 0.05, runs)
    offloads = replace(traits, features=frozenset({Feature("offload", "optimizer")}))
    elsewhere = replace(run, traits=replace(offloads, framework="deepspeed"))
    for job, named in (
        ((traits, 0.6, 0), "whether the network sets the pace"),
        ((traits, 0, 0.5), "whether the host sets the pace"),
        ((offloads, 0, 0), "offloaded optimizer"),
    ):
        evidence = published_evidence(*job, [*runs, elsewhere])
        assert "like this job" not in evidence
        assert named in evidence


@pytest.mark.parametrize(
    ("link", "named"),
    [({"latency": 0.03}, "distant sites"), ({"bandwidth": 1.25e9}, "links under 40 Gb/s")],
)
def test_no_run_is_like_a_job_on_far_or_slow_links(link, named):
    graph = prepare(JOB, {"cluster.gpus": 16, "batch.global": 16}).hardware.portable_graph()
    for *_, edge in graph.edges(data=True):
        edge |= link if edge["tier"] == "nic" else {}
    job = JOB | {"cluster": {"graph": graph}}
    evidence = simulator.run(job, {"batch.global": 16}).summary()["evidence"]
    assert "like this job" not in evidence
    assert named in evidence


def test_the_range_of_natural_routing_reaches_a_step_measured_on_real_data():
    """Megatron-Bridge's card for Qwen3-30B-A3B gives 12.36 s on eight GB200s."""
    job = {"model": "qwen3-30b-a3b", "cluster": {"preset": "gb200-nvl72", "gpus": 8}}
    job |= {"batch": {"global": 512, "micro": 4, "seq_len": 4096}, "parallel": {"ep": 8, "zero": 1}}
    job["training"] = {"dispatcher": "hybridep", "precision": "mxfp8", "fp8_gather": True}
    natural = simulator.run(job).summary()
    forced = simulator.run(job, {"model.routing.spread": 0}).summary()
    assert max(1.15 * forced["step_time_range_s"][1], 12.36) < natural["step_time_range_s"][1]
    assert "natural routing" in natural["evidence"]


def test_nothing_is_uncertain_with_ideal_gpus_or_given_times():
    for figures in (summary(cluster__preset="ideal"), simulator.run("classroom-1f1b").summary()):
        assert figures["step_time_range_s"] is None
        assert figures["evidence"]


def test_published_pairs_that_we_call_come_out_in_that_order():
    called, close = [], []
    for a, b in combinations([run for run in measured_runs() if run.group], 2):
        if (a.family, a.group) == (b.family, b.group):
            is_right = (a.predicted_s < b.predicted_s) == (a.measured_s < b.measured_s)
            is_close = too_close(a.traits, b.traits, a.predicted_s / b.predicted_s)
            (close if is_close else called).append(is_right)
    assert mean(called) > 0.85 > mean(close)


def test_jobs_on_different_chips_need_a_wider_gap():
    one = measured_runs()[0].traits
    other_layout = replace(one, layout=(2, 1, 1, 4, 0))
    assert 1 < margin(one, one) < margin(one, other_layout)
    assert margin(one, other_layout) < margin(one, replace(one, architecture="hopper"))


def test_a_post_training_range_rests_on_rl_runs_alone():
    grpo = {"training__framework": "megatron", "post_training__method": "grpo"}
    figures = summary(**grpo, post_training__responses__mean=100)
    assert "published RL runs are" in figures["evidence"]
    assert half_width(figures) > half_width(summary(training__framework="megatron"))
    assert summary(post_training__method="dpo")["evidence"].startswith("No run checks DPO")
    distilled = summary(post_training__method="distillation", post_training__teacher=JOB["model"])
    assert distilled["evidence"].startswith("No run checks distillation")
    assert margin(*[measured_runs(True)[0].traits] * 2) > margin(*[measured_runs()[0].traits] * 2)


def test_the_rl_runs_are_predicted_as_when_their_table_was_written():
    runs, left_out = read_runs(RL_RUNS), measured_runs(post_training=True)
    assert [(r.id, r.measured.step_time) for r in runs] == [(r.id, r.measured_s) for r in left_out]
    assert median(abs(run.predicted_s / run.measured_s - 1) for run in left_out) < 0.2
    for number in (1, 4, 22, 42):  # separate pools, experts, and each framework
        row = validate([runs[number]], {}, lambda doing, done: None)["runs"][0]
        assert row["step_time_s"] == pytest.approx(left_out[number].predicted_s, rel=0.15)
    assert [*row["phase_errors"]] == ["generation", "update", "sync"]
    assert abs(row["phase_errors"]["update"]) < 0.25
