"""The catalogue of chips, against datasheets, and what naming or limiting one does."""

import networkx as nx
import pytest

import simulator
from simulator.scenario.resolve.clusters import hardware_of
from topologies.hardware.gpus import GPUS, Peaks


def gpu_of(preset, warnings=None, **gpu):
    return hardware_of({"preset": preset, "gpus": 8, "gpu": gpu}, None, warnings).gpu(0)


def job(cluster, **training):
    model = {"preset": "llama3.1-8b", "layers": 2}
    batch = {"global": 2, "seq_len": 2048}
    return {"model": model, "batch": batch, "cluster": cluster, "training": training}


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("a100", "fp32", 19.5),
        ("a100", "tf32", 156),
        ("h100", "fp32", 67),
        ("h100", "fp8", 1979),
        ("h100-pcie", "fp8", 1513),
        ("a6000", "fp32", 38.7),
        ("rtx3090", "fp32", 35.6),
        ("mi350x", "fp8", 4600),
        ("rubin", "fp8", 17_500),
        ("gb200", "nvfp4", 10_000),
        ("b300", "nvfp4", 13_500),
        ("gb300", "nvfp4", 15_000),
        ("mi355x", "mxfp8", 5000),
        ("rtx4090", "fp32", 82.6),
        ("rtx5090", "nvfp4", 1676),
        ("tpu-v6e", "fp8", 918),
        ("tpu-v7", "fp8", 4614),
        ("v100", "fp16", 125),
    ],
)
def test_peaks_are_the_datasheets(name, precision, teraflops):
    assert GPUS[name].peak_flops(precision) == pytest.approx(teraflops * 1e12, rel=0.005)


def test_which_chips_have_which_precisions():
    def having(precision):
        return {name for name, gpu in GPUS.items() if gpu.supports(precision)}

    assert having("nvfp4") == {"b200", "gb200", "b300", "gb300", "rtx5090", "rubin", "ideal"}
    assert having("mxfp8") == having("nvfp4") | {"mi350x", "mi355x"}
    assert having("bf16") == having("tf32") == GPUS.keys() - {"v100"}


def test_given_flops_scale_every_peak():
    half = gpu_of("dgx-b200", flops="1125 TFLOP/s")
    for precision in Peaks._fields:
        assert half.peak_flops(precision) == pytest.approx(GPUS["b200"].peak_flops(precision) / 2)


@pytest.mark.parametrize("name", sorted(GPUS.keys() - {"ideal"}))
def test_every_chip_runs_a_step_under_its_peak(name):
    cluster = {"preset": "pcie", "gpus": 1, "gpu": name}
    assert 0.02 < simulator.run(job(cluster, precision="fp16")).summary()["mfu"] < 1


def test_a_v100_refuses_bf16():
    with pytest.raises(simulator.ScenarioError, match=r"no bf16\n.*use fp16"):
        simulator.run(job({"preset": "pcie", "gpus": 1, "gpu": "v100"}, precision="bf16"))


@pytest.mark.parametrize("preset", ["dgx-h100", "gb200-nvl72", "mi300x", "tpu-v5p", "pcie"])
@pytest.mark.parametrize(("name", "link"), [("l40s", 32e9), ("rtx4090", 32e9), ("rtx5090", 64e9)])
def test_a_pcie_card_never_gets_a_presets_faster_links(preset, name, link):
    cluster, warnings = {"preset": preset, "gpus": 4, "gpu": name}, []
    assert link / 2 < simulator.collective("all_gather", "1GiB", cluster).bus_bandwidth < link
    hardware_of(cluster, None, warnings)
    assert ["only PCIe" in each.cause for each in warnings] == [True] * (preset != "pcie")


def test_an_h100_in_a_pcie_node_is_the_pcie_card():
    card = gpu_of("pcie", name="h100")
    assert (card.flops, card.memory_bandwidth) == (756e12, 2e12)
    assert gpu_of("pcie", name="h100", flops="800 TFLOP/s").flops == 800e12


