"""A user's own pipeline schedule, as a function or as PyTorch's CSV."""

import pytest
from helpers import DATA, MOE, MS, exactly, executed_order, ideal, profiled, refusal, summary

import simulator
from simulator.actions import B, F, I, W, pair

ONE_F_ONE_B = ["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"]


def two_ranks(schedule, microbatches=2, layers=2):
    return ideal(profiled(layers, saved=1), 2, microbatches, pp=2, schedule=schedule)


def as_function(rows):
    return lambda ranks, microbatches, chunks: [row.split() for row in rows]


def figures_of(scenario, overrides=None):
    return summary(scenario, overrides) | {"warnings": None, "scenario": None}


def cells(text):
    return [list(filter(None, line.split(","))) for line in text.splitlines()]


def test_a_function_runs_in_the_order_that_it_gives():
    def weights_last(ranks, microbatches, chunks):
        return [
            [kind(r, i) for kind in (F, I, W) for i in range(microbatches)] for r in range(ranks)
        ]

    result = simulator.run(ideal(profiled(4), 4, 2, pp=4, schedule=weights_last))
    assert executed_order(result, 2) == ["2F0", "2F1", "2I0", "2I1", "2W0", "2W1"]
    assert result.summary()["step_time_s"] == exactly((2 * (2 + 4 - 1) + 2) * MS)


@pytest.mark.parametrize("name", ["auto", "1f1b", "interleaved"])
def test_a_function_is_not_taken_for_the_shipped_schedule_of_its_name(name):
    in_turn = as_function(["0F0 0B0 0F1 0B1", "1F0 1B0 1F1 1B1"])
    in_turn.__name__ = name
    result = simulator.run(two_ranks(in_turn))
    assert result.summary()["step_time_s"] == exactly(2 * 2 * 3 * MS)
    assert f"own {name}" in repr(result)


def test_a_pair_takes_the_time_that_the_profile_gives_it():
    def paired(ranks, microbatches, chunks):
        return [[F(0, 0), pair(F(0, 1), B(0, 0)), B(0, 1)]]

    scenario = ideal(profiled(1, paired="2.4ms"), 1, 2, schedule=paired)
    assert summary(scenario)["step_time_s"] == exactly((1 + 2.4 + 2) * MS)


@pytest.mark.parametrize(
    ("file", "schedule"),
    [
        ("pytorch-interleaved1f1b.csv", "interleaved"),
        ("pytorch-dualpipev.csv", "dualpipe-v"),
        ("pytorch-dualpipev-comms.csv", "dualpipe-v"),
    ],
)
def test_pytorchs_own_files_run_as_the_named_schedules_do(file, schedule):
    assert figures_of(two_ranks(DATA / file, 4, 4)) == figures_of(two_ranks(schedule, 4, 4))


@pytest.mark.parametrize(
    ("file", "schedule"),
    [("pytorch-interleaved1f1b.csv", "interleaved"), ("pytorch-dualpipev.csv", "dualpipe-v")],
)
def test_the_export_is_what_pytorch_writes(file, schedule):
    exported = simulator.run(two_ranks(schedule, 4, 4)).schedule_csv()
    assert cells(exported) == cells((DATA / file).read_text())


@pytest.mark.parametrize(
    "schedule",
    ["naive", "gpipe", "1f1b", "interleaved", "looped-bfs", "zb-h1", "zb-h2", "zb-v", "dualpipe-v"],
)
def test_an_exported_schedule_runs_the_same_with_every_other_feature(schedule, tmp_path):
    training = {"framework": "hai-llm", "recompute": "full", "offload": ["activations"]}
    keys = {"tp": 2, "cp": 2, "pp": 2, "ep": 4, "zero": 1, "schedule": schedule}
    scenario = ideal(
        MOE | {"layers": 4}, 16, 4, cluster={"preset": "dgx-h100"}, training=training, **keys
    )
    named, path = simulator.run(scenario), tmp_path / "schedule.csv"
    path.write_text(named.schedule_csv())
    own = {"parallel.schedule": path, "training.overlap.steps": schedule == "zb-h2"}
    from_file = summary(scenario, own)
    assert from_file | {"scenario": None} == named.summary() | {"scenario": None}


def test_dualpipe_cannot_be_exported_as_pytorch_keeps_a_stage_on_one_rank():
    with pytest.raises(simulator.ScenarioError, match=r"stage \d is on ranks 0 and 1"):
        simulator.run(two_ranks("dualpipe", 4)).schedule_csv()


def test_a_csv_is_found_beside_the_scenario_that_names_it(tmp_path):
    (tmp_path / "mine.csv").write_text("\r\n".join(row.replace(" ", ", ") for row in ONE_F_ONE_B))
    (tmp_path / "job.yaml").write_text(
        "model: {layers: 2, profile: {forward: 1ms, backward_input: 2ms}}\n"
        "cluster: {preset: ideal, gpus: 2}\n"
        "batch: {global: 2}\n"
        "parallel: {pp: 2, schedule: mine.csv}\n"
    )
    assert summary(tmp_path / "job.yaml")["step_time_s"] == exactly(9 * MS)


@pytest.mark.parametrize(
    ("first_row", "words"),
    [
        ("0F0 0F1 0B0", ["0B1 is missing"]),
        ("0F0 0F1 0B0 0I1", ["0W1 is missing"]),
        ("0F0 0F1 0F1 0B0 0B1", ["0F1 is doubled"]),
        ("0F0 0F1 0B0 0B1 0W1", ["0W1 is doubled"]),
        ("0F0 0B0 0B1 0F1", ["0B1 is misplaced", "0F1"]),
        ("0F0 0F1 0B0 0W1 0I1", ["0W1 is misplaced", "0I1"]),
        ("0F0 0F1 0F2 0B0 0B1", ["0F2", "2 microbatches"]),
        ("(0F0;0F1)OVERLAP_F_B 0B0 0B1", ["does not pair"]),
        ("0F0 0F1xyz 0B0 0B1", ["0F1xyz", "not an action"]),
        ("0F1 0B1 0F0 0B0", ["deadlock", "rank 0 waits at 0B1", "rank 1 waits at 1F0"]),
    ],
)
@pytest.mark.parametrize("form", ["function", "csv"])
def test_each_flaw_is_named(first_row, words, form, tmp_path):
    rows, path = [first_row, ONE_F_ONE_B[1]], tmp_path / "flawed.csv"
    path.write_text("\n".join(row.replace(" ", ",") for row in rows))
    problem = refusal(two_ranks(path if form == "csv" else as_function(rows)))
    assert all(word in problem.cause for word in words), problem.cause
    assert problem.fix
    assert form == "function" or problem.where.startswith(str(path))


def test_a_backward_on_another_rank_than_its_forward_is_misplaced():
    problem = refusal(two_ranks(as_function(["0F0 0F1 0B0", "1F0 1B0 1F1 1B1 0B1"])))
    assert "0B1 is misplaced: it is on rank 1, but 0F1 is on rank 0" in problem.cause


def test_a_schedule_for_another_pipeline_or_batch_is_refused():
    assert "1 rows for 2" in refusal(two_ranks(as_function(ONE_F_ONE_B[:1]))).cause
    assert refusal(two_ranks(DATA / "pytorch-dualpipev.csv", 6, 4)).key == "batch.global"


def test_a_function_that_fails_is_reported_with_its_error():
    assert "ZeroDivisionError" in refusal(two_ranks(lambda p, m, v: p / 0)).cause
