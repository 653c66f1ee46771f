"""The mean and the worst step of uneven data, against closed forms and brute force."""

import numpy as np
import pytest
from helpers import LLAMA, exactly, ideal, step_s, summary

from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.studies.plan.bounds.programs import program_bounds

RARELY_LONG = {
    "batch.seq_len": 4096,
    "batch.documents.lengths": [64] * 199 + [4096],
    "batch.packing": "padded",
}
LONG_TAIL = {"batch.seq_len": 4096, "batch.documents": {"median": 200, "sigma": 1.5}}


@pytest.mark.parametrize("keys", [{}, {"seed": 1}, {"seed": 2, "steps": 3}])
def test_a_rare_long_document_sets_the_memory_and_its_share_of_the_time(keys):
    scenario = ideal(LLAMA, 8, 1) | keys
    short, long = (summary(scenario, {"batch.seq_len": n}) for n in (64, 4096))
    found, chance = summary(scenario, RARELY_LONG), 1 - (199 / 200) ** 8
    mean_s = chance * long["step_time_s"] + (1 - chance) * short["step_time_s"]
    assert found["peak_memory_bytes"] == long["peak_memory_bytes"]
    assert found["step_time_s"] == pytest.approx(mean_s, rel=0.03)
    assert found["tokens_per_s"] * mean_s == pytest.approx(8 * (199 * 64 + 4096) / 200, rel=0.03)
    assert "worst step in a run of 10,000" in found["explanation"][-1]
    for parts in ("breakdown_s", "critical_path_s"):
        assert sum(found[parts].values()) == pytest.approx(found["step_time_s"])


def test_a_document_too_rare_for_a_run_to_meet_does_not_set_the_memory(tmp_path):
    (path := tmp_path / "lengths.txt").write_text("64\n" * 200_000 + "4096\n")
    found = summary(ideal(LLAMA), RARELY_LONG | {"batch.documents.lengths": str(path)})
    short = summary(ideal(LLAMA), {"batch.seq_len": 64})
    assert found["peak_memory_bytes"] == short["peak_memory_bytes"]


@pytest.mark.parametrize("pp", [1, 2])
def test_the_mean_step_is_that_of_many_random_steps(pp):
    """GPipe's equal stages take the sum of a replica's microbatches, and pp − 1 of the longest."""
    scenario, lengths = (
        ideal(LLAMA | {"vocab": 8}, 4 * pp, 4, pp=pp, schedule="gpipe"),
        [64, 512, 2048],
    )
    each_s = [step_s(ideal(LLAMA | {"vocab": 8}), {"batch.seq_len": n}) / pp for n in lengths]
    times_s = np.random.default_rng(0).choice(each_s, (50_000, 4, 4), p=[0.7, 0.2, 0.1])
    mean_s = (times_s.sum(axis=2) + (pp - 1) * times_s.max(axis=2)).max(axis=1).mean()
    keys = RARELY_LONG | {"batch.documents.lengths": np.repeat(lengths, [7, 2, 1]).tolist()}
    for seed in range(3):
        assert step_s(scenario, keys | {"seed": seed}) == pytest.approx(mean_s, rel=0.03)


def test_steps_differ_and_their_number_does_not_change_the_figures():
    one, many = (simulate(prepare(ideal(LLAMA, 2, 2) | {"steps": n}, LONG_TAIL)) for n in (1, 4))
    rank = many.classes[0]
    ends_ns = many.record.program_times(rank.record).end_ns[np.array(rank.program.step_ends) - 1]
    assert len(set(np.diff(ends_ns, prepend=0))) == 4
    assert many.step_time_s == exactly(one.step_time_s)
    assert many.fullest.peak == one.fullest.peak


def test_a_straggler_slows_the_mean_step():
    faults = [{"kind": "straggler", "rank": 0, "slowdown": 2}]
    found = summary(ideal(LLAMA) | {"faults": faults}, RARELY_LONG)
    assert found["healthy_step_time_s"] == step_s(ideal(LLAMA), RARELY_LONG)
    assert found["slowdown_vs_healthy"] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("keys", [RARELY_LONG, LONG_TAIL])
def test_the_planners_bounds_hold_for_the_mean_and_the_worst(keys):
    setup = prepare(ideal(LLAMA, 4, 4, pp=2), keys)
    outcome, (time_s, memory_bytes) = simulate(setup), program_bounds(setup)
    assert 0 < time_s <= outcome.step_time_s * (1 + 1e-9)
    assert 0.9 < memory_bytes / sum(outcome.fullest.peak) <= 1


def test_a_profiled_layer_takes_as_long_for_a_sequence_in_any_microbatch():
    profile = {"forward": "1ms", "backward_input": "2ms", "saved": "1MB"}

    def found(micro, /, **more):
        model, batch = {"layers": 2, "profile": profile | more}, {"global": 8, "micro": micro}
        return summary({"model": model, "cluster": {"preset": "ideal", "gpus": 1}, "batch": batch})

    assert found(1)["step_time_s"] == found(8)["step_time_s"] == exactly(8 * 2 * 3e-3)
    assert found(8)["peak_memory_bytes"] == 8 * found(1)["peak_memory_bytes"] == 16e6
    assert found(8, micro=8)["step_time_s"] == exactly(2 * 3e-3)
