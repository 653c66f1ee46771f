"""V-Half, V-Min and `schedule: auto`."""

import csv
import json
from random import Random

import pytest
from helpers import DATA, GB, refusal, summary

import simulator
from schedules.pipelines.registry import SCHEDULES

with (DATA / "published-schedules.csv").open() as file:
    PUBLISHED = list(csv.DictReader(file))


def recorded(name):
    return list(map(json.loads, (DATA / name).read_text().splitlines()))


def job(pp, microbatches, times, **parallel):
    """`times` has the F, I and W of each layer."""
    keys = "forward", "backward_input", "backward_weight"
    profile = [dict(zip(keys, each), saved="1GB") for each in times]
    return {
        "model": {"layers": len(times), "profile": profile},
        "cluster": {"preset": "ideal", "gpus": pp},
        "batch": {"global": microbatches},
        "parallel": {"pp": pp, "schedule": "auto", **parallel},
    }


def published_job(row, **parallel):
    pp, layers, microbatches, *times = map(int, list(row.values())[:6])
    return job(pp, microbatches, [times] * layers, **parallel)


def test_v_half_takes_its_published_time():
    for row in (row for row in PUBLISHED if row["anchor"] == "v-half"):
        figures = summary(published_job(row, schedule="v-half"))
        assert figures["step_time_s"] == pytest.approx(float(row["anchor_s"]), rel=0.002)
        assert figures["peak_memory_bytes"] <= float(row["limit_gb"]) * GB


