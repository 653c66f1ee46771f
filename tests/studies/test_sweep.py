"""A sweep gives the same table wherever it runs, and however often it is stopped."""

import csv
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
from helpers import DATA, MS, command, exactly, summary
from matplotlib import pyplot as plt
from pandas.testing import assert_frame_equal

import simulator
from simulator.studies.sweep import store, study
from simulator.version import VERSION

JOB = "classroom-gpipe"
GRID = {"parallel.pp": [2, 3, 4], "batch.global": [4, 8]}
SMALL_GPU = {"cluster.gpu.memory": "6GB"}


def sweep(out=None, vary=GRID, overrides=SMALL_GPU, scenario=JOB, **options):
    return simulator.sweep(scenario, vary, overrides, out=out, **options or {"workers": 1})


def deadly_schedule():
    def deadly(ranks, microbatches, chunks):  # a local function travels to workers whole
        os._exit(1)

    return deadly


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"allowed_failures": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as running:
        yield running


def test_each_point_is_a_row_with_its_figures_or_its_reason():
    table = sweep().set_index(list(GRID))
    for pp, batch in ((2, 4), (2, 8), (4, 4), (4, 8)):
        microbatches, layers = batch // (4 // pp), 4 // pp
        row = table.loc[pp, batch]
        assert row["step_time_s"] == exactly((microbatches + pp - 1) * layers * 3 * MS)
        assert row["fits"] == (microbatches * layers <= 6) == pd.isna(row["reason"])
    assert set(table.loc[3, "status"]) == {"invalid"}
    assert table.loc[3, "reason"].str.contains("does not divide 4 GPUs").all()


