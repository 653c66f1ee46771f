"""Folding and fusing change nothing on any fabric, routing or placement, nor between jobs."""

from helpers import on_simpy
from hypothesis import given
from invariants import assert_links_keep_to_their_bandwidth, assert_same_on_every_rank
from strategies import examples, shared_clusters

from simulator.scenario.resolve.setup import prepare


@examples(16)
@given(shared_clusters())
def test_folding_and_fusing_change_nothing(scenario):
    setup = prepare(scenario)
    reference, quick = on_simpy(setup, fold=False, fuse=False), on_simpy(setup)
    assert_links_keep_to_their_bandwidth(reference.record)
    for ours, theirs in zip(quick.jobs, reference.jobs, strict=True):
        assert_same_on_every_rank(ours, theirs)
        assert ours.alone_step_s == theirs.alone_step_s