def test_rubin_fills_a_rack_and_is_said_to_be_announced():
    cluster, warnings = {"preset": "gb300-nvl72", "gpus": 72, "gpu": "rubin"}, []
    assert 900e9 < simulator.collective("all_gather", "64GiB", cluster).bus_bandwidth < 1800e9
    hardware_of(cluster, None, warnings)
    assert ["announced" in each.cause for each in warnings] == [True]


def test_a_v100_has_six_nvlinks():
    cluster = {"preset": "dgx-h100", "gpus": 8, "gpu": "v100"}
    assert 100e9 < simulator.collective("all_gather", "1GiB", cluster).bus_bandwidth < 150e9


def test_the_clock_falls_more_slowly_than_the_power():
    limits = range(175, 701, 25)
    shares = [gpu_of("dgx-h100", power_limit=f"{watts}W").clock_share for watts in limits]
    assert shares == sorted(set(shares))
    assert shares[0] > 0
    assert shares[-1] == pytest.approx(GPUS["h100"].clock_share) == 1
    assert 500 / 700 < shares[limits.index(500)] < (500 / 700) ** (1 / 3)


@pytest.mark.parametrize(("preset", "words"), [("dgx-h100", "700W"), ("tpu-v7", "no published")])
def test_a_power_limit_that_cannot_bind_is_warned_of(preset, words):
    warnings = []
    assert gpu_of(preset, warnings, power_limit="0.9 kW").clock_share == 1
    assert [words in each.cause for each in warnings] == [True]


@pytest.mark.parametrize("limit", ["70%", "100W", 0.7, "-5W", "fast"])
def test_an_impossible_power_limit_is_refused(limit):
    with pytest.raises(simulator.ScenarioError, match=r"cluster\.gpu\.power_limit"):
        gpu_of("dgx-h100", power_limit=limit)


def test_saved_graphs_and_scenarios_keep_the_power_limit():
    cluster = {"preset": "dgx-h100", "gpus": 2, "gpu": {"power_limit": "500W"}}
    assert hardware_of(hardware_of(cluster).portable_graph()).gpu(1).power_limit_w == 500
    assert simulator.run(job(cluster)).summary()["scenario"]["cluster"]["gpu"]["power_limit"] == 500


@pytest.mark.parametrize("name", ["h10", "a10", "a30", "gh100", "mi250x", "tpu-v3"])
def test_an_unknown_chip_is_not_taken_for_another(name):
    graph = nx.Graph()
    graph.add_node("a", kind="gpu", gpu=name)
    clusters = [{"preset": "dgx-h100", "gpus": 8, "gpu": name}, graph]
    for cluster in [*clusters, {"preset": f"dgx-{name}", "gpus": 8}]:
        with pytest.raises(simulator.ScenarioError, match="memory_bandwidth") as refusal:
            hardware_of(cluster)
        assert "did you mean" not in str(refusal.value)
        assert "mi355x" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("H100", "mean dgx-h100"),
        ("hgx-b300", "mean dgx-b300"),
        ("gb200", "mean gb200-nvl72"),
        ("v5p", "mean tpu-v5p"),
        ("dgx-h20", "set cluster.gpu to h20"),
        ("RTX 4090", "use pcie"),
    ],
)
def test_a_preset_is_offered_for_the_chip_that_was_named(name, fix):
    with pytest.raises(simulator.ScenarioError, match=fix):
        hardware_of({"preset": name, "gpus": 8})


@pytest.mark.parametrize(
    ("preset", "measured_gb"),
    [("dgx-a100", 26), ("dgx-h100", 51), ("gb200-nvl72", 200), ("gb300-nvl72", 200)],
)
def test_host_links_carry_what_azure_measures(preset, measured_gb):
    """The GB300 has the GB200's CPU and link."""
    link = simulator.topology({"preset": preset, "gpus": 4}).edges["gpu0", "host0"]
    assert link["bandwidth"] * link["efficiency"] == pytest.approx(measured_gb * 1e9, rel=0.03)


def test_a_ring_through_pcie_nodes_with_fast_nics_runs_at_pcies_rate():
    cluster = {"preset": "pcie", "gpus": 32, "gpu": "l40s", "nic_bandwidth": "400Gb/s"}
    timing = simulator.collective("all_gather", "8G", cluster)
    assert timing.bus_bandwidth == pytest.approx(26e9, rel=0.03)
