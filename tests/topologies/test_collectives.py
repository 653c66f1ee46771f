"""Collectives against measurements, and each algorithm against its closed form."""

from dataclasses import replace
from statistics import median

import pytest
from helpers import GB, exactly, recorded_rows

import simulator
from simulator.ops import collective
from topologies.hardware.constants import ENTRIES, collective_fit
from topologies.hardware.presets import CLUSTERS

GIB = 2**30


def switch(gpus, **more):
    return {"preset": "ideal", "gpus": gpus, "nic_bandwidth": "1GB/s"} | more


def timed(kind, size, preset, gpus, per_node=None, algorithm=None, **more):
    width = CLUSTERS[preset].gpus_per_node
    ranks = [gpu for gpu in range(gpus) if gpu % width < (per_node or width)]
    cluster = {"preset": preset, "gpus": gpus} | more
    return simulator.collective(kind, size, cluster, ranks, algorithm=algorithm)


def test_published_timings_are_met_within_10_percent_when_large_and_25_when_small():
    errors = {}
    for series in recorded_rows("collectives.csv"):
        preset, nodes = series["preset"], int(series["nodes"])
        layout = preset, nodes * CLUSTERS[preset].gpus_per_node, int(series["ranks_per_node"])
        for point in series["bytes_and_us"].split():
            size, time_us = map(float, point.split(":"))
            error = abs(timed(series["kind"], size, *layout).time_s / (time_us * 1e-6) - 1)
            for where in ("all", nodes > 1):
                errors.setdefault((size >= 2**24, where), []).append(error)
    for (large, where), each in errors.items():
        assert median(each) < (0.10 if large else 0.25), (large, where)


@pytest.mark.parametrize(
    ("kind", "preset", "gpus", "per_node", "algorithm", "bus_gb"),
    [
        # stas00/ml-engineering, network/README.md
        ("all_reduce", "dgx-h200", 4, None, None, 363),
        ("all_reduce", "dgx-h200", 6, None, None, 436),
        ("all_reduce", "dgx-h200", 8, None, None, 473),
        ("all_reduce", "dgx-h200", 8, None, "ring", 366),
        ("all_gather", "dgx-h200", 8, None, None, 361),
        ("all_reduce", "dgx-b200", 4, None, None, 673),
        ("all_reduce", "dgx-b200", 8, None, None, 838),
        ("all_reduce", "dgx-b200", 8, None, "ring", 682),
        ("all_reduce", "dgx-a100", 8, None, None, 235),
        # NVIDIA/nccl, issue 812
        ("all_reduce", "dgx-a100", 32, None, None, 192),
        # xxrjun/nccl-tests-cluster, layouts that the fit has not seen
        ("all_reduce", "dgx-h100", 80, 2, None, 98),
        ("all_reduce", "dgx-h100", 80, 4, None, 196),
        ("all_to_all", "dgx-h100", 80, 4, None, 47.5),
        # oracle-quickstart/oci-gpu-quickstarts, nvidia/GB200/README-GB200.md
        ("all_to_all", "gb200-nvl72", 64, None, None, 623),
        ("all_to_all", "gb200-nvl72", 128, None, None, 90),
        ("all_to_all", "gb200-nvl72", 192, None, None, 62),
    ],
)
def test_bandwidths_that_were_not_fitted(kind, preset, gpus, per_node, algorithm, bus_gb):
    timing = timed(kind, 8 * GIB, preset, gpus, per_node, algorithm)
    assert timing.bus_bandwidth == pytest.approx(bus_gb * GB, rel=0.12)


def test_on_1024_gpus_a_tree_is_logarithmic_and_a_ring_is_linear():
    """Measured on A100s: 0.13 ms for the all-reduce, and 8.2 ms for the all-gather."""
    reduced = timed("all_reduce", "1KiB", "dgx-a100", 1024)
    assert reduced.algorithm == "tree LL"
    assert reduced.time_s == pytest.approx(0.13e-3, rel=0.25)
    assert timed("all_gather", "16KiB", "dgx-a100", 1024).time_s > 10 * reduced.time_s


