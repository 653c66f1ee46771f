"""A plan finds what simulating every layout finds, and its bounds never overshoot."""

import json
from itertools import islice, product
from random import Random

import numpy as np
import pytest
from helpers import LLAMA, MOE, UNIT_COSTS, command, ideal, profiled, summary
from hypothesis import assume, given, note
from hypothesis import strategies as st
from matplotlib import pyplot as plt
from strategies import SCHEDULES, examples, post_trained, scenarios

import simulator
from schedules.ops import AXES
from schedules.pipelines import registry
from simulator.scenario.read.source import load
from simulator.scenario.resolve.setup import prepare
from simulator.studies.plan.bounds import work
from simulator.studies.plan.bounds.programs import program_bounds
from simulator.studies.plan.choices import MESH_KEYS
from simulator.studies.plan.search import Search
from simulator.studies.plan.space import KEYS, space_of
from simulator.studies.plan.tree import Tree

DAY_S = 86_400
GENERATOR = [f"post_training.generation.{name}" for name in ("gpus", "tp", "ep")]
SWITCHES = {f"training.overlap.{axis}": axis in ("dp", "cp", "pp") for axis in AXES} | {
    "training.dispatcher": "all-to-all",
    "training.loss": "plain",
    "parallel.order": "tp-cp-dp-pp",
    "parallel.cp_style": "ring",
    "training.cuda_graphs": [],
}


def plan(scenario, overrides=None, **options):
    return simulator.plan(scenario, overrides, **{"workers": 1, "top": 1} | options)


def on_two_nodes(model, memory, **keys):
    cluster = {"preset": "dgx-a100", "gpus": 4, "gpus_per_node": 2, "nic_bandwidth": "20Gb/s"}
    scenario = {"model": model, "cluster": cluster | {"gpu": {"memory": memory}}}
    return load(scenario | {"batch": {"global": 4, "seq_len": 2048}} | keys, SWITCHES).data


