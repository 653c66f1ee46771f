"""The compiled replay gives every op the same nanosecond as the one on SimPy."""

import pytest
from helpers import on_simpy
from hypothesis import given
from hypothesis import strategies as st
from invariants import assert_links_keep_to_their_bandwidth, assert_same_on_every_rank
from strategies import among, examples, faults, on_tori_and_own_graphs, scenarios, shared_clusters

import simulator
from simulator import ops
from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

pytest.importorskip("numba")


def assert_replays_agree(setup, fold):
    compiled, reference = simulate(setup, fold, engine="compiled"), on_simpy(setup, fold)
    for ours, theirs in zip(compiled.jobs, reference.jobs, strict=True):
        assert_same_on_every_rank(ours, theirs)
    assert summary_of(compiled) == summary_of(reference)
    return compiled


@examples(10)
@given(scenarios() | shared_clusters(), st.booleans())
def test_on_every_axis_and_fabric_and_with_several_jobs(scenario, fold):
    record = assert_replays_agree(prepare(scenario), fold).record
    if not fold:
        assert_links_keep_to_their_bandwidth(record)


@examples(14)
@given(scenarios() | on_tori_and_own_graphs() | shared_clusters(), st.booleans(), st.data())
def test_under_faults_and_aborts(scenario, fold, data):
    healthy = simulate(prepare(scenario))
    some = faults(healthy) | faults(healthy, lasting=True)
    overrides = {
        "faults": data.draw(st.lists(some, min_size=1, max_size=3)),
        "timeout": data.draw(among(600, healthy.step_time_s / 10)),
    }
    assert_replays_agree(prepare(scenario, overrides), fold)


@st.composite
def handwritten(draw):
    """Transfers of very different sizes among four ranks, in orders that may deadlock."""
    programs = [[] for _ in range(4)]
    for _ in range(draw(st.integers(1, 8))):
        a, b, c, _ = draw(st.permutations(range(4)))
        size, stream = draw(among(1, 999_983, 7e9, 3e14)), draw(among("compute", "x", "y"))
        if draw(st.booleans()):
            added = {a: ops.send(size, to=b, stream=stream), b: ops.recv(a, stream=stream)}
        else:
            group = sorted((a, b, c))
            added = {
                rank: ops.collective("all_reduce", size, group, stream=stream) for rank in group
            }
        for rank, op in added.items():
            place = draw(among(len(programs[rank]), len(programs[rank]), 0))
            programs[rank][place:place] = [ops.compute(draw(among(0, 1e-9, 0.3, 5e4))), op]
    return programs


@examples(60)
@given(handwritten(), among("1MB/s", "37GB/s", "900TB/s"))
def test_on_amounts_beyond_64_bits_and_on_deadlocks(programs, rate):
    cluster = {"preset": "dgx-h100", "gpus": 4, "gpus_per_node": 1, "nic_bandwidth": rate}

    def told_by(engine):
        try:
            result = simulator.replay(programs, cluster, engine=engine)
        except simulator.ScenarioError as error:
            return str(error)
        return result.ops(range(4)).to_csv(), result.summary()

    assert told_by("compiled") == told_by("simpy")


@examples(8)
@given(st.randoms(use_true_random=True), among("ecmp", "adaptive"), st.booleans())
def test_when_sends_come_and_go_beside_long_rings(random, routing, lossless):
    """Most starts and ends leave the rings' rates alone, and the compiled replay must see which."""
    programs = [[] for _ in range(16)]
    for number in range(3):
        group = sorted(random.sample(range(16), 6))
        for rank in group:
            programs[rank].append(ops.collective("all_reduce", 4e8, group, stream=f"ring {number}"))
    for _ in range(60):
        (a, b), size = random.sample(range(16), 2), random.choice([1e7, 3e7, 1e8])
        programs[a].append(ops.send(size, to=b, stream=f"to {b}"))
        programs[b].append(ops.recv(a, stream=f"from {a}"))
    fabric = {"kind": "fat-tree", "nodes_per_leaf": 4, "routing": routing, "lossless": lossless}
    cluster = {"preset": "dgx-h100", "gpus": 16, "gpus_per_node": 1, "fabric": fabric}
    compiled, reference = (
        simulator.replay(programs, cluster, engine=engine).ops(range(16)).to_csv()
        for engine in ("compiled", "simpy")
    )
    assert compiled == reference
