"""Placement, jobs that share a fabric, and the network's effects on a whole step."""

import pytest
from helpers import exactly, ideal, profiled, refusal, step_s, summary

import simulator
from simulator.scenario.resolve.setup import prepare

# Computes for 3 ms, and then reduces 1 GB of gradients.
MODEL = profiled(1, parameters="500M")
BLOCKING = {"overlap": {"dp": False}}


def shared(*nodes, **more):
    """Two leaves of two GPUs, each leaf with a single uplink of 1 GB/s."""
    cluster = {"nic_bandwidth": "1GB/s", "fabric": {"nodes_per_leaf": 2, "oversubscription": 2}}
    scenario = ideal(MODEL, 2, training=BLOCKING, cluster=cluster | {"gpus": 4})
    return scenario | {"jobs": [{"placement": {"nodes": each}} for each in nodes]} | more


def gpus(placement, seed=0):
    scenario = ideal(MODEL, 4, cluster={"gpus": 32, "gpus_per_node": 2})
    return prepare(scenario | {"placement": placement, "seed": seed}).gpus


def test_nodes_are_packed_listed_or_scattered_by_the_seed():
    assert gpus({"gpus": 4}) == [0, 1, 2, 3]
    assert gpus({"nodes": [5, 2]}) == [10, 11, 4, 5]
    first, again, other = (gpus({"gpus": 4, "nodes": "scattered"}, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first[1::2] == [gpu + 1 for gpu in first[::2]]


def test_scattering_a_job_sends_its_rings_through_the_thin_spine():
    fabric = {"nodes_per_leaf": 8, "oversubscription": 8}
    cluster = {"gpus": 16, "nic_bandwidth": "1GB/s", "fabric": fabric}
    scenario = ideal(MODEL, 8, training=BLOCKING, cluster=cluster)
    assert step_s(scenario, {"placement.gpus": 8}) == exactly(0.003 + 1.75)
    alternating = [0, 8, 1, 9, 2, 10, 3, 11]
    assert step_s(scenario, {"placement.nodes": alternating}) == exactly(0.003 + 4 * 1.75)
    # A ring through 8 of 16 nodes drawn at random leaves each leaf 8 × 8/15 ÷ 2 times on average.
    scattered = {"placement": {"gpus": 8, "nodes": "scattered"}}
    times_s = [step_s(scenario, scattered | {"seed": seed}) for seed in range(40)]
    assert sum(times_s) / 40 == pytest.approx(32 / 15 * 1.75, rel=0.15)


def test_rank_order_decides_which_axis_leaves_the_node():
    scenario = ideal(MODEL | {"layers": 2}, 4, 2, pp=2, cluster={"gpus_per_node": 2})
    for order, crosses in (("tp-cp-dp-pp", False), ("tp-cp-pp-dp", True)):
        links = simulator.run(scenario, {"parallel.order": order}).links
        assert (links.query("tier == 'nic'")["dp_bytes"].sum() > 1e6) == crosses


def test_jobs_that_share_an_uplink_each_take_twice_as_long_on_it():
    for job in summary(shared([0, 2], [1, 3]))["jobs"]:
        assert (job["step_time_s"], job["alone_step_time_s"]) == exactly((2.003, 1.003))
        assert job["slowdown_vs_alone"] == pytest.approx(2.003 / 1.003)


def test_jobs_under_leaves_of_their_own_do_not_notice_each_other():
    assert [job["slowdown_vs_alone"] for job in summary(shared([0, 1], [2, 3]))["jobs"]] == [1, 1]


@pytest.mark.parametrize(("start_s", "each_s"), [(0.5, 1.503), (2, 1.003)])
def test_jobs_contend_only_while_both_run(start_s, each_s):
    result = simulator.run(shared([0, 2], [1, 3]), {"jobs.1.start": start_s})
    assert [job.summary()["step_time_s"] for job in result.jobs] == exactly([each_s] * 2)
    assert result.jobs[1].ranks["end_s"].max() == exactly(start_s + each_s)


def test_the_shipped_jobs_contend_only_on_a_thin_spine():
    def slowdowns(overrides=None):
        return [job["slowdown_vs_alone"] for job in summary("two-jobs", overrides)["jobs"]]

    assert min(slowdowns()) > 1.03
    # Sprayed uplinks sustain a little less than the NICs below them.
    assert slowdowns({"cluster.fabric.oversubscription": 1}) == pytest.approx([1, 1], abs=2e-4)


@pytest.mark.parametrize(
    ("nodes", "key", "said"),
    [
        ([[0, 1], [1, 2]], "jobs.1.placement.nodes", "node 1 is taken"),
        ([[0, 4]], "jobs.0.placement.nodes", "no node 4"),
        ([[0, 0]], "jobs.0.placement.nodes", "twice"),
        (["packed", "packed"], "jobs.1.placement.gpus", "0 are free"),
    ],
)
def test_a_placement_that_cannot_be_is_refused(nodes, key, said):
    problem = refusal(shared(*nodes))
    assert problem.key == key and said in problem.cause


def test_links_over_time_add_up_to_the_links_table():
    result = simulator.run(shared([0, 2], [1, 3]), {"jobs.1.start": 2})
    series = result.link_utilization([("leaf0", "spine0"), ("nic1", "leaf0")], slots=3)
    assert series.to_numpy().round(1).tolist() == [[1, 0], [0, 0], [1, 1]]
    table = result.links.set_index(["source", "target"])["utilization"]
    for name, column in result.link_utilization().items():
        assert column.mean() == pytest.approx(table[tuple(name.split(" → "))])
    with pytest.raises(simulator.ScenarioError, match="there is no link"):
        result.link_utilization([("nic0", "spine0")])


def test_the_tensor_parallel_cliff_is_the_edge_of_the_nvlink_domain():
    model = {"layers": 2, "hidden": 4096, "heads": 32, "vocab": 4096}

    def kept(**cluster):
        """Return the share of a GPU's throughput that is kept from TP 8 to TP 32."""
        batch = {"global": 4, "micro": 4, "seq_len": 4096}
        scenario = {"model": model, "batch": batch, "cluster": {"preset": "dgx-h100"} | cluster}
        eight, wider = (step_s(scenario, {"cluster.gpus": n, "parallel.tp": n}) for n in (8, 32))
        return eight / wider / 4

    assert kept(nics_per_node=2) < 0.5 * kept()
    assert kept() < kept(gpus_per_domain=32)


@pytest.mark.parametrize("name", ["gemma2-2b", "gemma2-9b", "gemma2-27b"])
def test_gemma_2_fits_on_its_torus(name):
    figures = summary(name)
    assert figures["fits"] and not figures["warnings"]
    assert 0.2 < figures["mfu"] < 0.7
    assert figures["busiest_link"]["tier"] in ("torus", "nic")
