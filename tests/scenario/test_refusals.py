"""A bad scenario is refused with its file, line, key, cause and a fix."""

import re

import pytest
from helpers import MOE, ideal, profiled, refusal, summary

import simulator

GOOD = """\
model: llama3.1-8b
cluster:
  preset: dgx-h100
  gpus: 16
  nic_bandwidth: 400Gb/s
batch:
  global: 8
  micro: 1
  seq_len: 4096
parallel:
  tp: 2
  pp: 4
  schedule: interleaved
training:
  recompute: none
"""


@pytest.fixture
def edited(tmp_path):
    def write(old, new):
        assert GOOD.count(old) == 1
        path = tmp_path / "job.yaml"
        path.write_text(GOOD.replace(old, new))
        return path

    return write


@pytest.mark.parametrize(
    ("old", "new", "line", "key", "in_cause", "in_fix"),
    [
        ("schedule:", "shedule:", 13, "parallel.shedule", "key", "schedule"),
        ("training:", "trainnig:", 14, "trainnig", "key", "training"),
        ("recompute: none", "zero: 1", 15, "training.zero", "key", "parallel.zero"),
        ("400Gb/s", "400GB", 5, "cluster.nic_bandwidth", "400GB", "/s"),
        ("400Gb/s", "5us", 5, "cluster.nic_bandwidth", "5us", "/s"),
        ("gpus: 16", "gpus: many", 4, "cluster.gpus", "many", ""),
        ("gpus: 16", "gpus: -16", 4, "cluster.gpus", "-16", "1"),
        ("micro: 1", "micro: 1.5", 8, "batch.micro", "1.5", ""),
        ("dgx-h100", "dgx-h10", 3, "cluster.preset", "dgx-h10", "dgx-h100"),
        ("llama3.1-8b", "lama3.1-8b", 1, "model", "lama3.1-8b", "llama3.1-8b"),
        ("interleaved", "interleave", 13, "parallel.schedule", "interleave", "interleaved"),
        ("pp: 4", "pp: 5", 12, "parallel.pp", "16 GPUs", "pp: 4"),
        ("tp: 2", "tp: 2\n  dp: 4", 12, "parallel.dp", "leave 2", "32 GPUs"),
        ("tp: 2", "ep: 2\n  tp: 2", 11, "parallel.ep", "no experts", "remove"),
        ("global: 8", "global: 9", 7, "batch.global", "9", "8 or 10"),
        ("global: 8", "global: 4", 7, "batch.global", "2 microbatches", "use 8"),
        ("global: 8", "global: 12", 7, "batch.global", "6 microbatches", "8 or 16"),
        ("seq_len: 4096", "seq_len: 4097", 9, "batch.seq_len", "4097", "4096 or 4098"),
        ("  seq_len: 4096\n", "", 6, "batch.seq_len", "missing", "tokens"),
        ("pp: 4", "pp: 4\n  virtual_stages: 9", 12, "parallel.pp", "36 stages", "virtual_stages"),
    ],
)
def test_the_problem_says_where_what_and_how_to_mend_it(
    edited, old, new, line, key, in_cause, in_fix
):
    path = edited(old, new)
    problem = refusal(path)
    assert (problem.where, problem.key) == (f"{path}:{line}", key)
    assert in_cause in problem.cause
    assert problem.fix and in_fix in problem.fix
    assert str(problem).startswith(f"{path}:{line}: {key}: ")


@pytest.mark.parametrize(
    ("old", "new", "lines"), [("micro: 1", "micro: [1", (8, 9)), ("micro: 1", "global: 8", (8,))]
)
def test_broken_yaml_is_located(edited, old, new, lines):
    path = edited(old, new)
    assert refusal(path).where in [f"{path}:{line}" for line in lines]


def test_an_override_is_blamed_rather_than_the_file():
    problem = refusal("gpt3-175b", {"parallel.tp": 0})
    assert (problem.where, problem.key) == ("override", "parallel.tp")


