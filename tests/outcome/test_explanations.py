"""The critical path, overlap by axis, and what-ifs."""

import re
from itertools import pairwise
from unittest.mock import Mock

import pytest
from helpers import LLAMA, MS, exactly, ideal, profiled, summary
from hypothesis import given
from strategies import examples, scenarios

import simulator
from simulator.ops import collective, compute, recv, send
from simulator.outcome import critical_path

# Each layer's gradients take 3 ms to reduce, and its backward 4 ms.
DDP = ideal(
    profiled(6, backward_input="2ms", backward_weight="2ms", parameters="25M"),
    4,
    cluster={"nic_bandwidth": "25GB/s"},
)


def savings_s(scenario, overrides=None):
    result = simulator.run(scenario, overrides)
    table = result.what_if()
    return dict(zip(table["change"], result.summary()["step_time_s"] - table["step_time_s"]))


def test_the_path_follows_the_late_peer_and_skips_what_is_hidden():
    cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}
    hidden = collective("all_gather", "2MB", stream="dp")
    first = [hidden, compute("5ms", name="slow"), send("2MB", to=1)]
    second = [hidden, compute("1ms", name="quick"), recv(0), compute("3ms", name="last")]
    path = simulator.replay([first, second], cluster).critical_path
    assert list(path["name"]) == ["slow", "receive", "last"]
    assert list(path["rank"]) == [0, 1, 1]
    assert list(path["end_s"]) == pytest.approx([5 * MS, 7 * MS, 10 * MS])


def test_the_path_gets_through_transfers_that_take_no_time():
    instant = collective("all_reduce", "1MB")
    early, late = ([compute(time), instant, instant] for time in ("1ms", "3ms"))
    result = simulator.replay([[*early, compute("1ms")], late], {"preset": "ideal", "gpus": 2})
    assert list(result.critical_path["rank"]) == [1, 0]


def test_gpipes_path_crosses_every_stage_down_and_back():
    p, m = 4, 6
    result = simulator.run(ideal(profiled(p), p, m, pp=p, schedule="gpipe"))
    assert len(result.critical_path) == 2 * (m + p - 1)
    assert set(result.critical_path["rank"]) == set(range(p))
    assert f"takes {(p - 1) / (m + p - 1):.0%}" in result.summary()["explanation"][1]


def test_only_the_last_bucket_is_on_the_path_or_exposed():
    figures = summary(DDP)
    assert figures["critical_path_s"]["dp"] == pytest.approx(3 * MS)
    assert figures["overlap"]["dp"] == pytest.approx({"traffic_s": 18 * MS, "hidden_s": 15 * MS})
    assert summary(DDP, {"training.overlap.dp": False})["overlap"]["dp"]["hidden_s"] == 0


def test_a_straggler_is_named():
    fault = {"kind": "straggler", "rank": 2, "slowdown": 2}
    assert any("rank 2" in line for line in summary(DDP, {"faults": [fault]})["explanation"])


def test_what_ifs_gain_what_the_closed_forms_say():
    assert savings_s(DDP, {"training.overlap.dp": False}) == pytest.approx(
        {"overlap on": 15 * MS, "links twice as fast": 9 * MS}
    )
    pipeline = ideal(profiled(4), 4, 8, pp=4)
    assert savings_s(pipeline) == pytest.approx(
        {"no bubble": 3 * 3 * MS, "schedule zb-h1": 3 * 2 * MS}
    )
    assert savings_s(ideal(profiled(4), training={"recompute": "full"})) == pytest.approx(
        {"no recomputation": 4 * MS}
    )


@examples(40)
@given(scenarios())
def test_the_path_is_unbroken_and_as_long_as_the_step(scenario):
    result = simulator.run(scenario)
    figures, path = result.summary(), result.critical_path
    assert sum(figures["critical_path_s"].values()) == pytest.approx(figures["step_time_s"])
    assert all(a.end_s == b.start_s for a, b in pairwise(path.itertuples()))
    for axis, overlap in figures["overlap"].items():
        exposed_s = overlap["traffic_s"] - overlap["hidden_s"]
        assert overlap["hidden_s"] >= 0
        if not scenario["training"].get("overlap", {}).get("steps"):
            assert exposed_s >= figures["breakdown_s"][axis] - 1e-9


def test_a_fault_is_blamed_before_the_layout():
    fault = {"kind": "slow_link", "nic": 2, "bandwidth": "50%"}
    lines = summary(DDP, {"faults": [fault]})["explanation"]
    # Six reductions of 6 ms follow the first backward, where the last ended at 33 ms.
    assert lines[1].startswith("The fault (") and "at 50%" in lines[1]
    assert lines[1].endswith(f"adds {(6 + 4 + 6 * 6) / 33 - 1:.0%} to the step.")


@pytest.mark.parametrize("schedule", ["naive", "gpipe", "zb-h1"])
def test_the_explanation_gives_the_bubbles_cause_and_no_advice(schedule):
    lines = summary("classroom-gpipe", {"parallel.schedule": schedule})["explanation"]
    assert lines[0].endswith("the critical path is all computing.")
    assert lines[1].endswith("all from filling and draining.")


