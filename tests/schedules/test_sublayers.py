"""Models as sequences of sublayers, Mamba-2 among them, and microbatches that differ in shape."""

import numpy as np
import pytest
from helpers import LLAMA, SEQ_LEN, exactly, ideal, per_layer, refusal, step_s, summary

from schedules.layers.context import Microbatch
from schedules.step import build_workload
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

h, HEADS, DIM, STATE, GROUPS, CHUNK = 256, 16, 32, 64, 4, 32
SIZES = {"heads": HEADS, "head_dim": DIM, "state": STATE, "groups": GROUPS, "chunk": CHUNK}
MAMBA = {"layers": 2, "hidden": h, "vocab": 512, "layer_types": ["mamba"], "mamba": SIZES}
INNER = HEADS * DIM
PROJECTED = 2 * INNER + 2 * GROUPS * STATE + HEADS
PEAK_FLOPS = 100e12


def test_a_transformer_is_the_same_with_its_sublayers_listed():
    listed = summary(ideal(LLAMA | {"layer_types": "attention+mlp"}))
    apart = summary(ideal(LLAMA | {"layers": 4, "layer_types": ["attention", "mlp"]}))
    for key in ("parameters", "step_time_s", "peak_memory_bytes"):
        assert listed[key] == apart[key] == summary(ideal(LLAMA))[key]


def test_nemotron_3_nano_has_the_parameters_that_transformers_builds():
    assert summary("nemotron-3-nano", {"batch.global": 16})["parameters"] == 31_577_937_344


@pytest.mark.parametrize("length", [SEQ_LEN, 16 * SEQ_LEN])
def test_a_mamba_layer_is_linear_in_length(length):
    """Section 6.3 of arXiv:2405.21060 has the scan's four products."""
    scenario = ideal(MAMBA) | {"batch": {"global": 1, "seq_len": length}}
    projections = 2 * h * (PROJECTED + INNER)
    states = 2 * CHUNK * STATE * GROUPS + 2 * STATE * INNER
    scan = states + 2 * STATE * INNER + 2 * CHUNK * INNER
    flops = length * (3 * (projections + scan) + states)  # the backward makes the states again
    assert per_layer(lambda s: s["step_time_s"], scenario) == exactly(flops / PEAK_FLOPS)


@pytest.mark.parametrize(("axis", "elements"), [("tp", 4 * h), ("cp", (PROJECTED + INNER))])
def test_a_mamba_layers_traffic_under_each_axis(axis, elements):
    """In both passes, tp gathers and scatters the stream, and cp regroups around the scan."""
    sent = per_layer(lambda s: s["sent_bytes"][axis], ideal(MAMBA, 2, **{axis: 2}))
    assert sent == pytest.approx(SEQ_LEN * elements * 2 / 2)


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"model.layer_types": ["mamba", "lstm"]}, "model.layer_types", "not a sublayer"),
        ({"model.layer_types": ["mamba"] * 3}, "model.layer_types", "3 items for 2 layers"),
        ({"model.layer_types": ["mamba+attention"]}, "model.heads", "missing"),
        ({"model.layer_types": ["mamba+experts"]}, "model.experts", "missing"),
        ({"model.mamba": None}, "model.mamba.heads", "missing"),
        ({"model.mamba.groups": 3}, "model.mamba.groups", "does not divide"),
        ({"parallel.tp": 8}, "parallel.tp", "groups of a Mamba layer"),
        ({"parallel.ep": 2}, "parallel.ep", "no experts"),
    ],
)
def test_what_a_hybrid_cannot_be_is_refused(changes, key, words):
    problem = refusal(ideal(MAMBA, 8), changes)
    assert problem.key == key and words in problem.cause


def run_on(scenario, data):
    setup = prepare(scenario)
    workload = build_workload(setup.job, setup.pipeline.orders, setup.pipeline.split, data=data)
    return workload, simulate(setup, rewrite=lambda _: workload).step_time_s


def test_each_microbatch_costs_what_its_own_shape_does():
    short, long = Microbatch(1, 64), Microbatch(1, 512)
    alone = [step_s(ideal(LLAMA), {"batch.seq_len": each.seq_len}) for each in (short, long)]
    assert run_on(ideal(LLAMA, 1, 2), [[short, long]])[1] == exactly(sum(alone))


def test_replicas_wait_for_the_longest_and_equal_ones_share_a_program():
    whole, halves = Microbatch(1, SEQ_LEN), Microbatch(1, SEQ_LEN, (64, 64))
    workload, time_s = run_on(ideal(LLAMA, 3), [[halves], [whole], [halves]])
    np.testing.assert_array_equal(workload.program_of, [0, 1, 0])
    assert time_s == exactly(step_s(ideal(LLAMA, 3)))
    saved_flops = 3 * LLAMA["layers"] * 4 * LLAMA["hidden"] * (SEQ_LEN**2 - 2 * 64**2) / 2
    assert run_on(ideal(LLAMA), [[halves]])[1] == exactly(time_s - saved_flops / PEAK_FLOPS)