@pytest.mark.parametrize("n", [2, 5, 8])
def test_rings_chains_and_direct_exchanges(n):
    share = (n - 1) / n
    for kind, time_s in {
        "all_reduce": 2 * share,
        "all_gather": share,
        "reduce_scatter": share,
        "all_to_all": share,
        "broadcast": 1,
        "reduce": 1,
        "send_recv": 1,
    }.items():
        timing = simulator.collective(kind, GB, switch(n))
        assert timing.time_s == exactly(time_s), kind
        assert timing.algorithm_bandwidth == pytest.approx(GB / time_s)
        assert (timing.bus_bandwidth, timing.limiting_tier) == (pytest.approx(GB), "nic")


@pytest.mark.parametrize(("n", "time_s"), [(2, 1), (8, 2), (13, 2), (64, 2)])
def test_a_double_tree_sends_the_buffer_twice_but_once_between_two(n, time_s):
    assert simulator.collective("all_reduce", GB, switch(n), algorithm="tree").time_s == exactly(
        time_s
    )


def test_a_ring_pays_a_latency_for_each_step_and_a_tree_for_each_level():
    graph = simulator.topology(switch(16, nic_bandwidth=None))
    for *_, cable in graph.edges(data=True):
        cable["latency"] = 0.25  # a second from GPU to GPU
    for algorithm, steps in (("ring", 2 * 15), ("tree", 2 * 4)):
        assert simulator.collective("all_reduce", GB, graph, algorithm=algorithm).time_s == steps


@pytest.mark.parametrize(("kind", "laps"), [("all_reduce", 2), ("all_gather", 1)])
def test_a_hierarchy_sends_only_each_gpus_piece_between_nodes(kind, laps):
    cluster = switch(12, gpus_per_node=4, scale_up_bandwidth="10GB/s")
    timing = simulator.collective(kind, GB, cluster, algorithm="hierarchical")
    assert timing.time_s == exactly(laps * (3 / 4 / 10 + 2 / 3 / 4))


@pytest.mark.parametrize(("algorithm", "sent"), [("in-switch", 1), ("ring", 2 * 7 / 8)])
def test_in_switch_reduction_sends_the_buffer_once(algorithm, sent):
    cluster = {"preset": "dgx-h100", "gpus": 8, "collective_algorithm": algorithm}
    links = simulator.replay([[collective("all_reduce", GB)]] * 8, cluster).links
    assert list(links.query("tier == 'scale-up'")["bytes"]) == pytest.approx([sent * GB] * 16)


def test_the_choice_follows_size_and_hardware():
    def chosen(*arguments):
        return timed(*arguments).algorithm

    assert chosen("all_reduce", "1KiB", "dgx-h100", 8) == "ring LL"
    assert chosen("all_reduce", GIB, "dgx-h100", 8) == "in-switch"
    assert chosen("all_reduce", "1KiB", "dgx-h100", 64) == "tree LL"
    for without_in_switch in (("dgx-h100", 4), ("dgx-a100", 8), ("mi300x", 8), ("pcie", 8)):
        assert chosen("all_reduce", GIB, *without_in_switch) == "ring simple"
    assert chosen("all_gather", GIB, "dgx-h100", 8) == "ring simple"


def test_half_the_nics_halve_a_ring_and_a_thin_spine_limits_an_all_to_all():
    whole, half = (timed("all_gather", 8 * GIB, "dgx-a100", 32, nics_per_node=n) for n in (8, 4))
    assert half.time_s / whole.time_s == pytest.approx(2, rel=0.05)
    fabric = {"kind": "fat-tree", "oversubscription": 4}
    assert timed("all_to_all", GIB, "dgx-h100", 64, fabric=fabric).limiting_tier == "leaf-spine"


@pytest.mark.parametrize(
    ("kind", "size", "options", "key"),
    [
        ("gather", GB, {}, "kind"),
        ("all_reduce", "lots", {}, "size"),
        ("all_reduce", 0, {}, "size"),
        ("all_reduce", GB, {"ranks": [0, 0]}, "ranks"),
        ("all_reduce", GB, {"ranks": [4]}, "ranks"),
        ("send_recv", GB, {"ranks": [0]}, "ranks"),
        ("all_gather", GB, {"algorithm": "tree"}, "algorithm"),
        ("all_reduce", GB, {"algorithm": "in-switch"}, "algorithm"),
    ],
)
def test_bad_arguments_are_refused_by_name(kind, size, options, key):
    with pytest.raises(simulator.ScenarioError, match=f"^{key}: "):
        simulator.collective(kind, size, switch(4), **options)


