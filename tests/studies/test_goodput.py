"""A whole run under failures, against exact formulas and Llama 3's published counts."""

import json
from math import exp, inf

import matplotlib
import pytest
from helpers import LLAMA, ideal, profiled
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from strategies import among, examples, some_of

import simulator
from simulator.cli import main
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.studies.goodput import study, trial
from simulator.studies.goodput.failure_modes import LLAMA3

HOUR, DAY = 3600, 86400
# Eight replicas, each on a node of its own, with a step of 3 s and 1,024 tokens.
JOB = ideal(profiled(1, forward=1, backward_input=1, backward_weight=1, parameters="1B"), 8)
BASE = {
    "duration": "30d",
    "failures.job_mtbf": 10_000,
    "checkpoint": {"interval": 1000, "save": 60, "load": 300},
    "recovery": {"detect": 600, "restart": 0},
    "trials": 20,
}
NO_FAILURES = {"failures": "none"}


def run(changes=None, scenario=JOB, base=BASE):
    overrides = {f"reliability.{key}": value for key, value in (changes or {}).items()}
    return simulator.goodput(scenario | {"reliability": base}, overrides)


def figures(*arguments, **options):
    return run(*arguments, **options).summary()


def exact(mtbf=10_000, interval=1000, save=60, load=300, down=600):
    """Daly (2006), for failures that strike work, saving and loading, but not downtime."""
    return interval / ((mtbf + down) * exp(load / mtbf) * (exp((interval + save) / mtbf) - 1))


def near(goodput):
    return pytest.approx(goodput, abs=0.01)


@pytest.mark.parametrize(
    ("mtbf", "save", "down", "interval", "goodput"),
    [
        (11135, 60, 600, 1116.3, 0.8311),
        (11135, 300, 600, 2388.8, 0.7255),
        (828, 60, 0, 276.5, 0.4636),
    ],
)
def test_goodput_and_the_best_interval_match_the_exact_formula(mtbf, save, down, interval, goodput):
    found = figures(
        {
            "duration": 500 * mtbf,
            "failures.job_mtbf": mtbf,
            "checkpoint": {"interval": "auto", "save": save},
            "recovery.detect": down,
        }
    )
    assert exact(mtbf, interval, save, 300, down) == pytest.approx(goodput, abs=1e-4)
    assert found["goodput"] == near(goodput)
    assert found["checkpoint_interval_s"] == pytest.approx(interval, rel=1e-3)


def test_llama3_is_interrupted_as_often_as_published_and_by_the_same_causes():
    found = simulator.goodput("llama3-405b", {"reliability.trials": 40}).summary()
    assert found["duration_s"] == pytest.approx(54 * DAY)
    assert found["interruptions"] == pytest.approx(419, rel=0.1)
    assert sum(count for count, _, _ in LLAMA3.values()) == 419
    for cause, (count, _, _) in LLAMA3.items():
        share = found["interruptions_by_cause"][cause] / found["interruptions"]
        assert share == pytest.approx(count / 419, abs=0.012), cause


def test_tokens_take_their_healthy_time_over_the_goodput():
    found = figures({"tokens": 1024 * 1e6})
    assert found["tokens"] == pytest.approx(1024e6)
    assert 3e6 / found["duration_s"] == near(exact())
    spread = found["spread"]["duration_s"]
    assert spread["p5"] < spread["p50"] < spread["p95"]


def test_without_failures_only_checkpoints_cost_time():
    assert figures(NO_FAILURES | {"duration": 10_600})["goodput"] == pytest.approx(1000 / 1060)
    found = figures(NO_FAILURES | {"checkpoint.interval": "auto"})
    assert (found["goodput"], found["checkpoint_interval_s"]) == (1, None)