def test_all_unknown_keys_are_reported_at_once():
    with pytest.raises(simulator.ScenarioError) as caught:
        simulator.run("gpt3-175b", {"parallel.tpp": 8, "batch.mikro": 1})
    assert {problem.key for problem in caught.value.problems} == {"parallel.tpp", "batch.mikro"}


def test_an_unknown_scenario_gets_the_nearest_name():
    assert "gpt3-175b" in refusal("gpt3-175").fix


@pytest.mark.parametrize(
    ("gpus", "degrees"),
    [(16, {"pp": 3}), (24, {"tp": 4, "pp": 4}), (12, {"tp": 8}), (24, {"tp": 16})],
)
def test_the_layouts_offered_divide_the_gpus(gpus, degrees):
    problem = refusal(ideal(MOE, gpus, **degrees) | {"batch": {"global": gpus, "seq_len": 96}})
    offers = re.findall(r"(\w\w): (\d+)", problem.fix)
    assert offers
    for axis, degree in offers:
        layout = degrees | {axis: int(degree)}
        assert gpus % (layout.get("tp", 1) * layout.get("pp", 1)) == 0


@pytest.mark.parametrize(
    ("scenario", "key", "in_cause"),
    [
        (ideal(MOE, 3, tp=3, sequence_parallel=False), "parallel.tp", "8 heads"),
        (ideal(MOE, 6, ep=3), "parallel.ep", "16 experts"),
        (ideal(MOE, 6, ep=4), "parallel.ep", "6 expert ranks"),
        (ideal(MOE, 16, cp=16, cp_style="ulysses"), "parallel.cp", "8 heads"),
        (ideal(MOE, 8, zero=3, shard_group=3), "parallel.shard_group", "8 replicas"),
        (ideal(MOE | {"top_k": 17}), "model.top_k", "17"),
        (ideal(MOE | {"routing": {"skew": 5}}), "model.routing.skew", "more tokens"),
        (ideal(MOE | {"kv_heads": 3}), "model.kv_heads", "heads (8)"),
        (ideal(profiled(2), 2, tp=2), "parallel.tp", "profiled"),
        (ideal(profiled(2, forward="1GB")), "model.profile.forward", "1GB"),
        (ideal(profiled(2), 4, pp=4), "parallel.pp", "2 layers"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(scenario, key, in_cause):
    problem = refusal(scenario)
    assert problem.key == key
    assert in_cause in problem.cause and problem.fix


@pytest.mark.parametrize(
    ("scenario", "axis"),
    [
        (ideal(MOE, 6, ep=3), "ep"),
        (ideal(MOE, 6, ep=4), "ep"),
        (ideal(MOE, 8, zero=3, shard_group=3), "shard_group"),
        (ideal(MOE, 6, tp=3, sequence_parallel=False), "tp"),
    ],
)
def test_the_degrees_offered_for_a_model_can_be_run(scenario, axis):
    for degree in re.findall(r"\d+", refusal(scenario).fix):
        overrides = {f"parallel.{axis}": int(degree), "batch.global": 24}
        assert summary(scenario, overrides)["status"] == "ok"


def test_a_key_that_can_do_nothing_gets_a_warning():
    (warning,) = summary(ideal(MOE, cp_style="ulysses"))["warnings"]
    assert "parallel.cp_style" in warning and "no effect" in warning


def test_a_job_that_does_not_fit_is_still_simulated():
    scenario = {
        "model": "llama3.1-8b",
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 8, "seq_len": 4096},
    }
    figures = summary(scenario)
    assert (figures["status"], figures["fits"]) == ("ok", False)
    assert figures["step_time_s"] > 0
    assert (
        figures["peak_memory_bytes"] > 18 * figures["parameters"] > figures["usable_memory_bytes"]
    )
    sharded = summary(scenario, {"parallel.zero": 1})["peak_memory_bytes"]
    assert figures["peak_memory_bytes"] - sharded == 12 * figures["parameters"] * 7 / 8
    assert summary(scenario, {"parallel.zero": 3})["fits"]
