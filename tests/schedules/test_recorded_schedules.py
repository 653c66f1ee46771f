"""Pipeline schedules against what PyTorch, Megatron and DeepSeek's own code run and refuse."""

import gzip
import json
import re

import pytest
from helpers import (
    DATA,
    MS,
    UNIT_COSTS,
    executed_order,
    ideal,
    recorded_rows,
    refusal,
)

import simulator
from simulator.scenario.resolve.setup import prepare

COSTS = {
    "unit": UNIT_COSTS,
    "skewed": UNIT_COSTS | {"forward": "2ms", "backward_input": "3ms", "paired": "5ms"},
}
with gzip.open(DATA / "schedule-orders.jsonl.gz", "rt") as file:
    RECORDS = [json.loads(line) for line in file]
FAMILIES = sorted({(record["schedule"], record["framework"]) for record in RECORDS})
REFUSALS = recorded_rows("schedule-refusals.csv")


def records(schedule, framework):
    return [r for r in RECORDS if (r["schedule"], r["framework"]) == (schedule, framework)]


def label(record):
    return {key: record[key] for key in ("p", "m", "v", "group")}


def scenario_of(record, costs="unit"):
    """A layer a stage, which keeps one byte for its backward."""
    p, m, v = (int(record[key]) for key in "pmv")
    schedule, paired, _ = record["schedule"].partition("-paired")
    training = {"framework": record["framework"], "overlap": {"ep": True} if paired else {}}
    return ideal(
        {"layers": record.get("stages", p * v), "profile": COSTS[costs] | {"saved": 1}},
        p,
        m,
        training=training,
        pp=p,
        schedule=schedule,
        virtual_stages=v,
        microbatch_group=record["group"] or None,
    )


@pytest.mark.parametrize("family", [f for f in FAMILIES if f[0] != "zb-h2"], ids="-".join)
def test_orders_are_the_recorded_ones(family):
    for record in records(*family):
        orders = prepare(scenario_of(record)).pipeline.orders
        assert [" ".join(map(str, order)) for order in orders] == record["orders"], label(record)


@pytest.mark.parametrize("costs", COSTS)
@pytest.mark.parametrize("family", FAMILIES, ids="-".join)
def test_makespans_and_live_activations_are_the_recorded_ones(family, costs):
    for record in records(*family):
        if costs not in record["makespan"]:
            continue
        alone = {"training.overlap.steps": False}  # a makespan is that of one step
        outcome = simulator.run(scenario_of(record, costs), alone)._outcome
        makespan = outcome.step_time_s / MS / record["divisor"]
        assert makespan == pytest.approx(record["makespan"][costs], rel=1e-6), label(record)
        live = [outcome.figures(rank).peak.activations for rank in range(record["p"])]
        assert record["live"] in (None, live), label(record)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"])
def test_ranks_run_their_passes_in_the_recorded_order(schedule):
    record = [r for r in records(schedule, "pytorch") if (r["p"], r["m"]) == (4, 8)][-1]
    result = simulator.run(scenario_of(record))
    assert [" ".join(executed_order(result, rank)) for rank in range(4)] == record["orders"]


@pytest.mark.parametrize(
    "family", sorted({(row["schedule"], row["framework"]) for row in REFUSALS}), ids="-".join
)
def test_what_the_framework_refuses_is_refused_with_the_nearest_counts_that_work(family):
    for row in REFUSALS:
        if (row["schedule"], row["framework"]) != family:
            continue
        scenario, m = scenario_of(row), int(row["m"])
        problem = refusal(scenario)
        if row["schedule"] == "dualpipe" and int(row["p"]) % 2:
            assert problem.key == "parallel.pp", row
            continue
        if row["group"] and int(row["group"]) < int(row["p"]):
            assert problem.key == "parallel.microbatch_group", row
            continue
        assert problem.key == "batch.global", row
        offered = [int(n) for n in re.findall(r"\d+", problem.fix.partition(",")[0])]
        for count in offered:
            prepare(scenario, {"batch.global": count})
        for count in (min(m, *offered) + 1, max(offered) - 1):
            if count not in offered and min(m, *offered) < count < max(offered):
                refusal(scenario, {"batch.global": count})