def classroom(memory="1TB", gpus=4, **profile):
    """Eight layers with 16 GB of model state each."""
    model = profiled(8, parameters="1B", **profile)
    cluster = {"gpu": {"memory": memory}, "nic_bandwidth": "1TB/s"}
    return ideal(model, gpus, 8 // gpus, cluster=cluster)


def everything(scenario, grid):
    for values in product(*grid.values()):
        try:
            yield summary(scenario, dict(zip(grid, values)))
        except simulator.ScenarioError:
            continue


WIDE = LLAMA | {"hidden": 4096, "ffn_hidden": 14_336}
UNEVEN = [UNIT_COSTS | {"forward": f"{n}ms", "saved": "1GB"} for n in (1, 5, 1, 1, 2, 1, 1, 4)]
DEGREES = (1, 2, 4)
SMALL_SPACES = {
    "degrees": (
        on_two_nodes(
            WIDE,
            "4.46GB",
            parallel={"schedule": "1f1b", "layer_split": "even", "zero": 1, "shard_group": 1},
            training={"recompute": "none"},
        ),
        {f"parallel.{axis}": DEGREES for axis in ("tp", "pp")}
        | {"parallel.cp": (1, 2), "batch.micro": DEGREES},
    ),
    "sharding": (
        on_two_nodes(WIDE, "8GB", parallel={"tp": 1, "cp": 1, "pp": 1}),
        {
            "parallel.zero": range(4),
            "parallel.shard_group": (None, 2),
            "training.recompute": ("none", "selective", "full"),
            "training.recompute_modules": [["norm", "activation"]],
            "training.recompute_layers": (None, 1),
        },
    ),
    "experts": (
        on_two_nodes(
            MOE | {"hidden": 2048, "expert_ffn_hidden": 2048},
            "4.8GB",
            parallel={"cp": 1, "pp": 1, "zero": 1, "shard_group": 1},
            training={"recompute": "none"},
        ),
        {"parallel.tp": DEGREES, "parallel.ep": DEGREES, "batch.micro": DEGREES},
    ),
    "pipelines": (
        {
            "model": {"layers": 8, "profile": UNEVEN},
            "cluster": {"preset": "ideal", "gpus": 2, "gpu": {"memory": "9GB"}},
            "batch": {"global": 4},
            "parallel": {"pp": 2},
            "training": {"recompute": "none"},
        },
        {
            "parallel.schedule": [name for name in SCHEDULES if name != "naive"],
            "parallel.virtual_stages": (1, 2, 3, 4),
            "parallel.layer_split": ("even", "balanced"),
        },
    ),
}


@pytest.mark.parametrize("name", SMALL_SPACES)
def test_the_best_is_that_of_simulating_everything(name):
    scenario, grid = SMALL_SPACES[name]
    runs = sorted(everything(scenario, grid), key=lambda run: run["step_time_s"])
    assert runs[0]["memory_verdict"] != "fits", "memory should decide something"
    table = plan(scenario, any_layout=name == "experts")  # Megatron cannot run its quickest
    best = next(run for run in runs if run["memory_verdict"] == "fits")
    assert table.loc[0, "step_time_s"] == best["step_time_s"]
    assert table.loc[0, "proven"] and set(table["memory_verdict"]) == {"fits"}


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_generator_is_laid_out_as_well_as_by_simulating_everything(staleness):
    post = {"method": "grpo", "responses": {"mean": 100}, "staleness": staleness}
    scenario = on_two_nodes(
        WIDE,
        "40GB",
        batch={"global": 24, "micro": 1, "seq_len": 1024},
        parallel={"cp": 1, "pp": 1, "zero": 1, "shard_group": 1},
        training={"recompute": "none"},
        post_training=post | {"update_batch": 12},
    )
    grid = {"parallel.tp": DEGREES, GENERATOR[0]: range(staleness, 4), GENERATOR[1]: DEGREES}
    times_s = sorted(run["step_time_s"] for run in everything(scenario, grid))
    table = plan(scenario)
    best, winner = table.loc[0], table.attrs["scenario"]
    assert best["proven"]
    assert best["lower_bound_s"] <= times_s[0] <= best["step_time_s"] <= times_s[0] / 0.99
    assert summary(winner)["step_time_s"] == best["step_time_s"]
    assert prepare(winner).job.post_training.staleness == staleness
    assert best["parallel.tp"] * best["parallel.dp"] + best[GENERATOR[0]] == 4


def test_a_plan_stays_within_a_memory_limit():
    scenario, grid = SMALL_SPACES["sharding"]
    runs = sorted(everything(scenario, grid), key=lambda run: run["step_time_s"])
    free = plan(scenario).loc[0]
    limit = free["peak_memory_bytes"] - 1
    best = next(run for run in runs if run["fits"] and run["peak_memory_bytes"] <= limit)
    table = plan(scenario | {"parallel": scenario["parallel"] | {"memory_limit": int(limit)}})
    assert free["step_time_s"] <= table.loc[0, "step_time_s"] <= best["step_time_s"]
    assert table["peak_memory_bytes"].max() <= limit
    assert "memory_limit" not in str(table.loc[0, "warnings"])


@pytest.mark.parametrize(
    "keys",
    [
        {"cluster.sites": {"count": 2, "bandwidth": "1GB/s"}, "batch.global": 64},
        {"post_training": {"method": "grpo", "responses": {"mean": 20}}},
        {"post_training": {"method": "ppo", "responses": {"mean": 20}}},
    ],
)
def test_the_tree_counts_the_links_between_sites_and_the_work_of_hosts(keys):
    scenario = {
        "model": {"layers": 8, "hidden": 1024, "heads": 8, "vocab": 1024},
        "cluster": {"preset": "dgx-h100", "gpus": 4, "gpus_per_node": 2},
        "batch": {"global": 32, "seq_len": 256, "micro": 1},
        "parallel": {"tp": 1, "cp": 1, "pp": 1, "zero": 3, "shard_group": 4},
    }
    source = load(scenario, keys)
    branch = next(Tree(space_of(source, any_layout=True)).roots())
    while branch.children:
        branch = next(branch.children())
    layout = {key: value for key, value in branch.overrides.items() if value is not None}
    assert 0.6 < branch.time_s / summary(source.data, layout)["step_time_s"] <= 1


@examples(30)
@given(scenarios(), st.sets(st.sampled_from(KEYS)), st.integers(0, 1000))
def test_no_bound_is_above_the_simulation(scenario, freed, seed):
    check_bounds(scenario, freed, seed)


@examples(10)
@given(post_trained(), st.sets(st.sampled_from((*KEYS, *GENERATOR))), st.integers(0, 1000))
def test_no_bound_is_above_a_simulation_of_post_training(scenario, freed, seed):
    generates = "generation" in scenario["post_training"]
    check_bounds(scenario, freed if generates else freed - {*GENERATOR}, seed)


def check_first_layout(scenario, branch):
    while branch.children:
        branch = next(branch.children())
    figures = summary(scenario, {k: x for k, x in branch.overrides.items() if x is not None})
    assert branch.time_s <= figures["step_time_s"]
    assert branch.memory_bytes <= figures["peak_memory_bytes"]


def check_bounds(scenario, freed, seed):
    """Checks every branch on a random way down to a layout, and that layout's op streams."""
    random = Random(seed)
    if scenario["parallel"]["schedule"] == registry.AUTO:  # a plan searches the named ones first
        freed = freed | {"parallel.schedule"}
    source = load(scenario, dict.fromkeys((*freed, "parallel.dp")))
    space, path = space_of(source, any_layout=True), []
    roots = list(Tree(space).roots())
    random.shuffle(roots)
    branches = list(islice((root for root in roots if space.job(root.overrides)), 1))
    while branches:
        path.append(branch := random.choice(branches))
        branches = list(branch.children()) if branch.children else []
    assume(path and not path[-1].children)  # the keys that stayed fixed may rule a branch out
    layout = {key: value for key, value in path[-1].overrides.items() if value is not None}
    note(f"{layout=}")
    figures = summary(source.data, layout)
    bounds = [(branch.time_s, branch.memory_bytes) for branch in path]
    note(f"{bounds=}")
    for time_s, memory_bytes in (*bounds, program_bounds(prepare(source.data, layout))):
        assert time_s <= figures["step_time_s"]
        assert memory_bytes <= figures["peak_memory_bytes"]


@pytest.mark.parametrize(
    ("parallel", "training"),
    [
        ({"pp": 2, "schedule": "gpipe"}, {"framework": "pytorch"}),  # FSDP does not autocast
        ({"schedule": "interleaved", "virtual_stages": 3}, {"recompute_layers": 2}),
        ({"pp": 2, "schedule": "gpipe"}, {"keep": ["q", "attention"], "keep_on_host": True}),
    ],
)
def test_no_bound_is_above_any_layout_whose_layers_depend_on_it(parallel, training):
    recompute = "none" if "framework" in training else "full"
    scenario = {
        "model": {"layers": 6, "hidden": 384, "heads": 24, "vocab": 1001},
        "cluster": {"preset": "dgx-h100", "gpus": 4},
        "batch": {"global": 12, "micro": 1, "seq_len": 768},
        "parallel": {"tp": 1, "cp": 1, "pp": 1, "layer_split": "even"} | parallel,
        "training": training | {"recompute": recompute},
    }
    fixed = space_of(load(scenario)).fixed
    paths = [[root] for root in Tree(space_of(load(scenario), any_layout=True)).roots()]
    while paths[0][-1].children:
        paths = [[*path, child] for path in paths for child in path[-1].children()]
    assert len(paths) == 4
    for path in paths:
        figures = summary(scenario, path[-1].overrides | fixed)
        assert max(branch.time_s for branch in path) <= figures["step_time_s"]
        assert max(branch.memory_bytes for branch in path) <= figures["peak_memory_bytes"]


@pytest.mark.parametrize(
    "model", [{"preset": "qwen3-30b-a3b", "layers": 4}, {"preset": "llama3.2-1b", "layers": 4}]
)
def test_no_bound_depends_on_which_pipeline_was_priced_first(model):
    """The experts' loads and a tied head's gradient both change with pp."""
    scenario = {
        "model": model,
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 32, "micro": 2, "seq_len": 8192},
        "parallel": {"tp": 1, "cp": 1, "zero": 2, "schedule": "1f1b", "layer_split": "balanced"},
        "training": {"framework": "torchtitan", "recompute": "full"},
    }
    scenario["parallel"]["ep"] = 2 if "qwen" in model["preset"] else 1
    for branch in islice(Tree(space_of(load(scenario), any_layout=True)).roots(), 2):
        check_first_layout(scenario, branch)


