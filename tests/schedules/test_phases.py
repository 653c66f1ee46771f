"""Steps made of phases, against closed forms on ideal GPUs."""

import pytest
from helpers import LLAMA, SEQ_LEN, exactly, ideal, profiled

from schedules.build import modes
from schedules.build.laid_out import lay_out
from schedules.build.workload import Phase, workload_of
from schedules.ops import Compute, Transfer
from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

MS = 1e-3


def laid_out(scenario):
    setup = prepare(scenario)
    return lay_out(setup.job, setup.pipeline.orders, setup.pipeline.split)


def training(model):
    return [Phase(model, modes.train), Phase(model, modes.update)]


def run(scenario, phases, steps=1, **options):
    """The summary of these phases on the scenario's cluster."""
    setup = prepare(scenario, {"steps": steps})
    workload = workload_of(phases, steps + setup.warmup_steps)
    return summary_of(simulate(setup, rewrite=lambda _: workload, **options))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zb-h1"])
def test_forwards_alone_fill_and_drain_a_pipeline_and_save_nothing(schedule):
    scenario = ideal(profiled(4, saved="1 GB"), 4, 6, pp=4, schedule=schedule)
    found = run(scenario, [Phase(laid_out(scenario), modes.forward_only)])
    assert found["step_time_s"] == exactly((6 + 4 - 1) * MS)
    assert found["peak_memory_bytes"] == 1e9  # one layer of one microbatch is in flight


@pytest.mark.parametrize("keys", [{}, {"recompute": "full", "keep": ["q", "attention"]}])
def test_a_forward_is_a_third_of_the_flops_and_holds_two_bytes_a_weight(keys):
    scenario, plain = ideal(LLAMA, 1, 2, training=keys), ideal(LLAMA, 1, 2)
    found = run(scenario, [Phase(laid_out(scenario), modes.forward_only)])
    trained = run(plain, training(laid_out(plain)))
    assert found["step_time_s"] == exactly(trained["step_time_s"] / 3, 50)
    deep = ideal(LLAMA | {"layers": 9}, 1, 2, training=keys)
    deeper = run(deep, [Phase(laid_out(deep), modes.forward_only)])
    in_flight = [each["peak_memory_bytes"] - 2 * each["parameters"] for each in (found, deeper)]
    assert in_flight[0] == in_flight[1] > 0


def test_sharded_weights_are_gathered_once_for_a_forward():
    scenario = ideal(LLAMA, 4, zero=3)
    found = run(scenario, [Phase(laid_out(scenario), modes.forward_only)])
    assert found["sent_bytes"]["dp"] == pytest.approx(2 * found["parameters"] * 3 / 4)


def test_phases_add_and_only_another_model_takes_more_memory():
    scenario = ideal(profiled(2, parameters=1000), 1, 3)
    policy, reference = laid_out(scenario), laid_out(scenario)
    alone = run(scenario, training(policy))
    for model, more_bytes in ((policy, 0), (reference, 2 * 2000)):
        found = run(scenario, [Phase(model, modes.forward_only), *training(policy)])
        assert found["step_time_s"] == exactly(3 * 2 * (1 + 3) * MS)
        assert found["peak_memory_bytes"] == alone["peak_memory_bytes"] + more_bytes


@pytest.mark.parametrize("fold", [True, False])
def test_each_model_communicates_on_its_own_mesh(fold):
    """A ring all-reduce sends 2(n − 1)/n of its buffer, so the bytes tell each group's size."""
    narrow, wide = ideal(LLAMA, 4, tp=2), ideal(LLAMA, 4, tp=4)
    phases = [Phase(laid_out(each), modes.forward_only) for each in (narrow, wide)]
    found = run(narrow, phases, fold=fold)
    apart = [run(scenario, [phase]) for scenario, phase in zip((narrow, wide), phases)]
    assert found["step_time_s"] == exactly(sum(each["step_time_s"] for each in apart))
    # The embedding and each sublayer sum the stream once, and the loss sums three vectors.
    summed = SEQ_LEN * ((2 * LLAMA["layers"] + 1) * LLAMA["hidden"] * 2 + 3 * 4)
    assert found["sent_bytes"]["tp"] == pytest.approx(summed * 2 * (1 / 2 + 3 / 4))


def test_named_phases_add_up_to_the_step_in_a_pipeline():
    scenario = ideal(profiled(4), 4, 6, pp=4)
    model = laid_out(scenario)
    phases = [Phase(model, modes.forward_only, name="reference")]
    phases += [each._replace(name="update") for each in training(model)]
    found = run(scenario, phases, steps=2)
    assert found["phases_s"]["reference"] <= (6 + 4 - 1) * MS + 1e-9
    assert sum(found["phases_s"].values()) == exactly(found["step_time_s"])


def test_a_pipelined_model_follows_one_that_is_not():
    flat, deep = ideal(profiled(4), 2, 3), ideal(profiled(4), 2, 3, pp=2)
    found = run(flat, [Phase(laid_out(flat), modes.forward_only), *training(laid_out(deep))])
    assert found["step_time_s"] == exactly((3 * 4 + (3 + 2 - 1) * 2 * 3) * MS)


@pytest.mark.parametrize(("every", "first", "times"), [(1, 0, 6), (3, 2, 2), (6, 5, 1), (4, 0, 2)])
def test_a_phase_with_a_period_runs_only_in_its_steps(every, first, times):
    """The phase is DiLoCo's outer step in outline: a sum over the replicas, and an update."""
    total = Transfer(name="sum", kind="all_reduce", size_bytes=600, role="dp", axis="dp")
    outer = ((total,), (Compute(name="outer", time_s=12 * MS),))
    scenario = ideal(profiled(1), 2)
    model = laid_out(scenario)
    phase = Phase(model, lambda out, _: modes.in_turn(out, outer), every, first)
    found = run(scenario, [*training(model), phase], steps=6)
    assert found["step_time_s"] == exactly((3 + 12 * times / 6) * MS)
    assert found["sent_bytes"]["dp"] == pytest.approx(600 * times / 6)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zb-v", "dualpipe", "dualpipe-v"])
def test_forwards_before_training_add_their_work_and_messages_under_any_order(schedule):
    scenario = ideal(profiled(8, output="1 kB"), 4, 8, pp=4, schedule=schedule)
    model = laid_out(scenario)
    alone = run(scenario, training(model), steps=2)
    found = run(scenario, [Phase(model, modes.forward_only), *training(model)], steps=2)
    assert found["step_time_s"] >= 8 * 2 * (1 + 3) * MS
    assert found["sent_bytes"]["pp"] == pytest.approx(1.5 * alone["sent_bytes"]["pp"])
