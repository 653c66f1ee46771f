"""Bubbles, held microbatches and stage traffic against their closed forms."""

import pytest
from helpers import (
    GPT,
    MS,
    SEQ_LEN,
    UNIT_COSTS,
    exactly,
    ideal,
    profiled,
    refusal,
    step_s,
    summary,
)

import simulator

SHAPES = [(2, 1), (3, 7), (4, 4), (4, 16), (8, 3)]


def pipeline(schedule, p, m, chunks=1, **profile):
    return ideal(profiled(p * chunks, **profile), p, m, pp=p, schedule=schedule)


def layers_by_stage(scenario):
    ops = simulator.run(scenario).ops().query("kind == 'compute' and phase == 'F'")
    stages = ops["stage"].max() + 1
    ops = ops[ops["layer"].between(0, scenario["model"]["layers"] - 1)]
    return [ops[ops["stage"] == stage]["layer"].nunique() for stage in range(stages)]


@pytest.mark.parametrize(("p", "m"), SHAPES)
def test_one_microbatch_at_a_time_keeps_one_rank_busy(p, m):
    assert summary(pipeline("naive", p, m))["bubble_fraction"] == pytest.approx((p - 1) / p)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("p", "m"), SHAPES)
def test_gpipe_and_1f1b_have_the_same_bubble(schedule, p, m):
    figures = summary(pipeline(schedule, p, m, backward_input="3ms"))
    assert figures["bubble_fraction"] == pytest.approx((p - 1) / (m + p - 1))
    assert figures["step_time_s"] == exactly((m + p - 1) * 5 * MS)


@pytest.mark.parametrize("schedule", ["interleaved", "looped-bfs"])
@pytest.mark.parametrize("v", [2, 3])
def test_chunks_divide_the_idle_time(schedule, v):
    figures = summary(pipeline(schedule, 4, 8, v), {"parallel.virtual_stages": v})
    assert figures["breakdown_s"]["compute"] == exactly(8 * v * 3 * MS)
    assert figures["breakdown_s"]["bubble"] == exactly((4 - 1) * 3 * MS)


@pytest.mark.parametrize("m", [16, 24])
@pytest.mark.parametrize(("schedule", "idle_ms"), [("1f1b", 21), ("zb-h1", 7), ("dualpipe", 6)])
def test_idle_time_on_8_ranks(schedule, idle_ms, m):
    assert summary(pipeline(schedule, 8, m))["breakdown_s"]["bubble"] == exactly(idle_ms * MS)


@pytest.mark.parametrize(("p", "m"), [(2, 3), (4, 7), (4, 12), (8, 16)])
@pytest.mark.parametrize("steps", [1, 3])
def test_zb_h2_has_no_bubble_unless_its_steps_are_kept_apart(p, m, steps):
    scenario = pipeline("zb-h2", p, m)
    assert step_s(scenario, {"training.overlap.steps": False}) == exactly((3 * m + p - 1) * MS)
    figures = summary(scenario, {"steps": steps})
    assert figures["step_time_s"] == exactly(3 * m * MS)
    assert figures["bubble_fraction"] == 0


def test_overlapping_steps_leaves_the_bubble_of_1f1b():
    scenario = pipeline("1f1b", 4, 8)
    assert step_s(scenario, {"training.overlap.steps": True}) == step_s(scenario)


@pytest.mark.parametrize(("p", "m"), [*SHAPES, (4, 32)])
def test_gpipe_holds_every_microbatch_and_1f1b_at_most_one_a_later_stage(p, m):
    def held(schedule):
        return list(simulator.run(pipeline(schedule, p, m, saved=1)).ranks["activations_bytes"])

    assert held("gpipe") == [m] * p
    assert held("1f1b") == [min(m, p - i) for i in range(p)]


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 7), (4, 16), (8, 15)])
def test_zb_h2_holds_at_most_twice_as_much_as_1f1b(p, m):
    assert summary(pipeline("zb-h2", p, m, saved=1))["peak_memory_bytes"] == 2 * p - 1


def test_each_boundary_carries_the_hidden_states_once_each_way():
    ranks = simulator.run(ideal(GPT | {"layers": 4}, 4, 5, micro=3, pp=4)).ranks
    size = 2 * 3 * SEQ_LEN * GPT["hidden"]
    assert list(ranks["sent_bytes"]) == [5 * size * neighbours for neighbours in (1, 2, 2, 1)]


