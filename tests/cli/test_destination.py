"""`--out` replaces only what clustersim wrote."""

import os
import signal
import subprocess
import sys

import pytest

from simulator.cli.destination import LEDGER, claim
from simulator.errors import ScenarioError

JOB = "classroom-gpipe"
SWEEP = ["sweep", JOB, "--vary", "batch.global=4", "--workers", "1"]


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != LEDGER)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["run", JOB, "--out", "."], "trace.json"),
        (["run", JOB, "--out", "."], "timeline-detail.png"),
        (["run", JOB, "--out", "."], "traces/simulated-rank-0.json.gz"),
        (["plan", JOB, "--out", "."], "launch.sh"),
        (["plan", JOB, "--vary", "batch.global=4,8", "--out", "."], "2/best.yaml"),
        (["compare", JOB, "--out", "."], "report.html"),
        (["goodput", JOB, "--out", "."], "size.png"),
        (["trace", "rank0.json", "--out", "."], "summary.json"),
        (["diff", JOB, "train.log", "--out", "."], "timeline.png"),
        (["validate", "--out", "."], "accuracy.png"),
        (["calibrate", "runs.csv"], "calibration.yaml"),
        (["topology", JOB, "--out", "net.json"], "net.json"),
        (["import", "cluster", "topology.conf", "--out", "net.graphml"], "net.graphml"),
        ([*SWEEP, "--plots", "."], "lines.png"),
        ([*SWEEP, "--out", "t.csv"], "t.csv"),
    ],
)
def test_every_command_names_a_users_file_and_leaves_it(cli, tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    status, out, err = cli(*command)
    assert (status, out) == (2, "") and name in err and "--force" in err
    assert contents(tmp_path) == {name: b"mine"}


def test_force_replaces_a_table_that_cannot_be_resumed(cli, tmp_path):
    (table := tmp_path / "t.csv").write_text("mine")
    assert cli(*SWEEP, "--out", table, "--force").status == 0
    assert table.read_text().startswith("batch.global,")


def test_our_files_are_replaced_until_they_are_edited(tmp_path):
    names = ["launch.sh", "old.png"]
    claim(tmp_path, names, [], False).write({"launch.sh": "one", "old.png": b"x"})
    claim(tmp_path, names, [], False).write({"launch.sh": "two"})
    assert contents(tmp_path) == {"launch.sh": b"two"}
    during_work = claim(tmp_path, names, [], False)
    (tmp_path / "launch.sh").write_text("edited")
    with pytest.raises(ScenarioError, match="has been changed"):
        during_work.write({"old.png": b"x", "launch.sh": "three"})
    claim(tmp_path, names, [], True).write({})  # force replaces, but never deletes
    assert contents(tmp_path) == {"launch.sh": b"edited"}


def test_a_link_is_never_written_through(tmp_path):
    (tmp_path / "target").write_text("mine")
    (tmp_path / "a").symlink_to("target")
    with pytest.raises(ScenarioError, match="is a link"):
        claim(tmp_path, ["a"], [], False)
    claim(tmp_path, ["a"], [], True).write({"a": "ours"})
    assert contents(tmp_path) == {"a": b"ours", "target": b"mine"}


def test_a_write_that_is_cut_short_changes_nothing(tmp_path):
    def full_disk(path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    claim(tmp_path, ["a", "b"], [], False).write({"a": "1", "b": "1"})
    with pytest.raises(ScenarioError, match="no space"):
        claim(tmp_path, ["a", "b"], [], False).write({"a": "2", "b": full_disk})
    assert contents(tmp_path) == {"a": b"1", "b": b"1"}


def test_an_input_is_kept_even_if_we_wrote_it(cli, tmp_path):
    graph, job = tmp_path / "net.json", tmp_path / "job.yaml"
    assert cli("topology", JOB, "--out", graph).status == 0
    job.write_text("model: gpt2\ncluster: {graph: net.json}\n")
    for given in (graph, job):
        assert "is one of the files to read" in cli("topology", given, "--out", graph).err


def test_a_new_report_clears_an_earlier_runs_files_even_without_a_ledger(cli, tmp_path):
    assert cli("run", JOB, "--ranks", "0", "--out", tmp_path).status == 0
    (tmp_path / LEDGER).unlink()
    (tmp_path / "size.png").write_text("mine")
    assert cli("compare", JOB, "--out", tmp_path).status == 0
    assert set(contents(tmp_path)) == {"summary.json", "timeline.png", "report.html", "size.png"}


STOPPED_PLAN = """
import os, sys
from simulator.cli import main
from simulator.studies.plan import study

def stop(*_):
    os.killpg(0, int(os.environ["STOP"]))
    raise AssertionError("the signal did not interrupt")

original = study._goals
study._goals = lambda search, *more: stop() if search.best_of else original(search, *more)
main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_stopped_plan_writes_its_best_so_far(tmp_path, name):
    number = getattr(signal, name)
    (job := tmp_path / "job.yaml").write_text(
        "model: gpt2\ncluster: {preset: dgx-a100, gpus: 2}\nbatch: {global: 4, seq_len: 128}\n"
    )
    ended = subprocess.run(
        [sys.executable, "-c", STOPPED_PLAN, "plan", job, "--out", tmp_path],
        env=os.environ | {"STOP": str(int(number))},
        capture_output=True,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    assert ended.returncode == 128 + number, ended.stderr
    assert "model: gpt2" in (tmp_path / "best.yaml").read_text()
