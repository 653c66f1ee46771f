"""Faults inside a step: their cost, the abort, what is shown, and what is refused."""

from math import log, sqrt

import matplotlib
import pytest
from helpers import GB, MS, exactly, ideal, profiled, refusal, step_s, summary
from matplotlib import pyplot as plt

import simulator
from simulator.scenario.resolve.setup import prepare
from simulator.simulation import jobs as simulation

PIPELINE = ideal(profiled(4), 4, 8, pp=4)  # 33 ms
# 3 ms of compute, and then an all-reduce of 10 ms.
PAIR = ideal(profiled(1, parameters="5M"), 2, cluster={"nic_bandwidth": "1GB/s"})
# Two leaves of two GPUs under two spines, whose links are what limits the all-reduce.
SPINES = ideal(
    profiled(1, parameters="5M"),
    4,
    cluster={"nic_bandwidth": "1GB/s", "fabric": {"kind": "fat-tree", "nodes_per_leaf": 2}},
)


def fault(kind, **keys):
    return {"faults": [{"kind": kind, **keys}]}


def test_a_straggler_sets_the_pace_of_a_compute_bound_data_parallel_step():
    figures = summary(ideal(profiled(4), 16), fault("straggler", rank=5, slowdown=1.5))
    assert figures["healthy_step_time_s"] == exactly(12 * MS)
    assert figures["slowdown_vs_healthy"] == pytest.approx(1.5)
    assert figures["simulated_ranks"] == 2


def test_a_straggler_strikes_and_ends_in_the_middle_of_an_op():
    slow = fault("straggler", rank=0, slowdown=2, at="0.2ms", until="0.6ms")
    assert step_s(ideal(profiled(1)), slow) == exactly(3.2 * MS)


@pytest.mark.parametrize(
    ("scenario", "faults"),
    [
        (PAIR, fault("link_down", nic=0, until="3ms")),
        (PAIR, fault("slow_link", nic=1, bandwidth="1%", at="1ms", until="2ms")),
        (PAIR, fault("switch_down", switch="leaf0", until="2ms")),
        (PIPELINE, fault("straggler", rank=3, slowdown=9, until="3ms")),
        (PIPELINE, fault("jitter", sigma=0)),
    ],
)
def test_a_fault_that_ends_before_it_matters_changes_nothing(scenario, faults):
    assert simulator.run(scenario, faults).ops([0, 1]).equals(simulator.run(scenario).ops([0, 1]))


@pytest.mark.parametrize(
    ("faults", "expected_ms"),
    [
        (fault("slow_link", nic=0, bandwidth="25%"), 43),
        (fault("slow_link", link=["nic0", "leaf0"], bandwidth="500MB/s", at="8ms"), 18),
        (fault("link_down", nic=1, at="5ms", until="25ms"), 33),
        (fault("link_down", nic=1, at="5ms", until="25ms") | {"timeout": "20ms"}, 33),
        (fault("switch_down", switch="leaf0", until="7ms"), 17),
    ],
)
def test_a_transfer_slows_or_stalls_and_then_goes_on(faults, expected_ms):
    assert step_s(PAIR, faults) == exactly(expected_ms * MS)


@pytest.mark.parametrize(
    "faults",
    [fault("switch_down", switch="spine0"), fault("link_down", link=["leaf0", "spine0"])],
)
def test_traffic_goes_round_a_fault_where_there_is_another_path(faults):
    result = simulator.run(SPINES, faults)
    carried = result.links.query("source == 'leaf0'").set_index("target")["bytes"]
    assert result.summary()["status"] == "ok"
    assert carried["spine0"] == 0 < carried["spine1"]


def test_a_stall_that_outlasts_the_timeout_aborts_the_job():
    figures = summary(PAIR, fault("link_down", nic=1, at="5ms"))
    abort = figures["abort"]
    assert (figures["status"], figures["tokens_per_s"]) == ("aborted", None)
    assert (abort["began_s"], abort["at_s"]) == (5 * MS, 600.005)
    assert "nic1 – leaf0 down" in abort["reason"]
    assert "all-reduce" in abort["waits"][0]["text"]


def test_a_dead_gpu_aborts_the_job_and_the_waits_lead_back_to_it():
    result = simulator.run(PIPELINE, fault("gpu_down", rank=2, at="10.5ms") | {"timeout": "1min"})
    abort = result.summary()["abort"]
    assert abort["at_s"] == 60.0105
    chain = {wait["rank"]: wait["waits_for"] for wait in abort["waits"][:3]}
    assert chain == {1: [2], 3: [2], 0: [1]}
    assert result.ops([2]).query("kind == 'compute'")["end_s"].max() == 10.5 * MS
    assert result.ranks["busy_s"].max() < 33 * MS
    assert all(words in repr(result) for words in ("aborted", "rank 2 dead", "Who waits on whom"))


