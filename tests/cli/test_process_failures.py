"""Commands end without a traceback on a full disk, a closed stream, an ASCII locale or Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")

COMMAND = [sys.executable, "-m", "simulator"]
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SWEEP = ["sweep", "classroom-gpipe", "--vary", "batch.global=4,8,12,16,20,24,28,32"]


def shell(*arguments, redirect="", before="", **environment):
    command = ["bash", "-c", f'{before} exec "$@" {redirect}', "bash", *COMMAND, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("redirect", [">/dev/full", ">&-"])
@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["show", "gpt3-175b"]])
def test_an_unwritable_standard_output_is_one_message(arguments, redirect):
    ended = shell(*arguments, redirect=redirect)
    assert ended.returncode == 2
    assert ended.stderr.startswith("standard output: cannot be written")
    assert len(ended.stderr.splitlines()) == 2


@pytest.mark.parametrize("redirect", ["2>/dev/full", "2>&- <&-"])
def test_an_unwritable_standard_error_changes_neither_answer_nor_status(redirect):
    ended = shell("run", "classroom-gpipe", "--json", redirect=redirect)
    assert (ended.returncode, json.loads(ended.stdout)["step_time_s"]) == (0, 0.033)
    refused = shell("run", redirect=redirect)
    assert (refused.returncode, refused.stdout) == (2, "")


def test_a_closed_standard_input_is_one_message():
    ended = shell("import", "megatron", "-", redirect="<&-")
    assert ended.returncode == 2 and ended.stderr.startswith("stdin: cannot be read")


def test_a_sweep_that_fills_the_disk_says_so_and_resumes(tmp_path, cli):
    arguments = [*SWEEP, "--workers", "1", "--out", tmp_path / "t.csv"]
    ended = shell(*arguments, before="ulimit -f 1;", PYTHONDONTWRITEBYTECODE="1")
    assert ended.returncode == 2 and "t.csv: cannot be written" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert cli(*arguments).status == 0
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 9


def test_names_outside_ascii_are_written_as_utf8_in_the_c_locale(tmp_path):
    arguments = ["classroom-gpipe", "--set", "name=café", "--workers", "1", "--out", tmp_path]
    ended = shell("plan", *arguments, **ASCII)
    assert ended.returncode == 0, ended.stderr
    assert "name: café" in (tmp_path / "best.yaml").read_text(encoding="utf-8")


def test_ctrl_c_while_a_worker_starts_gives_no_traceback():
    process = subprocess.Popen(
        [*COMMAND, *SWEEP, "--workers", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    if not children.exists():
        process.communicate()
        pytest.skip("this kernel does not list a process's children")
    while process.poll() is None and not children.read_text():
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