@pytest.mark.parametrize(
    ("schedule", "boundaries"), [("1f1b", 3), ("interleaved", 7), ("zb-v", 6), ("dualpipe-v", 6)]
)
def test_chunks_add_boundaries_but_the_turn_of_a_v_is_free(schedule, boundaries):
    figures = summary(pipeline(schedule, 4, 8, chunks=2, output="1MB"))
    assert 4 * figures["sent_bytes"]["pp"] == 8 * 2 * boundaries * 1e6


def test_transfers_lengthen_only_the_filling_and_draining_of_gpipe():
    scenario = pipeline("gpipe", 4, 8, output="1MB")
    overlapped_s = step_s(scenario, {"cluster.nic_bandwidth": "2GB/s"})
    assert overlapped_s == exactly((33 + 2 * 3 * 0.5) * MS)
    blocking = {"cluster.nic_bandwidth": "2GB/s", "training.overlap.pp": False}
    assert step_s(scenario, blocking) == exactly(overlapped_s + 2 * 7 * 0.5 * MS)


@pytest.mark.parametrize("slow", range(4))
def test_the_slowest_stage_sets_the_pace(slow):
    doubled = dict.fromkeys(UNIT_COSTS, "2ms")
    model = {"profile": [doubled if stage == slow else UNIT_COSTS for stage in range(4)]}
    for schedule in ("gpipe", "1f1b"):
        short, long = (step_s(ideal(model, 4, m, pp=4, schedule=schedule)) for m in (16, 20))
        assert long - short == exactly(4 * 6 * MS)


def test_dualpipe_stores_every_stage_twice_and_sums_the_two_gradients():
    single, dual, folded = (
        summary(pipeline(schedule, 4, 8, chunks=2, parameters=1e6))
        for schedule in ("1f1b", "dualpipe", "dualpipe-v")
    )
    assert single["memory_bytes"]["parameters"] == folded["memory_bytes"]["parameters"] == 4e6
    assert dual["memory_bytes"]["parameters"] == 8e6
    assert (single["sent_bytes"]["dp"], dual["sent_bytes"]["dp"]) == (0, 8e6)


def test_the_two_ends_sum_the_gradient_of_a_tied_embedding():
    scenario = ideal(GPT | {"layers": 4}, 4, 4, pp=4)
    untied, tied = (
        simulator.run(scenario, {"model.tied_embeddings": ties}).ranks for ties in (False, True)
    )
    table = 2 * GPT["vocab"] * GPT["hidden"]
    assert list(tied["sent_bytes"] - untied["sent_bytes"]) == [table, 0, 0, table]


def test_an_even_split_differs_by_at_most_one_layer():
    assert sorted(layers_by_stage(ideal(GPT | {"layers": 10}, 4, pp=4))) == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("layers", "how", "split"),
    [
        (14, "ends-lighter", [3, 4, 4, 3]),
        (2, "ends-lighter", [0, 1, 1, 0]),
        (10, [1, 5, 2, 2], [1, 5, 2, 2]),
    ],
)
def test_layers_go_where_the_split_says(layers, how, split):
    assert layers_by_stage(ideal(GPT | {"layers": layers}, 4, pp=4, layer_split=how)) == split


def test_a_balanced_split_evens_out_time():
    model = {"layers": 7, "profile": [{"forward": f"{ms}ms"} for ms in (4, 1, 1, 1, 1, 2, 2)]}
    assert layers_by_stage(ideal(model, 3, pp=3, layer_split="balanced")) == [1, 4, 2]


def test_a_balanced_split_is_as_fast_as_the_best_one_under_a_heavy_head():
    scenario = ideal(GPT | {"layers": 8, "vocab": 12_800}, 2, 32, pp=2)
    by_hand = [step_s(scenario, {"parallel.layer_split": [n, 8 - n]}) for n in range(1, 9)]
    assert step_s(scenario, {"parallel.layer_split": "balanced"}) == min(by_hand)
    assert min(by_hand) < step_s(scenario)


def test_a_split_that_loses_layers_is_refused():
    problem = refusal(ideal(profiled(8), 2, pp=2, layer_split=[3, 4]))
    assert problem.key == "parallel.layer_split"
    assert "7" in problem.cause and "8" in problem.fix


@pytest.mark.parametrize("zero", range(4))
def test_splitting_the_backward_changes_neither_work_nor_traffic(zero):
    whole, split = (
        summary(ideal(GPT | {"layers": 4}, 4, 4, pp=2, zero=zero, schedule=schedule))
        for schedule in ("1f1b", "zb-h1")
    )
    assert split["breakdown_s"]["compute"] == exactly(whole["breakdown_s"]["compute"], ns=30)
    assert split["sent_bytes"] == whole["sent_bytes"]