def test_an_abort_spares_a_job_that_has_finished():
    jobs = {"jobs": [{"placement": {"gpus": 2}}] * 2, "cluster.gpus": 4}
    figures = summary(PAIR, jobs | fault("gpu_down", job=1, rank=0))
    assert [job["status"] for job in figures["jobs"]] == ["ok", "aborted"]
    assert figures["step_time_s"] == exactly(13 * MS)


def test_a_fault_that_ends_before_a_job_starts_is_not_blamed_for_its_step():
    two = [{"placement": {"gpus": 2}}, {"placement": {"gpus": 2}, "start": "50ms"}]
    slow = fault("straggler", job=0, rank=0, slowdown=2, until="10ms")
    jobs = summary(PAIR, {"jobs": two, "cluster.gpus": 4} | slow)["jobs"]
    assert ["The fault" in " ".join(job["explanation"]) for job in jobs] == [True, False]


def test_a_fault_in_one_of_several_steps_is_averaged_over_them():
    slow = fault("straggler", rank=0, slowdown=2, at="3ms", until="9ms") | {"steps": 3}
    assert step_s(ideal(profiled(1)), slow) == exactly(4 * MS)


def test_jitter_is_seeded_and_costs_more_among_more_ranks():
    def slowdown(gpus, seed=0):
        jitter = fault("jitter", sigma="5%") | {"steps": 20, "seed": seed}
        return summary(ideal(profiled(1, parameters=1), gpus), jitter)["slowdown_vs_healthy"]

    assert slowdown(2) == slowdown(2) != slowdown(2, seed=1)
    assert slowdown(32) == pytest.approx(1 + 2.07 * 0.05, abs=0.02)  # the expected maximum of 32


def test_jitter_does_not_count_the_spread_of_healthy_gpus_again():
    """Wide layers on one node, so the step is nearly all kernels."""
    job = {
        "model": {"layers": 1, "hidden": 4096, "heads": 32, "vocab": 512},
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 64, "micro": 8, "seq_len": 8192},
        "steps": 40,
    }
    healthy_s, spread = step_s(job), prepare(job).cost_model.common.speed_spread
    slight, large = (summary(job, fault("jitter", sigma=sigma)) for sigma in (0.001, 0.1))
    assert slight["healthy_step_time_s"] == large["healthy_step_time_s"] == healthy_s
    assert 1 <= slight["slowdown_vs_healthy"] < 1.002
    # The same draws on ideal GPUs, whose healthy step allows for no spread.
    bare = summary(ideal(profiled(1, parameters=1), 8), fault("jitter", sigma=0.1) | {"steps": 40})
    once = bare["slowdown_vs_healthy"] / (1 + spread * sqrt(2 * log(8)))
    assert large["slowdown_vs_healthy"] == pytest.approx(once, abs=0.01)


def test_a_fault_after_the_end_is_warned_of():
    (warning,) = summary(PIPELINE, fault("gpu_down", rank=0, at="1s"))["warnings"]
    assert "faults.0.at" in warning


@pytest.mark.parametrize(
    ("faults", "key", "words"),
    [
        (fault("straggler", rank=4, slowdown=2), "rank", "0 to 3"),
        (fault("link_down", nic=9), "nic", "0 to 3"),
        (fault("switch_down", switch="tor"), "switch", "leaf0, leaf1, spine0, spine1"),
        (fault("link_down", link=["leaf0", "leaf1"]), "link", "nic0, nic1, spine0, spine1"),
        (fault("link_down", link=["leaf0", "x"]), "link", "gpu0 to gpu3"),
        (fault("slow_link", nic=0, bandwidth="2GB/s"), "bandwidth", "has only"),
        (fault("slow_link", nic=0, bandwidth="1B/s"), "bandwidth", "too small"),
        (fault("stragler"), "kind", "straggler"),
        (fault("straggler", rank=0), "slowdown", "needs"),
        (fault("jitter", sigma="1%", rank=0), "rank", "means nothing"),
        (fault("gpu_down", rank=0, until="1s"), "until", "does not come back"),
        (fault("link_down", nic=0, at="2s", until="1s"), "until", "not after"),
    ],
)
def test_a_bad_fault_is_refused_with_what_would_do(faults, key, words):
    problem = refusal(SPINES, faults)
    assert problem.key == f"faults.0.{key}"
    assert words in str(problem)