@pytest.mark.parametrize(
    "training",
    [
        {"framework": "pytorch", "recompute": "none"},  # autocast does not copy the embedding
        {"recompute": "full", "recompute_layers": 2},  # the other layers hold their lasting loads
        {"recompute": "full", "overlap": {"ep": True}},  # a pair's all-to-alls launch cheaply
    ],
)
def test_no_bound_is_above_a_simulation_of_experts(training):
    scenario = {
        "model": {"preset": "qwen3-30b-a3b", "layers": 8},
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 16, "micro": 1, "seq_len": 2048},
        "parallel": {"tp": 4, "cp": 1, "pp": 1, "ep": 4, "zero": 0, "schedule": "1f1b"},
        "training": training,
    }
    (branch,) = Tree(space_of(load(scenario), any_layout=True)).roots()
    check_first_layout(scenario, branch)


@pytest.mark.parametrize(
    "parallel",
    [
        {"pp": 1, "zero": 3},
        {"pp": 2, "zero": 2, "schedule": "interleaved", "virtual_stages": 2},
        {"pp": 2, "zero": 3, "schedule": "1f1b"},
    ],
)
def test_bounds_see_what_each_microbatch_gathers_and_reduces(parallel):
    def bounds_and_step_s(nic_bandwidth):
        scenario = {
            "model": WIDE | {"layers": 16},
            "cluster": {"preset": "dgx-h100", "gpus": 32, "nic_bandwidth": nic_bandwidth},
            "batch": {"global": 32, "micro": 1, "seq_len": 8192},
            "parallel": {"tp": 4, "cp": 1, "layer_split": "even"} | parallel,
            "training": {"recompute": "none"},
        }
        (branch,) = Tree(space_of(load(scenario))).roots()
        while branch.children:
            branch = next(branch.children())
        layout = {key: value for key, value in branch.overrides.items() if value is not None}
        closest_s = program_bounds(prepare(scenario, layout))[0]
        return branch.time_s, closest_s, summary(scenario, layout)["step_time_s"]

    quick, slow = map(bounds_and_step_s, ("400Gb/s", "25Gb/s"))
    for *bounds_s, step_s in (quick, slow):
        assert 0.6 * step_s < min(bounds_s) <= max(bounds_s) <= step_s
    assert slow[0] > quick[2]


