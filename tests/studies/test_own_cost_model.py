"""A user's cost model reaches every study. Doubling the ops' times doubles a classroom step."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import simulator
from simulator.ops import compute

JOB = "classroom-gpipe"  # (8 + 4 - 1) microbatches of 3 ms, with free transfers
STEP_S = 0.033


class Doubled(simulator.CostModel):
    def op_s(self, op):
        return 2 * super().op_s(op)


class Scaled(simulator.CostModel):
    def __init__(self, factors):
        self.measured = factors

    def op_s(self, op):
        return self.measured[len(self.measured) // 2] * super().op_s(op)


@dataclass(frozen=True)
class Tabled(simulator.CostModel):
    table: dict = field(default_factory=dict)

    def op_s(self, op):
        return self.table["all"] * super().op_s(op)


@pytest.mark.parametrize("model", [Doubled, Doubled(), Scaled([2]), Tabled(table={"all": 2})])
def test_a_class_or_an_instance_prices_a_run_and_a_replay(model):
    assert simulator.run(JOB, {"cost_model": model}).summary()["step_time_s"] == 2 * STEP_S
    replayed = simulator.replay([[compute("1s")]], {"preset": "ideal", "gpus": 1}, cost_model=model)
    assert replayed.summary()["step_time_s"] == 2


def test_models_are_compared_and_swept_in_workers():
    vary = {"cost_model": [None, Doubled, Scaled([3])]}
    expected = pytest.approx([STEP_S, 2 * STEP_S, 3 * STEP_S])
    assert simulator.compare(JOB, vary).table["step_time_s"].tolist() == expected
    assert simulator.sweep(JOB, vary, workers=2)["step_time_s"].tolist() == expected


def test_plans_searched_schedules_and_whole_runs_keep_it():
    saves = {"failures": "none", "checkpoint": {"interval": "9min", "save": "1min"}}

    def figures(own):
        plan = simulator.plan(JOB, {"parallel.schedule": None, **own}, top=1, workers=1)
        return [
            plan.loc[0, "step_time_s"],
            simulator.run(plan.attrs["scenario"]).summary()["step_time_s"],
            simulator.run(JOB, {"parallel.schedule": "auto", **own}).summary()["step_time_s"],
            simulator.goodput(JOB, {"reliability": saves, **own}).summary()["step_time_s"],
        ]

    assert figures({"cost_model": Doubled}) == pytest.approx([2 * x for x in figures({})])


def test_what_ifs_keep_it():
    plain, doubled = (
        simulator.run(JOB, own).what_if()["step_time_s"] for own in ({}, {"cost_model": Doubled})
    )
    assert len(plain) and doubled.tolist() == pytest.approx((2 * plain).tolist())


def test_a_summary_names_the_model_and_neither_reruns_nor_claims_a_range_without_it():
    summary = simulator.run("gemma2-2b", {"model.layers": 1, "cost_model": Doubled}).summary()
    assert (summary["scenario"]["cost_model"], summary["step_time_range_s"]) == ("Doubled", None)
    with pytest.raises(simulator.ScenarioError, match="'Doubled' is not a CostModel"):
        simulator.run(summary)
    again = simulator.run(summary, {"cost_model": Doubled}).summary()
    assert again["step_time_s"] == summary["step_time_s"]


def from_a_script(factor):
    script = {"CostModel": simulator.CostModel, "FACTOR": factor, "__name__": "script"}
    exec("class Own(CostModel):\n def op_s(self, op): return FACTOR * super().op_s(op)", script)
    return script["Own"]


@pytest.mark.parametrize(
    "make",
    [
        from_a_script,
        lambda factor: Scaled(np.array([1] * 999 + [factor] + [1] * 999)),
        lambda factor: Tabled(table={"all": factor}),
    ],
)
def test_a_sweep_resumes_only_under_the_same_model(tmp_path, make):
    def sweep(model):
        own, out = {"cost_model": model}, tmp_path / "grid.csv"
        return simulator.sweep(JOB, {"seed": [0]}, own, out=out, workers=1)["step_time_s"][0]

    assert sweep(make(2)) == sweep(make(2)) == 2 * STEP_S
    for other in (None, Doubled, make(3)):
        with pytest.raises(simulator.ScenarioError, match="different scenario"):
            sweep(other)
