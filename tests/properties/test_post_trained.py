"""What holds for every job in post-training."""

from helpers import on_simpy
from hypothesis import given
from invariants import (
    assert_breakdown_sums_to_the_step,
    assert_memory_returns_to_where_it_began,
    assert_same_on_every_rank,
)
from strategies import examples, post_trained

from simulator.scenario.resolve.setup import prepare


@examples(10)
@given(post_trained())
def test_folding_changes_nothing_and_all_time_and_memory_are_accounted_for(scenario):
    setup = prepare(scenario)
    outcome = on_simpy(setup)
    assert_same_on_every_rank(outcome, on_simpy(setup, fold=False, fuse=False))
    assert_breakdown_sums_to_the_step(outcome)
    assert_memory_returns_to_where_it_began(outcome)
