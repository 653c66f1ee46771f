"""DiLoCo against its closed form, against a whole period replayed, and against measured runs."""

from statistics import median

import pytest
from helpers import MOE, MS, ideal, profiled, step_s, summary

import simulator
from benchmarks import across_sites
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

WEIGHTS, RATE, LATENCY_S, STEP_S = 2e6, 1e8, 5 * MS, 6 * MS


def job(sites=2, each=1, model=None, zero=0, **sync):
    cluster = {"sites": {"count": sites, "bandwidth": RATE, "latency": LATENCY_S}}
    model = model or profiled(2, parameters=WEIGHTS / 2)
    return ideal(model, sites * each, cluster=cluster, training={"sync": sync}, zero=zero)


@pytest.mark.parametrize(("sites", "each", "zero"), [(2, 1, 0), (4, 2, 0), (3, 4, 1), (2, 2, 3)])
@pytest.mark.parametrize(
    ("every", "fragments", "delay", "dtype", "size"),
    [(500, 1, 0, "fp32", 4), (60, 4, 2, "bf16", 2), (60, 2, 9, "fp4", 0.5), (4, 4, 0, "fp8", 1)],
)
def test_the_mean_step_is_the_closed_form(sites, each, zero, every, fragments, delay, dtype, size):
    sync_s = 2 * (sites - 1) * (WEIGHTS * size / fragments / sites / RATE + LATENCY_S)
    expected = STEP_S + max(0, sync_s - delay * STEP_S) * fragments / every
    scenario = job(
        sites, each, None, zero, every=every, fragments=fragments, delay=delay, dtype=dtype
    )
    outcome = simulate(prepare(scenario))
    assert outcome.step_time_s == pytest.approx(expected, rel=1e-6)
    assert sum(outcome.mean_breakdown_s.values()) == pytest.approx(expected, rel=1e-6)
    assert sum(draw.steps for _, draw in outcome.draws) <= delay + 2


@pytest.mark.parametrize("steps", [2, 4, 6, 12])
def test_any_number_of_steps_gives_the_same_mean(steps):
    real = {"cluster.preset": "dgx-h100", "parallel.pp": 2, "parallel.ep": 2, "batch.global": 16}
    scenario = job(2, 8, MOE, 1, every=6, fragments=2, delay=1)
    one, many = (step_s(scenario, real | {"steps": n}) for n in (1, steps))
    assert many == pytest.approx(one, rel=0.01)


@pytest.mark.parametrize(("zero", "shards"), [(0, 1), (1, 4)])
def test_the_outer_state_is_8_bytes_a_weight_sharded_within_a_site(zero, shards):
    with_it = summary(job(2, 4, None, zero, every=10, fragments=5))["memory_bytes"]
    one_site = summary(ideal(profiled(2, parameters=WEIGHTS / 2), 4, zero=zero))["memory_bytes"]
    assert with_it["optimizer"] - one_site["optimizer"] == 8 * WEIGHTS / shards
    assert with_it["buffers"] - one_site["buffers"] == 4 * WEIGHTS / 5 / shards


def test_a_period_of_one_is_plain_data_parallelism():
    assert step_s(job(every=1)) == step_s(job(), {"training.sync": None})


def test_a_stored_scenario_runs_again_alike():
    first = summary(job(2, 2, every=8, delay=1), {"parallel.pp": 2})
    assert step_s(first["scenario"]) == first["step_time_s"]


@pytest.mark.parametrize(
    "keys",
    [
        {"training.sync.fragments": 3},
        {"training.sync.delay": 10},
        {"parallel.pp": 4, "model.layers": 4},
        {"parallel.order": "tp-cp-dp-pp", "parallel.pp": 2},
        {"placement.nodes": [0, 2, 1, 3]},
    ],
)
def test_what_cannot_be_diloco_is_refused(keys):
    with pytest.raises(simulator.ScenarioError, match=next(iter(keys))):
        prepare(job(2, 2, every=10), keys)


def test_the_runs_on_shaped_links():
    rows = across_sites.rows_of("shaped-links.csv")
    assert median(abs(across_sites.diloco_s(x) / float(x["step_s"]) - 1) for x in rows) < 0.15