def test_a_fit_can_try_other_constants_without_changing_the_presets():
    before = simulator.collective("all_reduce", "1MB", {"preset": "dgx-h100", "gpus": 8})
    tried = collective_fit("hopper", {"common.local_copy": 9, "ampere.launch_s": 9})
    assert tried == replace(collective_fit("hopper"), local_copy=9)
    assert simulator.collective("all_reduce", "1MB", {"preset": "dgx-h100", "gpus": 8}) == before
    assert all((e.source == "collective fit") == (e.prior is not None) for e in ENTRIES.values())


@pytest.mark.parametrize(
    ("size", "size_bytes"),
    [
        ("8G", 8 * GIB),
        ("128M", 2**27),
        ("1k", 1024),
        ("0.5 g", 2**29),
        ("2Gi", 2**31),
        ("8GB", 8e9),
    ],
)
def test_a_size_may_be_written_as_in_nccl_tests(size, size_bytes):
    assert simulator.collective("all_reduce", size, switch(2)).size_bytes == size_bytes


def test_elsewhere_a_bare_prefix_is_refused_with_both_of_its_meanings():
    with pytest.raises(simulator.ScenarioError, match=r"80GiB \(binary\) or 80GB"):
        simulator.topology(switch(2, gpu={"memory": "80G"}))


@pytest.mark.parametrize("kind", ["all_gather", "all_reduce", "all_to_all"])
def test_on_a_mesh_a_group_has_one_link_for_each_other_member(kind):
    pair, four, eight = (timed(kind, 8 * GIB, "mi355x", 8, n).bus_bandwidth for n in (2, 4, 8))
    assert (four / pair, eight / pair) == pytest.approx((3, 7), rel=0.05)
    assert 0.6 < pair / (76.5 * GB) < 0.8


def test_between_two_nodes_a_tree_sends_the_buffer_once():
    """NVIDIA/nccl-tests, issue 232: one H100 and one 400 Gb/s NIC a node."""
    for size, bus_gb in (("32M", 41.3), ("8G", 50)):
        timing = timed("all_reduce", size, "dgx-h100", 16, 1, "tree")
        assert timing.bus_bandwidth == pytest.approx(bus_gb * GB, rel=0.1)


def test_on_two_nodes_with_a_slow_nic_the_tree_wins_and_exceeds_the_nic():
    """NVIDIA/nccl-tests, issues 22 and 196."""
    timing = timed("all_reduce", GIB, "pcie", 16)
    assert timing.algorithm.startswith("tree")
    assert 12.5 * GB < timing.bus_bandwidth < 12.5 * GB * 2 * 15 / 16


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter"])
def test_with_one_gpu_a_node_pat_takes_the_time_of_nccls_formula(kind):
    """tuning.cc: 8 + log2(n) × 14 / 3.5 + 2.8 n µs, and three quarters of a NIC's 48 GB/s."""
    timing = timed(kind, "32M", "dgx-h100", 128 * 8, 1)
    assert timing.algorithm == "pat"
    formula_s = (8 + 7 * 14 / 3.5 + 2.8 * 128) * 1e-6 + 2**25 / (0.75 * 48 * GB)
    assert timing.time_s == pytest.approx(formula_s, rel=0.02)
    assert timed(kind, "8G", "dgx-h100", 128 * 8, 1).algorithm == "ring simple"
    assert timed(kind, "1M", "dgx-h100", 32 * 8, 2).algorithm.startswith("ring")


@pytest.mark.parametrize("n", [2, 5, 8, 13])
def test_pat_sends_as_much_as_a_ring(n):
    timing = simulator.collective("all_gather", GB, switch(n), algorithm="pat")
    assert timing.time_s == exactly((n - 1) / n)
