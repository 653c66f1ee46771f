"""Folding and fusing change nothing on any fabric, routing or placement, nor between jobs."""

from unittest.mock import patch

import numpy as np
import pytest
from helpers import GPT, ideal, on_simpy
from hypothesis import given
from invariants import assert_links_keep_to_their_bandwidth, assert_same_on_every_rank
from strategies import examples, shared_clusters

from simulator.engine import rates
from simulator.scenario.resolve.setup import prepare


@examples(10)
@given(shared_clusters())
def test_folding_and_fusing_change_nothing(scenario):
    setup = prepare(scenario)
    reference, quick = on_simpy(setup, fold=False, fuse=False), on_simpy(setup)
    assert_links_keep_to_their_bandwidth(reference.record)
    for ours, theirs in zip(quick.jobs, reference.jobs, strict=True):
        assert_same_on_every_rank(ours, theirs)
        assert ours.alone_step_s == theirs.alone_step_s


@examples(7)
@given(shared_clusters())
def test_leaving_out_implied_links_changes_nothing(scenario):
    setup = prepare(scenario)
    reference = on_simpy(setup, fold=False)
    with patch.object(rates, "_MANY_LOADS", 0):
        for fold in (False, True):
            assert_same_on_every_rank(on_simpy(setup, fold), reference)


@pytest.mark.parametrize(("oversubscription", "left"), [(1, {"nic"}), (2, {"nic", "spine"})])
def test_a_leafs_uplinks_are_implied_unless_they_are_oversubscribed(oversubscription, left):
    fabric = {"kind": "fat-tree", "nodes_per_leaf": 2, "oversubscription": oversubscription}
    # These links are ideal pipes. Where uplinks carry packets, they fill before the NICs do.
    cluster = {"preset": "ideal", "gpus": 64, "gpus_per_node": 8, "fabric": fabric}
    cluster |= {"nic_bandwidth": "400Gb/s"}
    system = on_simpy(
        prepare(ideal(GPT | {"layers": 4}, 64, 4, cluster=cluster, tp=8, pp=4)), False
    ).record.system
    with patch.object(rates, "_MANY_LOADS", 0):
        ((_, shared),) = rates.bottlenecks_of(system)
    names = (
        system.network.link_name(n)
        for n in np.flatnonzero(np.isin(system.link_class, shared.column))
    )
    assert {"spine" if "spine" in name else "nic" for name in names} == left
