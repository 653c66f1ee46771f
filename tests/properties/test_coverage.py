"""The random scenarios reach every name that a job or a cluster can be given."""

from contextlib import suppress
from random import Random

from helpers import on_simpy
from hypothesis import HealthCheck, Phase, find, settings
from hypothesis.errors import NoSuchExample
from invariants import (
    assert_breakdown_sums_to_the_step,
    assert_memory_returns_to_where_it_began,
    assert_usage_agrees_with_the_timeline,
)
from strategies import JOB_KEYS, choices, scenarios, schema

from schedules.layers.registry import SUBLAYERS
from schedules.pipelines.registry import AUTO, SCHEDULES
from simulator.scenario.resolve.setup import prepare

# After ten examples Hypothesis mostly varies those that it has, so they are drawn ten at a time.
DRAWS = settings(
    max_examples=10,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
    database=None,
)


def all_names():
    keys = [key for key in schema() if key.partition(".")[0] in (*JOB_KEYS, "cluster")]
    names = {(key, name) for key in keys for name in choices(key)}
    names |= {("parallel.schedule", name) for name in (*SCHEDULES, AUTO)}
    names |= {("model.layer_types", name) for name in SUBLAYERS}
    return names | {("model.mtp_layers", 1), *(("parallel.zero", stage) for stage in range(4))}


def names_in(value, key=""):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from names_in(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from names_in(item, key)
    elif key == "model.layer_types":
        yield from ((key, name) for name in value.split("+"))
    else:
        yield key, value


def test_every_registered_name_is_drawn_and_runs():
    missing = all_names()

    def completes_the_names(scenario):
        new = missing & set(names_in(scenario))
        if scenario["parallel"]["pp"] == 1:  # without a pipeline, schedules hardly differ
            new.discard(("parallel.schedule", scenario["parallel"]["schedule"]))
        if new:
            outcome = on_simpy(prepare(scenario))
            assert_breakdown_sums_to_the_step(outcome)
            assert_memory_returns_to_where_it_began(outcome)
            assert_usage_agrees_with_the_timeline(outcome)
        missing.difference_update(new)
        return not missing

    for seed in range(200):
        with suppress(NoSuchExample):
            find(scenarios(), completes_the_names, settings=DRAWS, random=Random(seed))
            break
    assert not missing, "tests/strategies.py never draws these: add a `table_of` for their section"
