"""What holds for every scenario."""

from helpers import on_simpy
from hypothesis import given
from invariants import (
    assert_breakdown_sums_to_the_step,
    assert_links_keep_to_their_bandwidth,
    assert_memory_returns_to_where_it_began,
    assert_same_on_every_rank,
    assert_usage_agrees_with_the_timeline,
)
from strategies import examples, scenarios

import simulator
from simulator.scenario.resolve.setup import prepare


@examples(10)
@given(scenarios())
def test_folding_and_fusing_change_nothing(scenario):
    setup = prepare(scenario)
    reference = on_simpy(setup, fold=False, fuse=False)
    assert len(reference.classes) == reference.gpus
    for fold, fuse in ((True, False), (False, True), (True, True)):
        assert_same_on_every_rank(on_simpy(setup, fold, fuse), reference)


@examples(10)
@given(scenarios())
def test_no_link_ever_exceeds_its_bandwidth(scenario):
    assert_links_keep_to_their_bandwidth(on_simpy(prepare(scenario), False, False).record)


@examples(10)
@given(scenarios())
def test_time_and_memory_are_all_accounted_for(scenario):
    outcome = on_simpy(prepare(scenario))
    assert_breakdown_sums_to_the_step(outcome)
    assert_memory_returns_to_where_it_began(outcome)
    assert_usage_agrees_with_the_timeline(outcome)


@examples(10)
@given(scenarios())
def test_the_same_input_gives_the_same_output(scenario):
    first, second = simulator.run(scenario), simulator.run(scenario)
    assert first.summary() == second.summary()
    assert first.ops().equals(second.ops())
    assert first.links.equals(second.links)