@pytest.mark.parametrize("name", registry.SCHEDULES)
@pytest.mark.parametrize("runtime", ["megatron", "pytorch"])
def test_a_long_schedule_is_counted_from_a_short_one(name, runtime):
    entry = registry.SCHEDULES[name]
    for p, v, paired in product((1, 2, 3, 4), (1, 2, 3), (False, True)):
        if (name == "dualpipe" and p % 2) or (v != entry.chunks and not entry.takes_chunks):
            continue
        few, real = (
            work.pass_counts(registry.orders_of(name, p, m, v, runtime, None, paired))
            for m in (2 * p, 5 * p)
        )
        counts = work.repeated(few, 2.5)
        assert (counts.in_flight <= real.in_flight).all()
        assert (counts.has_stage <= real.has_stage).all()
        for field in ("forwards", "first_stage", "last_stage", "backwards", "has_pairs"):
            assert np.array_equal(getattr(counts, field), getattr(real, field)), (field, p, v)


@pytest.fixture(scope="module")
def tight():
    scenario = classroom("50GB", saved="2GB")
    return scenario, plan(scenario, top=3)


def test_every_row_runs_as_a_scenario_to_its_own_figures(tight):
    scenario, table = tight
    assert len(table) > 3 and table["step_time_s"].is_monotonic_increasing
    for row in table.to_dict("records"):
        figures = summary(scenario, {key: value for key, value in row.items() if "." in key})
        assert figures["step_time_s"] == row["step_time_s"]
        assert figures["peak_memory_bytes"] == row["peak_memory_bytes"]
    assert summary(table.attrs["scenario"])["step_time_s"] == table.loc[0, "step_time_s"]


def test_the_memory_front_pays_time_for_each_saving(tight):
    front = tight[1].query("on_memory_front")
    assert len(front) > 1 and front["peak_memory_bytes"].is_monotonic_decreasing
    drawn = simulator.plot_plan(tight[1]).lines[0].get_xdata()
    assert set(front["peak_memory_bytes"]) <= set(drawn)
    plt.close("all")


def test_the_rule_of_thumb_takes_the_shortest_pipeline_that_fits(tight):
    scenario, table = tight
    runs = everything(scenario, {"parallel.pp": DEGREES, "parallel.zero": [1]})
    first = next(run for run in runs if run["fits"])["scenario"]["parallel"]["pp"]
    assert table.query("rule_of_thumb")["parallel.pp"].tolist() == [first] != [1]


def test_keys_that_the_scenario_sets_stay_fixed():
    """Each is a poor choice, and two are also the defaults."""
    fixed = {"parallel.schedule": "naive", "training.recompute": "full"}
    fixed |= {"parallel.zero": 0, "parallel.layer_split": "even"}
    table = plan(classroom(), fixed, top=5)
    assert sorted(table["parallel.pp"]) == [1, 2, 4]
    assert {key: set(table[key]) for key in fixed} == {key: {x} for key, x in fixed.items()}
    assert set(plan(classroom(), {"parallel.dp": 2}, top=5)["parallel.pp"]) == {2}


