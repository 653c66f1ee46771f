"""What a plan may choose, where it starts, how it stops, and the buyer's table."""

import json
from itertools import count, product

import pytest
from helpers import LLAMA, MOE, command, ideal, profiled, summary

import simulator
from simulator.cli import main
from simulator.engine import choice
from simulator.engine.compiled import loading
from simulator.scenario.read.source import load
from simulator.scenario.resolve.setup import prepare
from simulator.studies.plan import search
from simulator.studies.plan.space import space_of
from simulator.studies.plan.study import Request, planned
from simulator.studies.plan.tree import Tree
from simulator.views.text.plan import search_words

DAY_S = 86_400
PIPELINE = ideal(profiled(8), 4, 8, pp=4, training={"recompute": "none"})
REPLICAS = ideal(profiled(1), 4, 1)  # 4 × 128 tokens in 3 ms


def plan(scenario, overrides=None, **options):
    return simulator.plan(scenario, overrides, **{"workers": 1, "top": 1} | options)


def small(model, **keys):
    cluster = {"preset": "dgx-h100", "gpus": 4, "gpus_per_node": 2, "nic_bandwidth": "20Gb/s"}
    return {"model": model, "cluster": cluster, "batch": {"global": 8, "seq_len": 1024}} | keys


def pipeline(**keys):
    return load(PIPELINE, keys).data


def test_only_what_the_framework_can_run_unless_any_layout_is_asked_for():
    """DeepSpeed has only 1F1B, which takes (m + p − 1) forwards and backwards of a stage."""
    scenario = pipeline(**{"training.framework": "deepspeed"})
    own, free = plan(scenario).loc[0], plan(scenario, any_layout=True).loc[0]
    assert own["parallel.schedule"] == "1f1b" and own["proven"] and not own["warnings"]
    assert own["step_time_s"] == pytest.approx((8 + 4 - 1) * 2 * 0.003)
    assert "deepspeed cannot run" in free["warnings"]
    assert free["framework_cost"] == own["step_time_s"] / free["step_time_s"] > 1


def test_a_fixed_key_is_kept_with_its_warning_only_where_nothing_avoids_it():
    scenario = ideal(profiled(8, parameters="1B"), 4, 4)
    keys = {"training.framework": "deepspeed", "parallel.zero": 3}
    assert set(plan(scenario, keys, top=5)["parallel.pp"]) == {1}
    forced = plan(scenario, keys | {"parallel.pp": 2}).loc[0]
    assert forced["parallel.zero"] == 3 and "cannot run ZeRO-3" in forced["warnings"]


def test_no_leaf_is_beyond_its_framework():
    keys = {"parallel.cp": 1, "batch.micro": 1, "parallel.layer_split": "even"}
    for framework in ("megatron", "deepspeed", "torchtitan", "transformers"):
        source = load(small(LLAMA, training={"framework": framework, "recompute": "none"}), keys)
        branches, leaves = list(Tree(space_of(source)).roots()), []
        while branches:
            branch = branches.pop()
            branches += branch.children() if branch.children else []
            leaves += [] if branch.children else [branch]
        assert leaves
        for leaf in leaves[::3]:
            warnings = prepare(source.data, leaf.overrides).warnings
            assert not [each for each in warnings if framework in each.cause], leaf.overrides


def test_the_switches_end_at_the_best_of_all_their_combinations():
    parallel = {"tp": 2, "cp": 1, "pp": 1, "ep": 4, "zero": 1, "shard_group": 2}
    scenario = small(MOE, parallel=parallel, training={"recompute": "none"})
    scenario["batch"]["micro"] = 1
    grid = {
        "training.dispatcher": ("all-to-all", "deepep", "hybridep"),
        "training.overlap.ep": (False, True),
        "training.overlap.tp": (False, True),
    }
    fixed = {"training.loss": "fused", "training.overlap.dp": True, "training.cuda_graphs": []}
    times_s = [
        summary(scenario, fixed | dict(zip(grid, values)))["step_time_s"]
        for values in product(*grid.values())
    ]
    best = plan(scenario, fixed).loc[0]
    assert best["proven"] and best["step_time_s"] == min(times_s) < times_s[0]


def test_a_plan_takes_cuda_graphs_for_small_kernels_and_fused_experts_only_on_blackwell():
    parallel = {"tp": 1, "cp": 1, "pp": 1, "ep": 4, "zero": 1, "shard_group": 4}
    scenario = small(MOE, parallel=parallel, training={"recompute": "none"})
    hopper, blackwell = (
        plan(scenario, {"cluster.preset": preset, "batch.micro": 1}).loc[0]
        for preset in ("dgx-h100", "dgx-b200")
    )
    assert hopper["training.cuda_graphs"] and not hopper["warnings"]
    assert (hopper["training.fusions"], blackwell["training.fusions"]) == (None, ["experts"])


def test_the_rule_of_thumb_spreads_experts_over_the_node_and_says_when_it_is_all_there_is():
    scenario = {
        "model": "qwen3-30b-a3b",
        "cluster": {"preset": "dgx-h100", "gpus": 256},
        "batch": {"global": 512, "seq_len": 4096},
    }
    (row,) = plan(scenario, budget="1us").to_dict("records")
    assert (row["parallel.tp"], row["parallel.ep"], row["rule_of_thumb"]) == (1, 8, True)
    assert "only the rule of thumb was simulated" in search_words(row)


