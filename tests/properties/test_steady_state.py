"""A replay that leaves out repeats gives the figures of the whole one."""

import pandas as pd
import pytest
from hypothesis import assume, given
from strategies import at_one_site, examples

import simulator
from schedules.pipelines.periods import shortened
from schedules.pipelines.registry import AUTO, orders_of
from simulator.outcome.abridged import AbridgedOutcome
from simulator.result import Result
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.abridged import simulate_briefly
from simulator.simulation.jobs import simulate


def assert_same_figures(brief, whole):
    assert brief.critical_path_s == whole.critical_path_s
    assert brief.mean_overlap_s == whole.mean_overlap_s
    for ours, theirs in zip(brief.classes, whole.classes, strict=True):
        for figure in ("start_ns", "end_ns", "last_end_ns", "time_ns", "peak"):
            assert getattr(ours, figure) == getattr(theirs, figure), figure
        assert ours.usage.sent_bytes == theirs.usage.sent_bytes
        assert ours.usage.recompute_flops == theirs.usage.recompute_flops
    assert brief.step_time_s == whole.step_time_s
    assert brief.host_memory == whole.host_memory
    pd.testing.assert_frame_equal(Result(brief).links, Result(whole).links, rtol=1e-9)


@pytest.mark.parametrize("many", ["microbatches", "steps"])
@examples(4)
@given(at_one_site())
def test_leaving_out_repeats_changes_nothing(many, scenario):
    parallel, micro = scenario["parallel"], scenario["batch"]["micro"]
    assume(parallel["schedule"] != AUTO and not scenario["batch"].get("documents"))
    if many == "steps":
        scenario["steps"] = 21
    else:
        scenario["batch"]["global"] = parallel["dp"] * micro * 48
    try:
        setup = prepare(scenario)
    except simulator.ScenarioError:
        assume(False)
    brief = simulate_briefly(setup)
    assume(isinstance(brief, AbridgedOutcome))
    assert_same_figures(brief, simulate(setup))


def test_a_million_sequences_under_fsdp_take_the_ops_of_a_few():
    def run(microbatches):
        return simulate_briefly(
            prepare("olmo-7b", {"model.layers": 2, "batch.global": 512 * microbatches})
        )

    four, five, many = map(run, (4, 5, 2048))
    assert many.record.system.op_count < 3 * five.record.system.op_count
    assert many.span_ns == four.span_ns + 2044 * (five.span_ns - four.span_ns)


def test_a_result_lists_the_ops_that_were_left_out():
    result = simulator.run("classroom-1f1b", {"batch.global": 100})
    assert isinstance(result._brief, AbridgedOutcome)
    step_s = result.summary()["step_time_s"]
    assert step_s == pytest.approx((100 + 3) * 0.003)
    assert result.ops()["end_s"].max() == result.critical_path["end_s"].max() == step_s


def test_a_result_keeps_the_prices_of_a_cost_model_that_changes_later():
    factors = [1]

    class Scaled(simulator.CostModel):
        def op_s(self, op):
            return factors[-1] * super().op_s(op)

    result = simulator.run("classroom-1f1b", {"batch.global": 100, "cost_model": Scaled})
    factors.append(2)
    assert result.ops()["end_s"].max() == pytest.approx((100 + 3) * 0.003)


def test_bytes_that_come_in_thirds_are_the_same_to_the_last_digit():
    model = {"layers": 9, "hidden": 1024, "heads": 8, "vocab": 8000}
    cluster = {"preset": "dgx-h100", "gpus": 3, "gpus_per_node": 2}
    job = {"model": model, "cluster": cluster, "batch": {"global": 288, "seq_len": 2048}}
    brief = simulate_briefly(prepare(job, {"training.framework": "torchtitan", "batch.micro": 1}))
    assert isinstance(brief, AbridgedOutcome)
    assert brief.mean_sent_bytes == brief.whole.mean_sent_bytes


def test_a_function_with_the_name_of_a_shipped_schedule_keeps_its_own_order():
    def swapped(ranks, microbatches, chunks):
        first, last = orders_of("1f1b", ranks, microbatches, chunks, "megatron")
        return [first, [each._replace(microbatch=each.microbatch ^ 1) for each in last]]

    swapped.__name__ = "1f1b"
    keys = {"batch.global": 100, "cluster.gpus": 2, "parallel.pp": 2, "parallel.schedule": swapped}
    setup = prepare("classroom-1f1b", keys)
    assert_same_figures(simulate_briefly(setup), simulate(setup))


@pytest.mark.parametrize("at_s", [0, 0.2])
def test_only_a_fault_that_never_changes_leaves_a_steady_state(at_s):
    slow = {"kind": "straggler", "rank": 1, "slowdown": 1.5, "at": at_s}
    setup = prepare("classroom-1f1b", {"batch.global": 100, "faults": [slow]})
    brief, whole = simulate_briefly(setup), simulate(setup)
    assert isinstance(brief, AbridgedOutcome) == (at_s == 0)
    assert_same_figures(brief, whole)
    assert_same_figures(brief.healthy, whole.healthy)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_deepspeed_reaches_a_steady_state_at_every_stage(zero):
    keys = {"training.framework": "deepspeed", "parallel.zero": zero, "model.layers": 3}
    setup = prepare("olmo-7b", keys | {"batch.global": 512 * 24})
    brief = simulate_briefly(setup)
    assert isinstance(brief, AbridgedOutcome)
    assert_same_figures(brief, simulate(setup))


@pytest.mark.parametrize(
    ("name", "chunks", "repeats"),
    [("1f1b", 1, True), ("interleaved", 2, True), ("dualpipe", 2, True), ("gpipe", 1, False)],
)
def test_orders_are_shortened_only_where_one_period_fills_their_middle(name, chunks, repeats):
    def generate(microbatches):
        return orders_of(name, 4, microbatches, chunks, "megatron")

    short = shortened(generate(400), generate, 400, 8)
    assert bool(short) == repeats
    assert not short or (short.microbatches < 50 and short.orders == generate(short.microbatches))
