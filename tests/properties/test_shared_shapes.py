"""What microbatches of different shapes share changes no figure."""

import random

import pytest

from schedules.build import layers
from schedules.build.laid_out import Share
from simulator.outcome import runs
from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.simulation.placed import repeating_workload

CHOICES = {
    "training.recompute": ["none", "selective", "full"],
    "parallel.schedule": ["1f1b", "zb-h1"],
    "parallel.zero": [1, 3],
    "model.routing.spread": [0, 0.3],
    "batch.packing": ["packed", "packed", "padded"],
}


def uneven_job(seed):
    draw = random.Random(seed)
    scenario = {
        "model": {"preset": "qwen3-30b-a3b", "layers": 4, "routing": {"skew": 2}},
        "cluster": {"preset": "dgx-h100", "gpus": 4},
        "batch": {"global": 4, "seq_len": 4096, "documents": {"median": 600, "sigma": 0.5}},
        "parallel": {"ep": 2, "pp": 2},
        "seed": seed,
    }
    return prepare(scenario, {key: draw.choice(values) for key, values in CHOICES.items()})


@pytest.mark.parametrize("seed", range(4))
def test_sharing_changes_nothing(seed, monkeypatch):
    shared = summary_of(simulate(uneven_job(seed), engine="simpy"))
    monkeypatch.setattr(layers, "_first_skewed", lambda sublayers: 0)
    monkeypatch.setattr(runs, "_FEW_TIMES", 0)
    monkeypatch.setattr(Share, "by_weights", lambda share, make: make(share))
    assert shared == summary_of(simulate(uneven_job(seed), engine="simpy"))


def spelled(instructions):
    return [
        (spelled(op.instructions) if hasattr(op, "instructions") else vars(op), *rest)
        for op, *rest in instructions
    ]


@pytest.mark.parametrize("seed", range(4))
def test_the_first_pipeline_is_the_same_when_written_alone(seed):
    setup = uneven_job(seed)
    whole, alone = (repeating_workload(setup, 0, 1, first_only) for first_only in (False, True))
    assert len(alone.programs) == 2 < len(whole.programs)
    for rank in setup.job.mesh.grid[:, 0, 0, 0]:
        expected, found = (each.programs[each.program_of[rank]] for each in (whole, alone))
        assert spelled(found.instructions) == spelled(expected.instructions)