def test_rates_scale_with_the_jobs_own_part_of_the_cluster():
    cluster = {"preset": "dgx-h100", "gpus": 256, "nics_per_node": 4}
    cluster["fabric"] = {"kind": "fat-tree", "nodes_per_leaf": 4}
    job = JOB | {"cluster": cluster, "placement": {"gpus": 64}, "batch": {"global": 64}}
    for kind, count in {"gpu": 64, "node": 8, "nic": 32, "switch": 2, "job": 1}.items():
        found = figures({"failures": {f"{kind}_mtbf": 1e9}}, job, {"trials": 1})
        assert found["job_mtbf_s"] == pytest.approx(1e9 / count)


def test_weibull_gaps_keep_the_mean_and_widen_the_spread():
    changes = {"duration": 30_000, "recovery.detect": 0, "trials": 600}
    even, bursty = (figures(changes | {"failures.weibull_shape": shape}) for shape in (1, 0.6))
    assert bursty["interruptions"] == pytest.approx(3, rel=0.12)
    assert bursty["spread"]["interruptions"]["std"] > 1.3 * even["spread"]["interruptions"]["std"]


def test_an_asynchronous_checkpoint_protects_nothing_until_its_upload_ends():
    found = figures({"checkpoint": {"asynchronous": True, "stall": 10, "save": 800}})
    assert found["goodput"] == near(exact(save=10, load=300 + 800))


def test_checkpoint_times_follow_from_the_state_its_sharding_and_the_storage():
    def pause_s(zero, **checkpoint):
        job = JOB | {"parallel": {"zero": zero}}
        found = figures({"checkpoint": checkpoint or None}, job, {"trials": 1})
        assert found["checkpoint_bytes"] == 14e9
        return found["checkpoint_pause_s"]

    assert pause_s(0, bandwidth_per_gpu="1GB/s") == pytest.approx(14)
    assert pause_s(1, bandwidth_per_gpu="1GB/s") == pytest.approx(14 / 8)
    assert pause_s(1, storage_bandwidth="2GB/s") == pytest.approx(7)
    assert pause_s(1, asynchronous=True) == pytest.approx(14 / 8 / 52)


def test_default_saves_take_about_as_long_as_published_ones_and_are_called_assumed():
    def result(parameters, **checkpoint):
        job = ideal(profiled(1, parameters=parameters), 384, zero=1)
        return run(scenario=job, base={"trials": 1, "checkpoint": checkpoint})

    for parameters, published_s in (("176B", 40), ("405B", 51)):  # BLOOM, and ByteCheckpoint
        found = result(parameters).summary()
        assert found["checkpoint_pause_s"] == pytest.approx(published_s, rel=0.1)
    assert result("10M").summary()["checkpoint_pause_s"] < 1
    assert "reliability.checkpoint.save" in found["assumed"]
    assert "the interval rest on defaults" in repr(result("176B"))
    assert "reliability.checkpoint.save" not in result("176B", save=60).summary()["assumed"]


def test_without_spares_every_failure_waits_for_its_repair():
    assert figures({"recovery": {"spares": 0, "repair": 3000}})["goodput"] == near(exact(down=3000))
    assert figures({"recovery": {"spares": 8, "repair": 3000}})["lost_s"]["spares"] == 0


def test_a_switch_takes_all_of_its_nodes():
    def waited_s(spares):
        changes = {"failures.job_mtbf": None, "failures.switch_mtbf": "10d"}
        return figures(changes | {"recovery": {"spares": spares, "repair": 700}})["lost_s"][
            "spares"
        ]

    assert waited_s(7) > 0 == waited_s(16)


def test_elastic_trains_on_while_a_node_is_repaired_and_then_regrows():
    changes = {"duration": "2000d", "failures.job_mtbf": "40d"}
    changes |= {"recovery": {"spares": 0, "repair": "1d"}}
    found = figures(changes | {"recovery.policy": "elastic"})
    assert found["goodput"] > figures(changes)["goodput"] + 0.015
    # An eighth of a day's training, and a stop's worth while it waits to regrow.
    expected_s = (DAY / 8 + 360) * 1000 / 1060
    lost_s = found["lost_s"]["fewer_replicas"] / found["interruptions"]
    assert lost_s == pytest.approx(expected_s, rel=0.05)


