"""Folding and fusing change nothing on any fabric, routing or placement, nor between jobs."""

from unittest.mock import Mock

from helpers import on_simpy
from hypothesis import given
from invariants import assert_links_keep_to_their_bandwidth, assert_same_on_every_rank
from strategies import examples, shared_clusters

from simulator.engine.replay import fusing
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


def test_a_group_that_arrives_apart_is_fused_once_it_has_met(monkeypatch):
    """Hashed sends collide, so the ranks of a tensor group receive at different times."""
    fabric = {"kind": "fat-tree", "nodes_per_leaf": 1, "routing": "ecmp"}
    setup = prepare(
        {
            "model": {"layers": 6, "hidden": 1024, "heads": 8, "vocab": 512},
            "cluster": {"preset": "dgx-h100", "gpus": 24, "fabric": fabric},
            "batch": {"global": 6, "seq_len": 2048},
            "parallel": {"tp": 8, "pp": 3},
        }
    )
    monkeypatch.setattr(fusing, "_joined", joined := Mock(wraps=fusing._joined))
    assert_same_on_every_rank(on_simpy(setup), on_simpy(setup, fold=False, fuse=False))
    assert joined.called
