"""Networks and routes that are worked out on arrays are those of the plain way."""

import networkx as nx
import numpy as np
import pytest

from simulator.scenario.resolve.clusters import hardware_of
from topologies.graphs import graph_of, network_of
from topologies.network import components
from topologies.routing import searches
from topologies.routing.router import Router, Routing

PODS = {"nodes_per_leaf": 2, "nodes_per_pod": 4}
CLUSTERS = {
    "rails": {"preset": "dgx-h100", "gpus": 76, "fabric": PODS},
    "planes": {"preset": "mi300x", "gpus": 64, "fabric": PODS | {"planes": 2}},
    "dragonfly": {"preset": "pcie", "gpus": 128, "fabric": PODS | {"kind": "dragonfly"}},
    "torus": {"preset": "tpu-v5e", "gpus": 64, "fabric": {"shape": "4x8"}},
}
each_cluster = pytest.mark.parametrize("cluster", CLUSTERS.values(), ids=CLUSTERS)


@pytest.mark.parametrize("seed", range(5))
def test_connected_parts_are_networkxs(seed):
    graph = nx.gnm_random_graph(200, 60 * seed + 1, seed)
    least = components(200, *np.array(graph.edges).T)
    assert least.tolist() == [min(nx.node_connected_component(graph, n)) for n in range(200)]


@each_cluster
def test_a_part_of_a_network_is_networkxs_subgraph(cluster):
    network = hardware_of(cluster).network(hosts=True)
    kept = np.random.default_rng(0).random(len(network.names)) < 0.8
    graph = graph_of(network)
    graph.remove_nodes_from(np.array(list(network.names))[~kept].tolist())
    part, expected = network.among(kept), network_of(graph)
    assert nx.utils.graphs_equal(graph_of(part), graph)
    assert (part.tier_names, part.back.tolist()) == (expected.tier_names, expected.back.tolist())


@each_cluster
@pytest.mark.parametrize("kind", ["adaptive", "ecmp"])
def test_a_flow_takes_the_same_links_alone_as_among_others(cluster, kind, monkeypatch):
    monkeypatch.setattr(searches, "_MEETINGS_AT_ONCE", 3)
    network, rng = hardware_of(cluster).network(), np.random.default_rng(0)
    source, target = rng.integers(cluster["gpus"], size=(2, 12))
    capacity = network.capacity * rng.choice([1, 0.5, 0], len(network.source), p=[0.9, 0.07, 0.03])

    def loads(router, flows):
        flow, link, share = router.route(source[flows], target[flows]).times(router.links(capacity))
        dense = np.zeros((len(flows), len(capacity)))
        dense[flow, link] = share
        return dense

    router = Router(network, Routing(kind))
    together = np.vstack([loads(router, flows) for flows in np.split(np.arange(12), 2)])
    alone = np.vstack([loads(Router(network, Routing(kind)), [flow]) for flow in range(12)])
    np.testing.assert_allclose(together, alone, atol=1e-12)
