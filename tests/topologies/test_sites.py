"""Several sites: their links against closed forms, and pipelines across them against real runs."""

from statistics import median

import networkx as nx
import pytest
from helpers import GB, LLAMA, MS, ideal, profiled, step_s, summary

import simulator
from benchmarks import across_sites
from simulator.scenario.resolve.clusters import hardware_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from topologies.graphs import graph_of
from topologies.hardware.presets import FABRICS

LINK = {"count": 2, "bandwidth": "1GB/s", "latency": "10ms"}
CROSSPIPE = across_sites.rows_of("crosspipe.csv")


def two_stages(**link):
    """One microbatch takes 6 ms of compute, and sends 100 MB each way."""
    return ideal(profiled(2, output="100MB"), 2, pp=2, cluster={"sites": LINK | link})


@pytest.mark.parametrize("sites", [2, 3, 4])
def test_an_all_reduce_takes_a_rings_bytes_and_hops(sites):
    cluster = {"preset": "ideal", "gpus": sites, "sites": LINK | {"count": sites}}
    expected = 2 * (sites - 1) * (1 / sites + 10 * MS)
    assert simulator.collective("all_reduce", GB, cluster).time_s == pytest.approx(expected)


@pytest.mark.parametrize(("limit", "send_s"), [(None, 0.1), ("2GB/s", 0.1), ("250MB/s", 0.4)])
def test_a_send_gets_the_link_or_the_limit_of_one_flow(limit, send_s):
    # The third crossing is of the gradients' norm: an all-reduce, so there and back.
    assert step_s(two_stages(flow_limit=limit)) == pytest.approx(46 * MS + 2 * send_s)


def test_the_link_takes_faults_and_keeps_its_figures_in_an_exported_graph():
    fault = {"kind": "slow_link", "link": ["gateway0", "gateway1"], "bandwidth": "100MB/s"}
    assert step_s(two_stages() | {"faults": [fault]}) == pytest.approx(2 + 46 * MS)
    job = two_stages(flow_limit="250MB/s")
    own = summary(job | {"cluster": {"graph": hardware_of(job["cluster"]).portable_graph()}})
    assert own["step_time_s"] == pytest.approx(0.846)
    assert not own["warnings"]


@pytest.mark.parametrize("kind", FABRICS)
def test_a_gateway_is_no_short_cut_within_its_site(kind):
    fabric = {"kind": kind} | ({} if kind == "torus" else {"switch_ports": 16})
    cluster = {"preset": "dgx-h100", "gpus": 128, "fabric": fabric, "sites": LINK}
    whole = graph_of(hardware_of(cluster).network())
    graphs = whole.subgraph(set(whole) - {"gateway0"}), whole
    one, two = (nx.single_source_shortest_path_length(graph, "gpu0") for graph in graphs)
    assert "gpu127" in two
    assert "gpu64" not in one
    assert all(two[name] == hops for name, hops in one.items())


@pytest.mark.parametrize("order", ["tp-cp-dp-pp", "tp-cp-pp-dp", "dp-pp-tp-cp", "cp-dp-pp-tp"])
def test_the_outermost_axis_crosses_and_folding_changes_nothing(order):
    cluster = {"preset": "dgx-h100", "sites": LINK | {"flow_limit": "100MB/s"}}
    setup = prepare(ideal(LLAMA, 16, 2, cluster=cluster, tp=2, cp=2, pp=2, order=order))
    assert setup.axes_across_sites - {"dp"} == {order[-2:]} - {"dp"}
    assert ("dp" in setup.axes_across_sites) == (order[-2:] in ("dp", "cp"))  # cp sums gradients
    folded, whole = simulate(setup), simulate(setup, fold=False)
    assert len(folded.classes) < 16
    assert folded.step_time_s == whole.step_time_s


def test_the_explanation_says_what_crosses():
    said = " ".join(summary(two_stages())["explanation"])
    assert "pipeline-parallel traffic must cross between the 2 sites: 100.0 MB a step" in said


@pytest.mark.parametrize(
    ("cluster", "key"),
    [({"gpus": 24, "sites": LINK}, "count"), ({"gpus": 16, "sites": {"count": 2}}, "bandwidth")],
)
def test_sites_are_equal_and_have_a_rate(cluster, key):
    with pytest.raises(simulator.ScenarioError, match=f"cluster.sites.{key}"):
        hardware_of({"preset": "dgx-h100"} | cluster)


def test_milliseconds_without_their_unit_are_not_taken_for_seconds():
    with pytest.raises(simulator.ScenarioError, match=r"latency.*a bare number is in seconds"):
        hardware_of({"preset": "dgx-h100", "gpus": 16, "sites": LINK | {"latency": 5}})


@pytest.mark.parametrize(
    ("far_site", "limit", "cause"), [(0, "2Gb/s", "at one site"), (1, 2, "bytes a second")]
)
def test_a_graphs_idle_or_unitless_flow_limit_draws_a_warning(far_site, limit, cause):
    graph = nx.Graph()
    graph.add_node("gateway", kind="switch", flow_limit=limit)
    for name, site in (("near", 0), ("far", far_site)):
        graph.add_node(name, kind="gpu", gpu="h100", site=site)
        graph.add_edge(name, "gateway", bandwidth="10Gb/s")
    job = {"model": profiled(2), "cluster": {"graph": graph}, "batch": {"global": 2}}
    assert any(cause in str(warning) for warning in prepare(job).warnings)


def test_crosspipes_runs_and_zbv_going_from_quickest_to_slowest():
    rows = [row for row in CROSSPIPE if row["link_gbps"]]
    ours = [across_sites.pipeline_s(row) for row in rows]
    assert median(abs(x / float(row["step_s"]) - 1) for x, row in zip(ours, rows)) < 0.05
    near = {"latency_ms": "1", "link_gbps": "400"}
    far = [row for row in rows if row["recompute"] == "none"][-3:]
    assert min(far, key=lambda row: across_sites.pipeline_s(row | near))["schedule"] == "zb-v"
    assert max(far, key=across_sites.pipeline_s)["schedule"] == "zb-v"


def test_auto_comes_near_crosspipes_own_search_on_a_narrow_link():
    row = next(x for x in CROSSPIPE if x["link_gbps"] == "7.06" and x["schedule"] == "zb-v")
    assert across_sites.searched_s(row, chunks=1) < float(row["searched_step_s"])


@pytest.mark.parametrize(
    ("sizes", "order"),
    [({"output": "1GB", "parameters": 1e6}, "dp"), ({"output": "1MB", "parameters": 1e9}, "pp")],
)
def test_a_plan_sends_the_lighter_traffic_across(sizes, order):
    job = ideal(profiled(2, **sizes), 4, 2, pp=2, cluster={"sites": LINK}, schedule="1f1b", zero=0)
    assert prepare(simulator.plan(job, workers=1, top=1).attrs["scenario"]).axes_across_sites == {
        order
    }