def test_zero_3_under_a_pipeline_is_said_to_keep_whole_weights_where_it_does():
    job = ideal(LLAMA, 4, 4, pp=2, training={"framework": "pytorch"})
    one, three = (summary(job, {"parallel.zero": zero}) for zero in (1, 3))
    assert "keeps a stage's whole weights" in three["explanation"][-1]
    resharding = summary(job, {"parallel.zero": 3, "training.framework": "megatron"})
    assert "whole weights" not in " ".join(resharding["explanation"])
    assert "ZeRO" not in " ".join(one["explanation"])


def test_traffic_that_just_outlasts_compute_is_not_called_most_of_the_step():
    # Reductions of 4.5 ms follow the first backward of 4 ms, so the path runs through all six.
    figures = summary(DDP, {"cluster.nic_bandwidth": 75e6 / (4.5 * MS)})
    step, work = 6 + 4 + 6 * 4.5, 6 * 5
    assert figures["critical_path_s"]["dp"] > figures["step_time_s"] / 2
    quoted = re.findall(r"\d+%", " ".join(figures["explanation"]))
    assert "data-parallel traffic (all-reduce)" in figures["explanation"][1]
    assert quoted == [f"{work / step:.0%}", f"{1 - work / step:.0%}"]


def test_the_bubble_is_split_between_filling_and_uneven_stages():
    m, heavy, light = 8, 3 * 3, 3  # ms a microbatch, on stages of three layers and of one
    scenario = ideal(profiled(4), 2, m, pp=2, schedule="gpipe", layer_split=[1, 3])
    step = m * heavy + light
    line = summary(scenario)["explanation"][1]
    assert f"{m * (heavy - light) / 2 / step:.0%} from uneven stages (rank 1 " in line
    assert f"{light / step:.0%} from filling and draining" in line


@pytest.mark.parametrize("split", [[2, 2], [1, 3]])
def test_a_straggler_is_told_apart_from_uneven_stages(split):
    m, (first, second) = 8, (3 * layers for layers in split)  # ms a microbatch
    scenario = ideal(profiled(4), 2, m, pp=2, schedule="gpipe", layer_split=split)
    fault = {"kind": "straggler", "rank": 1, "slowdown": 2}
    _, cause, bubble = summary(scenario, {"faults": [fault]})["explanation"]
    step, healthy = 2 * m * second + first, m * second + first
    assert cause == f"The fault (rank 1 slowed by 2×) adds {step / healthy - 1:.0%} to the step."
    assert f"{m * second / 2 / step:.0%} from waiting for the straggler (rank 1)" in bubble
    if first == second:
        assert "uneven" not in bubble
    else:
        assert f"{m * (second - first) / 2 / step:.0%} from uneven stages" in bubble


def test_ranks_that_take_turns_are_said_to_wait():
    cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}
    programs = [[compute("5ms"), send("1MB", to=1)], [recv(0), compute("5ms")]]
    line = simulator.replay(programs, cluster).summary()["explanation"][1]
    assert line == f"Waiting for other ranks to be ready takes {5 / 11:.0%} of the step."


LAUNCH_BOUND = {
    "model": {"preset": "llama3.1-8b", "layers": 2},
    "cluster": {"preset": "dgx-h100", "gpus": 32},
    "batch": {"global": 1, "seq_len": 32768},
    "parallel": {"cp": 32},
}


def test_the_wait_for_the_host_is_what_a_fast_host_would_save():
    """On one GPU, where no transfer can take the place of the wait."""
    cluster, batch = {"preset": "dgx-h100", "gpus": 1}, {"global": 4, "micro": 4, "seq_len": 1024}
    job = {"model": "gpt2", "cluster": cluster, "batch": batch}
    slow, fast = (summary(job, {"calibration.launch": x}) for x in (1, 0.05))
    saved_s = slow["step_time_s"] - fast["step_time_s"]
    (line,) = [line for line in slow["explanation"] if "host to launch" in line]
    assert int(re.search(r"(\d+)%", line)[1]) == pytest.approx(
        100 * saved_s / slow["step_time_s"], abs=3
    )
    assert "host to launch" not in " ".join(fast["explanation"])


def test_a_faster_gpu_does_not_slow_a_job_that_waits_for_the_host():
    slow, fast = (summary(LAUNCH_BOUND, {"cluster.gpu.flops": x}) for x in (1e15, 1e16))
    assert fast["step_time_s"] <= slow["step_time_s"]


def test_the_path_through_a_block_is_searched_once_however_often_the_block_runs(monkeypatch):
    """Otherwise the search would take far longer than the replay, which fuses each block."""
    layers, microbatches = 50, 200
    chains = Mock(wraps=critical_path._Chain)
    monkeypatch.setattr(critical_path, "_Chain", chains)
    result = simulator.run(ideal(profiled(layers), 1, microbatches))
    assert result.summary()["critical_path_s"]["compute"] == exactly(layers * microbatches * 3 * MS)
    assert len(result.critical_path) == 2 * layers * microbatches
    assert sum(len(call.args[0]) for call in chains.call_args_list) < 4 * (layers + microbatches)
