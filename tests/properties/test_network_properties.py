"""Folding and fusing change nothing on any fabric, routing or placement, nor between jobs."""

from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st
from invariants import assert_links_keep_to_their_bandwidth, assert_same_on_every_rank
from strategies import among, examples, scenarios, some_of

from simulator.engine.replay import fusing
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from topologies.collectives.plans import ALGORITHMS
from topologies.hardware.presets import CLUSTERS, FABRICS

JOB_KEYS = ("model", "batch", "parallel", "training")


@st.composite
def shared_clusters(draw):
    """One or two random jobs, placed on any preset with any fabric."""
    scenario = draw(scenarios())
    sources = [scenario, *draw(st.lists(scenarios() | st.just(scenario), max_size=1))]
    jobs = [
        {key: each[key] for key in JOB_KEYS}
        | {
            "placement": {
                "gpus": each["cluster"]["gpus"],
                "nodes": draw(among("packed", "scattered")),
            },
            "start": draw(among(0, "1ms")),
            "training": each["training"] | {"precision": "bf16"},
        }
        for each in sources
    ]
    preset, kind = draw(among(*CLUSTERS)), draw(among(*FABRICS))
    gpus = 4 * (sum(job["placement"]["gpus"] for job in jobs) // 4 + draw(among(1, 2)))
    fabric = {
        "kind": kind,
        "nodes_per_leaf": draw(among(1, 2)),
        "oversubscription": draw(among(3, 1)),
    }
    fabric |= draw(among({"routing": "ecmp"}, {"routing": "ecmp", "queue_pairs": 3}, {}))
    if kind == "torus":
        fabric |= draw(some_of(shape=among("2x2", f"4x{gpus // 4}")))
    cluster = {"preset": preset, "gpus": gpus, "gpus_per_node": draw(among(2, 4)), "fabric": fabric}
    cluster |= draw(some_of(collective_algorithm=among(*ALGORITHMS), nics_per_node=among(1, 2)))
    cluster |= {"nic_bandwidth": draw(among("1GB/s", "100Gb/s"))}
    if preset == "gb200-nvl72":
        cluster["gpus_per_domain"] = 8
    return {"cluster": cluster, "jobs": jobs, "seed": scenario["seed"]}


@examples(16)
@given(shared_clusters())
def test_folding_and_fusing_change_nothing(scenario):
    setup = prepare(scenario)
    reference, quick = simulate(setup, fold=False, fuse=False), simulate(setup)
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
    assert_same_on_every_rank(simulate(setup), simulate(setup, fold=False, fuse=False))
    assert joined.called
