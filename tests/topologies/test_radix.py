"""The size of each fabric follows from its switches' ports, and planes split each NIC."""

from collections import Counter
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from helpers import GB

import simulator
from topologies.fabrics import dragonfly
from topologies.hardware.cluster import Cable, Fabric
from topologies.hardware.presets import CLUSTERS, build_network


def counts(nics, **fabric):
    """Count the switches, and the cables between them."""
    cluster = replace(CLUSTERS["dgx-h100"], gpus=nics, nic=Cable(1), fabric=Fabric(**fabric))
    network = build_network(cluster)
    cables = network.bandwidth * ~network.in_tiers("scale-up", "pcie")
    ports = np.bincount(network.source, cables)[network.kinds == "switch"]
    assert ports.max() <= cluster.fabric.switch_ports
    return np.count_nonzero(ports), cables[~network.in_tiers("nic")].sum() / 2


@pytest.mark.parametrize(
    ("kind", "endpoints", "switches", "links"),
    [
        ("fat-tree", 2_048, 96, 2_048),
        ("multi-plane", 16_384, 768, 16_384),
        ("fat-tree", 65_536, 5_120, 131_072),
        ("dragonfly", 261_632, 16_352, 384_272),
    ],
)
def test_the_counts_are_those_of_deepseeks_table(kind, endpoints, switches, links):
    """The table is Table 3 of arXiv:2505.09343, for switches of 64 ports."""
    assert counts(endpoints, kind=kind) == (switches, links)


@pytest.mark.parametrize(
    ("nodes", "per_rail"), [(8, (1, 0)), (32, (8 + 4, 32)), (128, (32 + 32 + 16, 256))]
)
def test_a_rail_has_as_many_tiers_as_its_nodes_need(nodes, per_rail):
    """One, two and three tiers of k ports reach k, k²/2 and k³/4 nodes."""
    found = counts(8 * nodes, kind="rail-only", switch_ports=8)
    assert found == (8 * per_rail[0], 8 * per_rail[1])


@pytest.mark.parametrize(("groups", "size", "ports"), [(9, 4, 8), (4, 3, 8), (6, 2, 12), (2, 4, 9)])
def test_every_pair_of_groups_is_joined_and_every_port_is_used(groups, size, ports):
    bundles = zip(*dragonfly.global_cables(groups, size, ports))
    cables = [(a, b) for a, b, count in bundles for _ in range(int(count))]
    pairs = Counter((a // size, b // size) for a, b in cables)
    assert len(pairs) == groups * (groups - 1) / 2
    assert max(pairs.values()) - min(pairs.values()) <= 1
    assert Counter(end // size for cable in cables for end in cable) == dict.fromkeys(
        range(groups), ports
    )


@pytest.mark.parametrize(
    ("fabric", "trees"),
    [({"kind": "rail-only", "switch_ports": 4}, 8), ({"kind": "rail", "planes": 3}, 3)],
)
def test_rails_and_planes_never_meet_and_carry_what_one_tree_does(fabric, trees):
    cluster = {"preset": "dgx-h100", "gpus": 96}
    graph = simulator.topology(cluster | {"fabric": fabric})
    switches = graph.subgraph(n for n in graph if n.startswith(("leaf", "spine", "core")))
    assert nx.number_strongly_connected_components(switches) == trees
    for kind in ("all_to_all", "all_gather"):
        split, whole = (
            simulator.collective(kind, 64 * GB, each).time_s
            for each in (cluster | {"fabric": fabric}, cluster)
        )
        assert split == pytest.approx(whole, rel=0.15)


@pytest.mark.parametrize(
    ("fabric", "message"),
    [
        ({"kind": "fat-tree", "switch_ports": 8}, "is 8, but a switch of this fat-tree needs 16"),
        ({"kind": "multi-plane", "switch_ports": 4}, "is 4, but .* needs 8"),
        ({"kind": "dragonfly", "planes": 2}, "has one plane"),
    ],
)
def test_a_fabric_that_its_switches_cannot_make_is_refused(fabric, message):
    with pytest.raises(simulator.ScenarioError, match=message):
        simulator.topology({"preset": "dgx-h100", "gpus": 128, "fabric": fabric})


@pytest.mark.parametrize("bandwidth", ["25%", "0.25GB/s"])
def test_a_slow_nic_is_as_slow_however_it_is_split(bandwidth):
    def step_s(planes):
        cluster = {"preset": "ideal", "gpus": 4, "nic_bandwidth": "1GB/s"}
        scenario = {
            "model": {"preset": "llama3.1-8b", "layers": 1},
            "cluster": cluster | {"fabric": {"planes": planes}},
            "batch": {"global": 4, "seq_len": 512},
            "faults": [{"kind": "slow_link", "nic": 0, "bandwidth": bandwidth}],
        }
        return simulator.run(scenario).summary()["step_time_s"]

    assert step_s(4) == pytest.approx(step_s(1), rel=1e-6)