def test_dask_gives_the_local_table(cluster, tmp_path, capsys):
    local = sweep(tmp_path / "local.csv")
    with cluster.get_client() as client:
        assert_frame_equal(sweep(dask=client), local, check_exact=True)
    grid = ["--vary", "parallel.pp=2,3,4", "--vary", "batch.global=4,8"]
    where = ["--dask", cluster.scheduler_address, "--out", tmp_path / "dask.csv"]
    command(capsys, "sweep", JOB, *grid, "--set", "cluster.gpu.memory=6GB", *where)
    assert (tmp_path / "dask.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()


@pytest.mark.parametrize("where", ["local", "dask"])
def test_a_point_that_kills_its_worker_is_a_row(where, request):
    options = {"workers": 2}
    if where == "dask":
        options = {"dask": request.getfixturevalue("cluster").scheduler_address}
    vary = {"parallel.schedule": [deadly_schedule(), "gpipe", "naive", "1f1b"]}
    table = sweep(vary=vary, **options)
    assert table["status"].tolist() == ["failed", "ok", "ok", "ok"]
    assert "worker died" in table.loc[0, "reason"]
    assert table["step_time_s"][1:].tolist() == [0.033, 0.096, 0.033]


KILLED_AT_THE_THIRD_POINT = f"""
import os, signal, sys
from simulator.studies.sweep.study import swept

def progress(doing, done):
    if doing.startswith("3 of"):
        os.kill(os.getpid(), signal.SIGKILL)

swept({JOB!r}, {GRID}, {SMALL_GPU}, sys.argv[1], workers=1, progress=progress)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_a_killed_sweep_resumes_to_the_same_table(tmp_path, monkeypatch):
    whole, killed = tmp_path / "whole.csv", tmp_path / "killed.csv"
    expected = sweep(whole)
    ended = subprocess.run([sys.executable, "-c", KILLED_AT_THE_THIRD_POINT, killed])
    assert ended.returncode == -signal.SIGKILL and len(pd.read_csv(killed)) == 3
    with killed.open("ab") as file:  # as if the kill had come in the middle of a line
        file.write(whole.read_bytes().splitlines()[4][:-3])

    added, add = [], store.Store.add
    monkeypatch.setattr(store.Store, "add", lambda *args: (added.append(args[1]), add(*args)))
    assert_frame_equal(sweep(killed), expected, check_exact=True)
    assert added == [3, 4, 5] and killed.read_bytes() == whole.read_bytes()


def assert_refused_and_untouched(path, words, **changes):
    before = path.read_bytes()
    with pytest.raises(simulator.ScenarioError, match=words):
        sweep(path, **changes)
    assert path.read_bytes() == before


def test_another_sweeps_rows_are_never_mixed_in(tmp_path):
    sweep(out := tmp_path / "grid.csv")
    assert_refused_and_untouched(out, "different scenario", scenario="classroom-1f1b")
    assert_refused_and_untouched(out, "different scenario", overrides={"model.layers": 8})
    assert_refused_and_untouched(out, "different scenario", vary=GRID | {"batch.global": [4, 16]})
    assert_refused_and_untouched(out, "other columns", vary={"batch.global": [4, 8]})


def test_a_change_to_a_file_that_the_scenario_names_makes_another_sweep(tmp_path):
    (order := tmp_path / "order.csv").write_text("0F0,0F1,0B0,0B1\n")
    keys = {"cluster.gpus": 1, "parallel.pp": 1, "batch.global": 2, "parallel.schedule": order}
    options = {"vary": {"model.layers": [1, 2]}, "overrides": keys}
    sweep(out := tmp_path / "grid.csv", **options)
    order.write_text("0F0,0B0,0F1,0B1\n")
    assert_refused_and_untouched(out, "different scenario", **options)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: "my notes", "not a table as a sweep writes it"),
        (lambda text: text.replace(",", ";"), "not a table as a sweep writes it"),
        (lambda text: text.replace("0.018", "0.02"), "grid.csv:2: has been changed"),
        (lambda text: text.replace(",1,s", ",2,s"), "format version 2, not 1"),
    ],
)
def test_a_file_that_is_not_as_the_sweep_left_it_is_never_overwritten(tmp_path, edit, words):
    sweep(out := tmp_path / "grid.csv")
    out.write_text(edit(out.read_text(encoding="utf-8")), encoding="utf-8")
    assert_refused_and_untouched(out, words)


def test_a_table_that_an_editor_saved_still_resumes(tmp_path):
    sweep(out := tmp_path / "grid.csv")
    header, *rows = (before := out.read_bytes()).splitlines()
    out.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([header, b"", *reversed(rows[1:])]))
    sweep(out)
    assert out.read_bytes() == before


def test_a_table_of_the_first_release_is_kept_whole_and_simulated_again(tmp_path, capsys):
    stored = (DATA / "sweep-0.1.0-unfinished.csv").read_bytes()
    (path := tmp_path / "grid.csv").write_bytes(stored)
    assert_refused_and_untouched(path, "other columns", vary={"batch.global": [4]})
    (mine := tmp_path / "grid.old.csv").write_text("the user's own")
    arguments = ["gemma2-2b", "--vary", "model.layers=1,2", "--workers", 1, "--out", path]
    assert "grid.old2.csv" in command(capsys, "sweep", *arguments)
    kept = tmp_path / "grid.old2.csv"
    assert kept.read_bytes() == stored
    assert mine.read_text() == "the user's own"
    new = pd.read_csv(path)
    assert new["release"].tolist() == [VERSION] * 2
    fresh = summary("gemma2-2b", {"model.layers": 1})
    assert new["step_time_s"][0] == exactly(fresh["step_time_s"])
    drawn = simulator.plot_sweep(old := pd.read_csv(kept)).lines[0].get_ydata()
    assert list(drawn) == old["step_time_s"].tolist()


def test_a_worker_of_another_release_gives_no_figures():
    with pytest.raises(RuntimeError, match=r"not 0\.1\.0"):
        study.simulate_point({}, release="0.1.0")


def test_one_row_of_another_release_has_every_point_simulated_again(tmp_path):
    fresh = sweep(out := tmp_path / "grid.csv")
    ours = out.read_bytes()
    out.write_bytes(mixed := ours.replace(f",{VERSION},".encode(), b",0.1.5,", 1))
    with pytest.warns(UserWarning, match="another release"):
        assert_frame_equal(sweep(out), fresh)
    assert (out.read_bytes(), (tmp_path / "grid.old.csv").read_bytes()) == (ours, mixed)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+1", "-1", "@A1", 'a,"b"\nc']
    first = sweep(out := tmp_path / "grid.csv", {"name": names})
    with out.open(newline="", encoding="utf-8") as file:
        cells = [row["name"] for row in csv.DictReader(file)]
    assert cells == ["'=1+1", "'+1", "'-1", "'@A1", 'a,"b" c']
    assert first["name"].tolist() == names
    assert_frame_equal(sweep(out, {"name": names}), first)


def test_plots_show_the_tables_figures():
    table = sweep()
    line = simulator.plot_sweep(table).lines[0]
    assert line.get_xydata().tolist() == [[2, 0.018], [4, 0.021]]
    cells = [text.get_text() for text in simulator.plot_sweep(table, kind="heatmap").texts]
    assert {"18 ms", "21 ms", "invalid", "does not fit"} <= set(cells)
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vary": {}}, "names no key"),
        ({"vary": {"batch.globl": [4]}}, "unknown key"),
        ({"vary": {"seed": range(10**9)}}, "over the limit"),
        ({"workers": 0}, "out of range"),
        ({"workers": 2, "dask": "an address"}, "local processes"),
    ],
)
def test_bad_input_is_refused_before_a_file_is_made(tmp_path, options, words):
    with pytest.raises(simulator.ScenarioError, match=words):
        sweep(tmp_path / "grid.csv", **options)
    assert not list(tmp_path.iterdir())