@pytest.mark.parametrize("pp", [3, 4, 5, 6, 8, 9, 12])
def test_the_building_blocks_hold_about_a_half_and_a_third(pp):
    """In halves of a stage, 2 ⌈(p + 1) / 2⌉ and 2 ⌈(p + 2) / 3⌉, where 1F1B has 2p."""
    for name, halves in (("v-half", 2 * -(-(pp + 1) // 2)), ("v-min", 2 * -(-(pp + 2) // 3))):
        figures = summary(job(pp, 3 * pp, [[1, 1, 1]] * 2 * pp, schedule=name))
        assert figures["peak_memory_bytes"] == halves * GB
        assert figures["step_time_s"] < 6 * (3 * pp + pp - 1)  # 1F1B's


def test_auto_is_as_quick_as_the_published_searches():
    ratios = []
    for row in [*PUBLISHED[:2], *PUBLISHED[4:7], PUBLISHED[16]]:
        figures = summary(published_job(row, memory_limit=f"{row['limit_gb']}GB"))
        assert figures["peak_memory_bytes"] <= float(row["limit_gb"]) * GB
        ratios.append(figures["step_time_s"] / float(row["anchor_s"]))
    assert max(ratios) <= 1
    assert min(ratios) < 0.95


def test_auto_finds_the_optimum_of_small_pipelines():
    for row in recorded("optimal-orders.jsonl"):
        chunks = len(row["times"]) // row["pp"]
        keys = {"memory_limit": row["room"] * GB, "virtual_stages": chunks}
        figures = summary(job(row["pp"], row["microbatches"], row["times"], **keys))
        assert figures["step_time_s"] == row["best"]
        assert figures["schedule_search"]["lower_bound_s"] == row["best"]


@pytest.mark.parametrize("seed", [0, 2, 4, 5])
def test_auto_fits_and_is_never_worse_than_a_named_schedule_that_fits(seed):
    pick = Random(seed).choice
    scenario = {
        "model": {"preset": pick(["gpt2", "llama3.2-1b"]), "layers": 4},
        "cluster": {"preset": "dgx-a100", "gpus": 4, "gpus_per_node": pick([1, 4])},
        "batch": {"global": 8, "seq_len": 2048},
        "parallel": {"pp": 2, "tp": pick([1, 2]), "zero": pick([0, 1, 3])},
        "training": {
            "framework": pick(["textbook", "megatron"]),
            "recompute": pick(["none", "full"]),
        },
    }
    named = [summary(scenario, {"parallel.schedule": name}) for name in SCHEDULES]
    limit = pick(named)["peak_memory_bytes"]
    found = summary(scenario, {"parallel.schedule": "auto", "parallel.memory_limit": limit})
    assert found["peak_memory_bytes"] <= limit
    best_s = min(each["step_time_s"] for each in named if each["peak_memory_bytes"] <= limit)
    assert found["schedule_search"]["lower_bound_s"] <= found["step_time_s"] <= best_s


def test_auto_adapts_to_a_slow_link():
    scenario = job(3, 6, [[1, 1, 1]] * 3, memory_limit="5GB")
    scenario["model"]["profile"] = scenario["model"]["profile"][0] | {"output": "1GB"}
    slow = {"faults": {"kind": "slow_link", "link": ["gpu1", "nic1"], "bandwidth": "1GB/s"}}
    blind = summary(summary(scenario)["scenario"], slow)
    assert summary(scenario, slow)["step_time_s"] < blind["step_time_s"]


def test_a_stored_result_holds_the_order_and_does_not_search_again():
    scenario = job(2, 4, [[10, 12, 7]] * 4, memory_limit="3GB")
    first = summary(scenario)
    assert first == summary(scenario)
    again = summary(json.loads(json.dumps(first)))
    assert "schedule_search" not in again
    assert (again["step_time_s"], again["warnings"]) == (first["step_time_s"], [])


def test_if_nothing_fits_it_names_the_least_memory():
    scenario = job(4, 8, [[1, 1, 1]] * 8, memory_limit="1.5GB")
    assert refusal(scenario).fix.startswith("raise it to 2GB")
    small = {"parallel.memory_limit": None, "cluster.gpu.memory": "1.5GB"}
    figures = summary(scenario, small)
    assert (figures["fits"], figures["peak_memory_bytes"]) == (False, 2 * GB)
    assert "least memory, 2.0 GB" in figures["warnings"][0]


def test_a_limit_without_auto_draws_a_warning():
    scenario = job(2, 4, [[1, 1, 1]] * 2, schedule="1f1b", memory_limit="1GB")
    assert "parallel.memory_limit: has no effect" in summary(scenario)["warnings"][0]


def test_exported_orders_are_those_that_gave_pytorch_the_right_gradients():
    for row in recorded("pytorch-orders.jsonl"):
        assert row["gradient_error"] < 1e-12
        exported = simulator.run(row["scenario"]).schedule_csv()
        assert exported == row["csv"], "run tests/data/record_pytorch_orders.py again"


def test_a_plan_searches_the_order_of_its_best_layout():
    scenario = job(3, 6, [[10, 12, 7]] * 6) | {"training": {"framework": "pytorch"}}
    named = simulator.plan(scenario, {"parallel.schedule": None}, top=1, workers=1)
    searched = simulator.plan(scenario, top=1, workers=1)
    assert searched.loc[0, "parallel.schedule"] == "auto"
    assert searched.loc[0, "step_time_s"] < named.loc[0, "step_time_s"]


def test_auto_is_never_worse_than_a_named_schedule_with_many_chunks():
    scenario = job(3, 6, [[10, 12, 7]] * 30)
    named = summary(scenario, {"parallel.schedule": "zb-h1", "parallel.virtual_stages": 10})
    found = summary(scenario)
    assert found["step_time_s"] <= named["step_time_s"]
    assert found["schedule_search"]["lower_bound_s"] <= found["step_time_s"]


REAL = {
    "model": {"preset": "llama3.2-1b", "layers": 2, "tied_embeddings": False},
    "cluster": {"preset": "dgx-a100", "gpus": 2},
    "batch": {"global": 4, "seq_len": 2048},
    "parallel": {"pp": 2, "schedule": "auto"},
    "training": {"framework": "textbook"},
}


def test_a_dualpipe_that_wins_is_not_said_to_be_at_the_bound():
    figures = summary(REAL)
    search = figures["schedule_search"]
    assert search["chosen"] == "dualpipe"
    assert search["lower_bound_s"] == pytest.approx(figures["breakdown_s"]["compute"], rel=0.01)


def test_if_nothing_fits_it_is_as_quick_as_any_order_that_needs_no_more():
    heavy_end = job(2, 4, [[1, 1, 1]] * 2) | {"cluster": {"preset": "ideal", "gpus": 2}}
    heavy_end["model"]["profile"][1]["saved"] = "2GB"
    figures = summary(heavy_end, {"cluster.gpu.memory": "1.5GB"})
    assert figures["peak_memory_bytes"] == 2 * GB
    assert figures["step_time_s"] <= 3 * (4 + 1)  # 1F1B's, whose first rank holds two


def test_advice_for_a_limit_above_the_gpus_memory_is_to_lower_it():
    scenario = job(2, 4, [[10, 12, 7]] * 2, memory_limit="8GB")
    tip = simulator.run(scenario, {"cluster.gpu.memory": "1.5GB"}).summary()["memory_advice"][0]
    assert tip.startswith("Fits in 1.0 GB")
    assert "--set parallel.memory_limit=1.5GB" in tip


def test_what_ifs_do_not_advise_a_schedule_that_breaks_the_limit():
    rows = simulator.run(job(3, 6, [[10, 12, 7]] * 6, memory_limit="4GB")).what_if()
    assert "advice" not in set(rows["kind"])


def test_a_plan_does_not_search_an_order_that_its_framework_cannot_load():
    scenario = job(3, 6, [[10, 12, 7]] * 6) | {"training": {"framework": "megatron"}}
    assert "auto" not in set(simulator.plan(scenario, top=1, workers=1)["parallel.schedule"])
