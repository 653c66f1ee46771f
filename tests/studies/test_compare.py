"""Runs side by side."""

import json

import pytest
from helpers import MS, command, exactly, ideal, profiled, summary
from matplotlib import pyplot as plt

import simulator
from schedules.pipelines.registry import SCHEDULES


def test_every_schedule_is_a_row_with_its_time_or_its_reason(capsys):
    """Six microbatches are too few for DualPipe on four ranks."""
    job = ["classroom-1f1b", "--set", "model.layers=8", "--set", "batch.global=6"]
    printed = command(capsys, "compare", *job, "--vary", "parallel.schedule=all", "--json")
    rows = {row["name"]: row for row in json.loads(printed)}
    assert list(rows) == list(SCHEDULES)
    assert rows["naive"]["step_time_s"] == exactly(6 * 8 * 3 * MS)
    assert rows["1f1b"]["step_time_s"] == exactly((6 + 3) * 2 * 3 * MS)
    assert rows["dualpipe"]["status"] == "invalid"
    assert "gives 6 microbatches" in rows["dualpipe"]["reason"]


def test_a_name_that_the_figures_leave_no_room_for_has_its_own_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "48")
    vary = ["--vary", "parallel.schedule=gpipe,1f1b", "--vary", "batch.global=8,16"]
    lines = command(capsys, "compare", "classroom-1f1b", *vary).splitlines()
    for name, step_ms in (("gpipe, global 8", (8 + 3) * 3), ("1f1b, global 16", (16 + 3) * 3)):
        assert lines[lines.index(name) + 1].split()[:2] == [str(step_ms), "ms"]


def test_the_table_has_only_the_keys_that_differ():
    runs = simulator.compare(["classroom-ddp", "classroom-fsdp"])
    assert [name for name in runs.table if "." in name] == ["parallel.zero"]
    ddp_s, fsdp_s = (summary(name)["step_time_s"] for name in ("classroom-ddp", "classroom-fsdp"))
    assert runs.table["vs_best"].tolist() == [1, fsdp_s / ddp_s]
    assert "parallel.zero" in repr(runs)


def test_a_run_that_does_not_fit_is_no_yardstick():
    scenario = ideal(profiled(8, saved="1GB"), 4, 8, pp=4, cluster={"gpu": {"memory": "7GB"}})
    table = simulator.compare(scenario, {"training.recompute": ["none", "full"]}).table
    assert table["vs_best"].tolist() == pytest.approx([3 / 4, 1])
    assert table.loc[0, "reason"].startswith("does not fit: peak 8.0 GB")


def test_of_different_batches_the_best_has_the_highest_throughput():
    """GPipe on four ranks takes m + 3 times 3 ms for m microbatches."""
    table = simulator.compare("classroom-gpipe", {"batch.global": [4, 16]}).table
    assert table["vs_best"].tolist() == pytest.approx([(7 / 4) / (19 / 16), 1])
    table = simulator.compare(ideal(profiled(1)), {"batch.seq_len": [128, 512]}).table
    assert table["vs_best"].tolist() == pytest.approx([4, 1])


def test_timelines_share_one_time_axis():
    runs = simulator.compare("classroom-gpipe", {"batch.global": [1, 0, 4]})
    short, long = runs.plot_timeline()
    assert short.get_xlim() == long.get_xlim() == (0, exactly(21 * MS))
    assert [result is None for result in runs.results] == [False, True, False]
    runs = simulator.compare("classroom-gpipe", {"batch.global": [1, 2, 64]})
    assert 15 * MS < runs.plot_timeline()[0].get_xlim()[1] < 30 * MS  # and not the outlier's 201
    plt.close("all")


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ({"parallel.ppp": [2]}, "unknown key"),
        ({"parallel.pp": []}, "no values"),
        ({"parallel.pp": [3, 5]}, "does not divide"),
        ({"batch.global": range(1, 100)}, "use sweep"),
    ],
)
def test_a_comparison_without_any_run_is_refused(vary, words):
    with pytest.raises(simulator.ScenarioError, match=words):
        simulator.compare("classroom-gpipe", vary)


def test_an_order_is_named_and_not_printed_in_full(tmp_path):
    orders = [["0F0,0F1,0B0,0B1", last] for last in ("1F0,1B0,1F1,1B1", "1F0,1F1,1B0,1B1")]
    jobs = [ideal(profiled(2), 2, 2, pp=2, schedule=order) for order in orders]
    stored = simulator.compare([summary(job)["scenario"] for job in jobs])
    for runs in (stored, simulator.compare(jobs[0], {"parallel.schedule": orders})):
        assert "own order (1)" in repr(runs) and "own order (2)" in repr(runs)
        assert "0F0" not in repr(runs)
        assert runs.table["parallel.schedule"].tolist() == orders
    stored.write_report(page := tmp_path / "report.html")
    assert "own order (2)" in page.read_text(encoding="utf-8")