def test_when_nothing_fits_the_fewest_gpus_are_named():
    """128 GB of state needs seven GPUs of 20 GB, but seven cannot share eight layers evenly."""
    scenario = classroom("20GB", gpus=2)
    (row,) = plan(scenario).to_dict("records")
    assert (row["fits"], row["fewest_gpus"]) == (False, 8)
    assert "fewest GPUs that would do are 8" in row["why"]
    assert plan(scenario, {"cluster.gpus": 8}).loc[0, "fits"]


def test_a_search_that_runs_out_of_time_does_not_claim_the_best():
    best = plan(classroom(), budget="1us").loc[0]
    assert not best["proven"] and best["lower_bound_s"] < best["step_time_s"]


def test_days_and_cost_follow_from_the_step_and_the_goodput():
    scenario = ideal(profiled(1), 4, 1)  # 4 × 128 tokens in 3 ms
    days = 1e12 / 512 * 0.003 / DAY_S
    best = plan(scenario, tokens="1T", price=2.5).loc[0]
    assert (best["days"], best["cost"]) == pytest.approx((days, days * 24 * 4 * 2.5))

    saves = {"failures": "none", "checkpoint": {"interval": "9min", "save": "1min"}}
    best = plan(scenario, {"reliability": saves | {"tokens": "1T"}}, price=2.5).loc[0]
    expected = 0.9, days / 0.9, days / 0.9 * 24 * 4 * 2.5
    assert (best["goodput"], best["days"], best["cost"]) == pytest.approx(expected, rel=1e-3)


def test_the_command_writes_a_winner_that_runs(tmp_path, capsys):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(classroom("50GB", saved="2GB")))
    rows = json.loads(command(capsys, "plan", path, "--json", "--out", tmp_path, "--workers", 2))
    assert rows[0]["proven"] is True and all(row["why"] for row in rows)
    assert summary(tmp_path / "best.yaml")["step_time_s"] == rows[0]["step_time_s"]
    assert (tmp_path / "plan.png").stat().st_size


@pytest.mark.parametrize(("preset", "is_written"), [("llama3.1-8b", True), ("gemma2-9b", False)])
def test_no_launch_of_another_model_is_written(tmp_path, capsys, preset, is_written):
    from simulator.cli.plan import _launch

    winner = {
        "model": {"preset": preset, "layers": 2},
        "cluster": {"preset": "dgx-h100", "gpus": 1},
        "batch": {"global": 1, "seq_len": 1024},
    }
    assert list(_launch(winner, tmp_path)) == ["launch.sh"] * is_written
    assert ("another model" in capsys.readouterr().err) != is_written


@pytest.mark.parametrize(
    ("overrides", "options", "key"),
    [
        ({}, {"budget": "soon"}, "budget"),
        ({}, {"top": 0}, "top"),
        ({}, {"workers": 0}, "workers"),
        ({}, {"price": 2}, "price"),
        ({}, {"tokens": -1}, "tokens"),
        ({"batch.global": None}, {}, "batch.global"),
        ({"parallel.pp": 3}, {}, "parallel.pp"),
    ],
)
def test_bad_input_is_refused_by_name(overrides, options, key):
    with pytest.raises(simulator.ScenarioError) as caught:
        plan(classroom(), overrides, **options)
    assert [problem.key for problem in caught.value.problems] == [key]


@pytest.mark.parametrize(("gain", "ep"), [(1.05, 64), (1.2, 128)])
def test_experts_leave_a_rack_only_for_a_clear_gain(gain, ep):
    cluster = {"preset": "gb300-nvl72", "gpus": 128}
    job = {"model": "qwen3-30b-a3b", "cluster": cluster, "batch": {"global": 128, "seq_len": 512}}
    search = Search(Tree(space_of(load(job))), {})
    for degree, time_s in ((64, gain), (128, 1)):
        figures = {"step_time_s": time_s, "peak_memory_bytes": 1, "memory_verdict": "fits"}
        search.add(search.found_of(dict(zip(MESH_KEYS, (1, 1, 1, degree))), figures))
    assert search.best.overrides["parallel.ep"] == ep


def test_a_framework_that_recomputes_by_default_is_bounded_without_recomputation():
    scenario = {
        "model": {"layers": 4, "hidden": 1024, "heads": 8, "vocab": 1024},
        "cluster": {"preset": "dgx-h100", "gpus": 1},
        "batch": {"global": 4, "micro": 4, "seq_len": 4096},
        "training": {"framework": "trl"},
    }
    (root,) = Tree(space_of(load(scenario))).roots()
    mesh = next(root.children())
    plain = summary(scenario, mesh.overrides | {"training.recompute": "none"})
    assert 0 < mesh.time_s <= plain["step_time_s"]