@pytest.fixture
def no_display():
    matplotlib.use("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("plot", ["plot_timeline", "plot_utilization", "plot_memory"])
def test_plots_mark_the_fault_and_leave_out_the_timeout(plot, no_display):
    ax = getattr(simulator.run(PIPELINE, fault("gpu_down", rank=2, at="10.5ms")), plot)()
    assert "rank 2 dead" in [text.get_text() for text in ax.get_legend().get_texts()]
    assert 13 * MS < ax.get_xlim()[1] < 33 * MS


def test_the_timeline_shows_the_stall_spreading(no_display):
    ax = simulator.run(PIPELINE, fault("gpu_down", rank=2, at="10.5ms")).plot_timeline()
    starts_s = [box.get_x() for box in ax.findobj(lambda artist: artist.get_gid() == "stuck")]
    assert starts_s[:4] == pytest.approx([13 * MS, 11 * MS, 10.5 * MS, 12 * MS])


def test_the_timeline_has_a_row_for_the_faulty_rank(no_display):
    wide = ideal(profiled(1, parameters="5M"), 64, cluster={"nic_bandwidth": "1GB/s"})
    ax = simulator.run(wide, fault("slow_link", nic=37, bandwidth="50%")).plot_timeline()
    assert "rank 37" in [label.get_text() for label in ax.get_yticklabels()]


def test_a_slowed_links_utilization_is_of_what_the_fault_leaves():
    scenario = ideal(profiled(1, parameters=1e9), 2, cluster={"nic_bandwidth": "1GB/s"})
    result = simulator.run(
        scenario, {"faults": {"kind": "slow_link", "nic": 1, "bandwidth": "10%"}}
    )
    figures = result.summary()
    share = figures["sent_bytes"]["dp"] / (0.1 * GB * figures["step_time_s"])
    assert figures["busiest_link"]["utilization"] == exactly(share)
    assert result.link_utilization().max().max() == exactly(1)


@pytest.mark.parametrize("cable", [(15, 11), (15, 14), (0, 1), (10, 14)])
def test_a_lasting_fault_on_a_torus_is_routed_around_like_one_that_comes_at_once(cable):
    torus = {
        "model": profiled(8, output="1MB", parameters="1M"),
        "cluster": {"preset": "tpu-v5e", "gpus": 16},
        "batch": {"global": 16},
        "parallel": {"pp": 8},
    }
    link = [f"gpu{end}" for end in cable]
    lasting, at_once = (summary(torus, fault("link_down", link=link, at=at)) for at in (0, 1e-9))
    assert lasting["status"] == "ok"
    assert lasting["step_time_s"] == at_once["step_time_s"]


def test_a_fault_after_the_end_is_warned_of_once_and_leaves_the_setup_as_it_was():
    setup = prepare(PIPELINE, fault("straggler", rank=0, slowdown=2, at="1s"))
    for _ in range(2):
        assert [each.key for each in simulation.simulate(setup).warnings] == ["faults.0.at"]
    assert not setup.warnings


@pytest.mark.parametrize("engine", ["simpy", "compiled"])
@pytest.mark.parametrize(
    ("at_ms", "until_ms", "detours"), [(0, 140, 2), (0, 10, 1), (50, 110, 1), (10, 50, 0)]
)
def test_traffic_pays_the_delay_of_its_way_round_a_dead_link(engine, at_ms, until_ms, detours):
    """The activation takes the link at 1 ms, and its gradient at 95. The way round adds a hop."""
    sites = {"count": 3, "bandwidth": "400Gb/s", "latency": "30ms"}
    scenario = {
        "model": {"layers": 3, "profile": {"forward": "1ms", "backward_input": "1ms", "output": 8}},
        "cluster": {"preset": "dgx-h100", "gpus": 3, "gpus_per_node": 1, "sites": sites},
        "batch": {"global": 1},
        "parallel": {"pp": 3},
    }
    fault = {"kind": "link_down", "link": ["gateway0", "gateway1"]}
    faults = [fault | {"at": at_ms * MS, "until": until_ms * MS}]
    cut = simulator.run(scenario, {"faults": faults}, engine=engine).summary()
    assert cut["step_time_s"] - step_s(scenario) == pytest.approx(0.03 * detours, abs=1e-4)
