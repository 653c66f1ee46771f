"""The command line, and the summary that it prints."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import simulator
from schedules.pipelines.registry import SCHEDULES
from simulator.cli import outputs
from simulator.cli.destination import LEDGER
from simulator.cli.progress import shown_progress
from simulator.ops import compute
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.read.source import shipped
from simulator.simulation import jobs as simulation
from topologies.hardware.presets import CLUSTERS


def process(*arguments, flags=(), stdout=subprocess.PIPE, **environment):
    command = [sys.executable, *flags, "-m", "simulator", *map(str, arguments)]
    return subprocess.run(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    )


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_summary_answers_fit_then_speed_then_where_the_time_goes(cli):
    status, out, _ = cli("run", "classroom-gpipe")
    assert status == 0
    assert out.index("fits") < out.index("33 ms") < out.index("Where the time goes")
    (bubble,) = (line for line in out.splitlines() if "pipeline bubble" in line)
    assert "9 ms" in bubble and "27.3%" in bubble
    assert out.strip() == repr(simulator.run("classroom-gpipe"))


def test_a_job_that_does_not_fit_is_an_answer_with_advice(cli):
    status, out, _ = cli("run", "classroom-gpipe", "--set", "cluster.gpu.memory=5GB")
    assert status == 0
    assert "does not fit: peak 8.0 GB of 5.0 GB usable" in out
    assert "\n    --set parallel.schedule=1f1b\n" in out


def test_a_real_model_reads_at_80_columns_with_its_warnings(cli):
    out = cli("run", "olmo-7b", "--set", "parallel.microbatch_group=2").out
    assert "MFU" in out and "ZeRO-3" in out and "parallel.microbatch_group" in out
    assert max(map(len, out.splitlines())) <= 80


def test_an_aborted_job_keeps_its_summary_when_what_ifs_are_asked_for(cli):
    status, out, err = cli("run", "classroom-flapping-link", "--set", "timeout=10ms", "--what-if")
    assert status == 0 and "aborted" in out and "no what-ifs" in err


def test_names_stay_text(cli):
    out = cli("run", "classroom-gpipe", "--set", r'name="[/b] :smile: \e[31m"').out
    assert out.startswith("[/b] :smile:") and "\x1b" not in out


def test_a_replay_has_a_summary():
    text = repr(simulator.replay([[compute("5ms")]], {"preset": "ideal", "gpus": 1}))
    assert "5 ms" in text and "Layout" not in text


def test_json_is_the_summary_and_nothing_else(cli):
    out = cli("run", "classroom-ddp", "--json", "--set", "batch.global=8").out
    assert strict_json(out) == simulator.run("classroom-ddp", {"batch.global": 8}).summary()


def test_no_fold_replays_every_rank(cli):
    assert strict_json(cli("run", "classroom-ddp", "--json").out)["simulated_ranks"] == 1
    unfolded = cli("run", "classroom-ddp", "--json", "--no-fold")
    assert strict_json(unfolded.out)["simulated_ranks"] == 4


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "classroom-gpip"], "did you mean classroom-gpipe?"),
        (["run", "classroom-gpipe", "--json", "--set", "parallel.shedule=1f1b"], "schedule"),
        (["run", "classroom-gpipe", "--set", "pp"], "KEY=VALUE"),
        (["show", "[/x]"], "[/x]"),
        (["run"], "SCENARIO"),
    ],
)
def test_bad_input_is_explained_on_stderr(cli, arguments, said):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "")
    assert said in err and "Traceback" not in err


def test_out_needs_no_display(tmp_path):
    folder = tmp_path / "new" / "folder"
    ended = process("run", "classroom-fsdp", "--out", folder, "--json", MPLBACKEND="tkagg")
    assert ended.returncode == 0, ended.stderr
    assert {path.name for path in folder.iterdir()} == {*outputs.WRITERS, "traces", LEDGER}
    assert strict_json((folder / "summary.json").read_text()) == strict_json(ended.stdout)
    for name in ("timeline", "utilization", "memory"):
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_out_is_checked_before_simulating(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "simulate", lambda *_, **__: pytest.fail("simulated"))
    (tmp_path / "file").touch()
    status, _, err = cli("run", "classroom-gpipe", "--out", tmp_path / "file")
    assert status == 2 and "cannot be written" in err


def test_ctrl_c_leaves_the_old_file_whole(cli, tmp_path, monkeypatch):
    def interrupted(path, contents):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    (tmp_path / "summary.json").write_text("old")
    status, out, err = cli("run", "classroom-gpipe", "--out", tmp_path, "--force")
    assert (status, out) == (130, "") and "Traceback" not in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("arguments", [["--version"], ["schema"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    ended = process(*arguments, stdout=writer)
    os.close(writer)
    assert ended.stderr == ""


def test_an_ascii_terminal_gets_ascii():
    out = process("run", "classroom-gpipe", PYTHONIOENCODING="ascii").stdout
    assert "4 x ideal" in out and "###" in out and "?" not in out


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        (["--help"], {"numpy", "pydantic", "networkx", "matplotlib", "pandas"}),
        (["run", "classroom-gpipe"], {"matplotlib", "pandas", "jinja2"}),
    ],
)
def test_commands_import_only_what_they_need(arguments, heavy):
    ended = process(*arguments, flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == 0 and "typer" in imported
    assert not imported & heavy


def test_progress_shows_only_for_long_work_on_a_terminal(capsys, monkeypatch):
    with shown_progress(quiet_s=0) as progress:
        progress("replaying", 0.25)
        time.sleep(0.3)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with shown_progress() as progress:
        progress("quick", 0.5)
    assert capsys.readouterr() == ("", "")
    with shown_progress(quiet_s=0) as progress:
        progress("replaying", 0.25)
        while "25%" not in sys.stderr.getvalue():
            time.sleep(0.01)
    out, err = capsys.readouterr()
    assert out == "" and "replaying" in err


def test_list_reads_the_registries(cli):
    known, text = strict_json(cli("list", "--json").out), cli("list").out
    registries = {
        "models": presets(),
        "clusters": CLUSTERS,
        "schedules": SCHEDULES,
        "scenarios": shipped(),
    }
    for section, registry in registries.items():
        assert [entry["name"] for entry in known[section]] == list(registry)
    assert all(entry["name"] in text for entries in known.values() for entry in entries)


def test_what_show_prints_runs_the_same(cli, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(cli("show", "classroom-gpipe").out, "utf-8")
    assert cli("run", path, "--json").out == cli("run", "classroom-gpipe", "--json").out


def test_the_schema_has_the_keys_that_files_use(cli):
    assert "global" in strict_json(cli("schema").out)["$defs"]["Batch"]["properties"]


def test_version(cli):
    status, out, _ = cli("--version")
    assert status == 0 and out.startswith("clustersim 0.")