def test_elastic_waits_if_the_larger_shards_would_not_fit():
    job = JOB | {"parallel": {"zero": 1}, "cluster": JOB["cluster"] | {"gpu": {"memory": "5.6GB"}}}
    found = figures({"recovery": {"policy": "elastic", "spares": 0}}, job)
    assert found["fits"]
    assert found["lost_s"]["fewer_replicas"] == 0 < found["lost_s"]["spares"]


def test_redundant_loses_only_the_step_in_progress():
    found = figures({"recovery.policy": "redundant", "checkpoint.interval": "auto"})
    assert found["checkpoint_interval_s"] is None
    assert 0 < found["lost_s"]["rework"] < 3 * found["interruptions"]
    assert found["goodput"] == near(10_000 / (10_600 * exp(0.03)))


def test_redundant_rolls_back_when_no_peer_is_left():
    changes = {"failures.job_mtbf": None, "failures.switch_mtbf": 10_000}
    assert figures(changes | {"recovery.policy": "redundant"})["goodput"] == near(exact())


@pytest.mark.parametrize(
    ("fault", "slowed_s"), [(None, 4.5), ({"kind": "straggler", "rank": 3, "slowdown": 4}, 12)]
)
def test_a_slowdown_runs_at_the_simulated_step_time_until_it_is_noticed(fault, slowed_s):
    slowdowns = {"job_mtbf": "10h", "noticed_after": "1h", "fault": fault}
    found = figures(NO_FAILURES | {"slowdowns": slowdowns, "checkpoint.interval": "never"})
    assert found["slowed_step_time_s"] == pytest.approx(slowed_s)
    lost_s = found["lost_s"]["slowdown"] / found["interruptions"]
    assert lost_s == pytest.approx(HOUR * (1 - 3 / slowed_s), rel=0.02)
    assert found["lost_s"]["rework"] == 0


def test_corruption_rolls_back_past_several_checkpoints():
    corruption = {"job_mtbf": "5d", "noticed_after": 5 * 1060}
    found = figures(NO_FAILURES | {"corruption": corruption})
    assert found["lost_s"]["corruption"] / found["interruptions"] == pytest.approx(5500, rel=0.03)


@pytest.mark.parametrize("goal", [{"tokens": "1T"}, {"duration": "1000d"}])
def test_a_run_that_cannot_progress_says_so(goal):
    result = run(goal | {"failures.job_mtbf": "10s"})
    assert (result.summary()["status"], result.summary()["goodput"]) == ("no_progress", 0)
    assert "no progress" in repr(result)


def test_a_run_with_too_many_incidents_is_cut_short_with_an_estimate(monkeypatch):
    monkeypatch.setattr(trial, "MAX_INCIDENTS", 100)
    found = figures({"tokens": "1T"})
    assert (found["status"], found["duration_s"]) == ("cut_short", None)
    assert "at that pace" in found["warnings"][0]


def test_a_scenario_without_the_section_has_defaults_and_a_quick_estimate():
    job = ideal(LLAMA, 512, cluster={"preset": "dgx-h100"})
    found = simulator.goodput(job).summary()
    assert found["duration_s"] == pytest.approx(54 * DAY)
    assert found["interruptions"] == pytest.approx(419 / 32, rel=0.15)
    assert study.quick_goodput(simulate(prepare(job))) == pytest.approx(found["goodput"], abs=3e-3)


def test_trials_are_seeded():
    assert figures() == figures() != figures(scenario=JOB | {"seed": 1})


TIMES = among(0, 1, 100, 5000)
RARE = some_of(job_mtbf=among(500, 1e4), noticed_after=TIMES)


