"""Every view of a post-training step shows its phases and its tail as `ops()` has them."""

import json
from functools import cache

import pytest

import simulator
from simulator.views.data.chart import chart_of
from simulator.views.data.facts import facts_of

# Four replicas write one response each, so each one's time follows its own length.
JOB = {
    "model": {"preset": "qwen3-8b", "layers": 2, "vocab": 8192},
    "cluster": {"preset": "dgx-h100", "gpus": 4},
    "batch": {"global": 4, "seq_len": 4200},
    "post_training": {"method": "grpo", "prompt_len": 200, "responses": {"mean": 1000}},
}
APART = {"cluster.gpus": 8, "post_training.generation.gpus": 4}
PLACEMENTS = {
    "shared": {},
    "tensor-parallel": {"cluster.gpus": 8, "parallel.tp": 2, "post_training.generation.tp": 2},
    "a pipeline, with idle replicas": {"cluster.gpus": 8, "parallel.pp": 2},
    "separate": APART,
    "separate, with idle replicas": APART | {"batch.global": 2, "parallel.tp": 2},
    "stale": APART | {"post_training.staleness": 1},
}
each_placement = pytest.mark.parametrize("placement", PLACEMENTS)


@cache
def run(placement):
    return simulator.run(JOB, PLACEMENTS[placement])


def idle_s(placement):
    """The time from each generating rank's last op of generation to the last of them all."""
    result = run(placement)
    gpus, generation_s = result.summary()["gpus"], result.summary()["phases_s"]["generation"]
    ranks = range(4 if "post_training.generation.gpus" in PLACEMENTS[placement] else 0, gpus)
    ops = result.ops(ranks)
    ops = ops[ops["name"].isin(["decode", "all-reduce", "all-gather"])]
    done_s = ops[ops["end_s"] <= generation_s].groupby("rank")["end_s"].max()
    return {rank: generation_s - done_s.get(rank, 0) for rank in ranks}


@each_placement
def test_the_tail_is_the_wait_for_the_last_replica_in_the_summary_and_the_timeline(placement):
    result, idle = run(placement), idle_s(placement)
    summary = result.summary()
    assert summary["tail_s"] == pytest.approx(sum(idle.values()) / summary["gpus"])
    assert summary["tail_s"] > 0.15 * summary["step_time_s"]
    rows = chart_of(result._outcome).rows
    drawn = {
        row.rank: sum(bar.end_s - bar.start_s for bar in row.drawing.bars if bar.kind == "tail")
        for row in rows
        if row.stream == "compute"
    }
    assert drawn == pytest.approx({rank: idle.get(rank, 0) for rank in drawn})
    named = {c.text for row in rows if row.stream == "phase" for c in row.drawing.captions}
    assert named == {"generation", "log-probs", "update", "weight sync"}


@each_placement
def test_the_report_adds_up_and_names_the_tail(placement):
    facts = facts_of(run(placement)._outcome)
    assert sum(part.share for part in facts.time) == pytest.approx(1)
    capacity = run(placement)._outcome.fullest.gpu.memory_bytes
    highest = max(part.share for part in facts.phase_memory) * capacity
    assert highest == pytest.approx(facts.summary["peak_memory_bytes"])
    text = " ".join(repr(run(placement)).split())
    for words in ("Time by phase", "Memory by phase", "the longest response", "log-normal"):
        assert words in text


def test_a_large_job_shows_its_first_and_last_replicas_and_its_trainer():
    keys = {"cluster.gpus": 16, "batch.global": 16, "post_training.generation.gpus": 8}
    result = simulator.run(JOB, keys)
    ops = result.ops(range(8, 16))
    done_s = ops[ops["name"] == "decode"].groupby("rank")["end_s"].max()
    *replicas, trainer = (r.rank for r in chart_of(result._outcome).rows if r.stream == "compute")
    assert [done_s[replicas[0]], done_s[replicas[-1]]] == [done_s.min(), done_s.max()]
    assert trainer < 8


def test_a_trace_names_the_phases_and_counts_the_tokens(tmp_path):
    run("shared").write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    phases = {e["name"]: e["dur"] for e in events if e.get("cat") == "phase"}
    assert phases["update"] / 1e6 == pytest.approx(run("shared").summary()["phases_s"]["update"])
    stretches = [e["args"] for e in events if e.get("cat") == "generation"]
    assert sum(each["tokens"] for each in stretches) == pytest.approx(4 * 1000, abs=2)
    assert {each.get("batch") for each in stretches} == {None, 1}


def test_compare_names_the_quickest_placement():
    vary = {"post_training.generation.gpus": [0, 2], "post_training.staleness": [0, 1]}
    comparison = simulator.compare(JOB, vary=vary)
    table = comparison.table.set_index("generates_on")
    assert set(table.index) == {"shared GPUs", "2 separate GPUs", "2 separate GPUs, 1 step stale"}
    said = " ".join(repr(comparison).split())
    assert f"quickest when it generates on {table['step_time_s'].idxmin()};" in said
    *in_turn, _ = table.filter(like="phase_").sum(axis=1)
    stale_s = table["phase_generation_s"].iloc[-1] + table["phase_sync_s"].iloc[-1]
    assert list(table["step_time_s"]) == pytest.approx([*in_turn, stale_s], rel=1e-4)


def test_a_sweep_stores_its_phases_and_finds_the_responses_file(tmp_path):
    (tmp_path / "lengths.txt").write_text("300\n")
    job = JOB | {"post_training": {"method": "grpo", "responses": {"lengths": "lengths.txt"}}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    vary, options = {"post_training.reference": [False, True]}, {"out": tmp_path / "table.csv"}
    first, resumed = (
        simulator.sweep(tmp_path / "job.yaml", vary, workers=1, **options) for _ in range(2)
    )
    assert list(first["phase_reference_s"] > 0) == [False, True]
    assert list(first.filter(like="phase_").sum(axis=1)) == pytest.approx(
        list(first["step_time_s"]), rel=1e-3
    )
    assert resumed.equals(first)