@pytest.mark.parametrize("name", ["mistral-7b-lora", "nemotron-3-nano"])
def test_adapters_and_hybrids_are_planned(name):
    own = prepare(name)
    keys = {"parallel": None, "batch.micro": None, "training.recompute": None}
    table = plan(name, keys, budget="1us")
    winner = prepare(table.attrs["scenario"])
    assert table.loc[0, "fits"] and (winner.job.lora, winner.job.model) == (
        own.job.lora,
        own.job.model,
    )


def test_the_search_stops_at_its_budget(monkeypatch):
    """On a clock that ticks whenever it is read."""
    ticks = count()
    monkeypatch.setattr("time.monotonic", lambda: next(ticks))
    found = planned(load(small(LLAMA)), Request(budget=60, workers=1))
    assert next(ticks) < 90 and not found.search.proven


def test_ctrl_c_shows_and_writes_the_best_so_far(tmp_path, capsys, monkeypatch):
    def interrupt(trial):
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "try_layout", interrupt)  # the rule of thumb holds its own
    (path := tmp_path / "job.json").write_text(json.dumps(pipeline()))
    with pytest.raises(SystemExit) as ended:
        main(["plan", str(path), "--out", str(tmp_path), "--workers", "1"])
    assert ended.value.code == 130 and "best so far" in capsys.readouterr().out
    assert summary(tmp_path / "best.yaml")["step_time_s"] == pytest.approx(11 * 2 * 0.003)
    with pytest.warns(UserWarning, match="best so far"):
        table = plan(pipeline(), vary={"batch.global": [8, 16]})
    assert table["status"].tolist() == ["ok", "failed"]


def test_the_buyers_table_has_each_values_days_and_cost_at_its_own_price():
    saves = {"failures": "none", "checkpoint": {"interval": "9min", "save": "1min"}}
    keys = {"reliability": saves, "batch.global": 4}
    table = plan(REPLICAS, keys, vary={"cluster.gpus": [2, 4, 3]}, tokens="1T", price=[1, 3, 2])
    days = 1e12 / 512 * 0.003 / DAY_S / 0.9
    assert table["days"][:2].tolist() == pytest.approx([2 * days, days], rel=1e-3)
    assert table["cost"][:2].tolist() == pytest.approx([days * 96, days * 96 * 3], rel=1e-3)
    assert table["vs_best"][:2].tolist() == pytest.approx([2, 1], rel=1e-3)
    assert table["cost_vs_best"][:2].tolist() == pytest.approx([1, 3], rel=1e-3)
    assert table.loc[2, "status"] == "invalid" and "3 GPUs" in table.loc[2, "reason"]
    assert summary(table.attrs["scenarios"][0])["gpus"] == 2


def test_the_buyers_table_counts_failures_and_names_close_calls(tmp_path, capsys):
    parallel = {"tp": 1, "cp": 1, "pp": 1, "zero": 1, "shard_group": 4}
    scenario = small(LLAMA, parallel=parallel, training={"recompute": "none"})
    (path := tmp_path / "job.json").write_text(json.dumps(scenario))
    vary = ["--vary", "cluster.gpu.memory=80GB,79GB,1MB", "--tokens", "1T", "--price", "2,3,1"]
    vary += ["--budget", "1h"]  # so that it ends with its proof, however busy the machine is
    text = command(capsys, "plan", path, *vary, "--workers", 1, "--out", tmp_path)
    rows = json.loads((tmp_path / "plan.json").read_text())
    assert 0.9 < rows[0]["goodput"] < 1 and rows[0]["cost_range"][0] < rows[0]["cost_range"][1]
    assert "too close to call against" in text and "Cheapest: 80GB." in text
    assert not rows[2]["fits"] and (tmp_path / "2" / "best.yaml").is_file()


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"price": [1, 2]}, "price"),
        ({"price": [1, 2, 3], "vary": {"cluster.gpus": [2, 4]}}, "price"),
        ({"price": "1,x", "vary": {"cluster.gpus": [2, 4]}}, "price"),
        ({"vary": {"cluster.gpsu": [2, 4]}}, "cluster.gpsu"),
    ],
)
def test_bad_prices_and_keys_are_refused_by_name(options, key):
    with pytest.raises(simulator.ScenarioError) as caught:
        plan(REPLICAS, tokens="1T", **options)
    assert [problem.key for problem in caught.value.problems] == [key]


def test_a_short_budget_is_not_spent_on_compiling(monkeypatch):
    monkeypatch.setattr(loading, "is_installed", lambda: True)
    monkeypatch.setattr(loading, "is_compiled", lambda: False)
    monkeypatch.setattr(loading, "load", None)  # so that a compiled replay would fail
    monkeypatch.setattr(choice, "_is_worth_starting", lambda saving_s: True)
    table = simulator.plan("classroom-1f1b", {"parallel.schedule": None}, workers=1)
    assert table.loc[0, "proven"]