@examples(50)
@given(
    among({"duration": 1e5}, {"duration": 1}, {"tokens": 1e7}),
    some_of(job_mtbf=among(2000, 1e5), switch_mtbf=among(3e4), weibull_shape=among(0.5, 3)),
    st.fixed_dictionaries({"slowdowns": RARE, "corruption": RARE}),
    some_of(interval=among(0, 700, "never"), save=TIMES, load=TIMES, asynchronous=st.booleans()),
    some_of(policy=among("elastic", "redundant"), spares=among(0, 2), repair=TIMES, detect=TIMES),
)
def test_kept_and_lost_time_sum_to_the_duration(goal, failures, hidden, checkpoint, recovery):
    section = {"failures": failures, "checkpoint": checkpoint, "recovery": recovery, "trials": 2}
    result = run(base=goal | hidden | section)
    json.dumps(result.summary(), allow_nan=False)
    trials = result.trials
    lost_s = trials.filter(like="lost_")
    assert (lost_s >= 0).all(axis=None) and trials["goodput"].between(0, 1 + 1e-9).all()
    kept_s = trials["goodput"] * trials["duration_s"]
    assert list(kept_s + lost_s.sum(axis=1)) == pytest.approx(list(trials["duration_s"]))


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ({"duration": "1d", "tokens": "1T"}, "tokens"),
        ({"failures": "lama3"}, "failures.preset"),
        ({"failures": {"job_mtbf": 0}}, "failures.job_mtbf"),
        ({"checkpoint": {"interval": "often"}}, "checkpoint.interval"),
        ({"recovery": {"spares": -1}}, "recovery.spares"),
        ({"trials": 0}, "trials"),
        ({"fault": {"kind": "straggler", "rank": 8, "slowdown": 2}}, "slowdowns.fault.rank"),
        ({"fault": {"kind": "gpu_down", "rank": 0}}, "slowdowns.fault"),
        ({"fault": {"kind": "jitter", "sigma": 0.1, "at": 1}}, "slowdowns.fault.at"),
    ],
)
def test_bad_input_is_refused(section, key):
    with pytest.raises(simulator.ScenarioError) as caught:
        run(base={"slowdowns": section | {"job_mtbf": "1d"}} if "fault" in section else section)
    assert [problem.key for problem in caught.value.problems] == [f"reliability.{key}"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("recovery.policy", "elastic"),
        ("recovery.repair", "1h"),
        ("checkpoint.stall", "1s"),
        ("checkpoint.interval", "1s"),
        ("checkpoint.storage_bandwidth", "1GB/s"),
        ("slowdowns.noticed_after", "1h"),
    ],
)
def test_a_key_that_cannot_act_is_warned_of(key, value):
    (warning,) = figures({key: value, "trials": 1})["warnings"]
    assert f"reliability.{key}" in warning


def test_goodput_peaks_at_the_best_interval_and_falls_with_size(monkeypatch):
    monkeypatch.setattr(study, "_QUICK_INCIDENTS", 500)
    matplotlib.use("agg")
    result = run({"checkpoint.interval": "auto"})
    by_interval, by_size = (plot().lines[0] for plot in (result.plot_interval, result.plot_size))
    plt.close("all")
    best_s = by_interval.get_xdata()[by_interval.get_ydata(orig=False).argmax()]
    assert 0.6 < best_s / result.summary()["checkpoint_interval_s"] < 1.7
    assert list(by_size.get_ydata()) == sorted(by_size.get_ydata(), reverse=True)


def test_the_command_prints_the_summary_and_writes_the_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    settings = ["--set", "reliability={trials: 2, duration: 5d, failures.job_mtbf: 3h}"]
    with pytest.raises(SystemExit) as ended:
        main(["goodput", "classroom-ddp", *settings, "--json", "--out", str(tmp_path)])
    printed = json.loads(capsys.readouterr().out)
    assert ended.value.code == 0 and 0 < printed["checkpoint_interval_s"] < inf
    assert printed == json.loads((tmp_path / "summary.json").read_text())
    assert {path.stem for path in tmp_path.glob("*.png")} == {"progress", "interval", "size"}
