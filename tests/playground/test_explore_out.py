"""`clustersim explore --out`, and a teacher's own scenario as a lesson."""

import base64
import json
import re
import zlib

import pytest

import simulator
from simulator.playground import answers
from simulator.playground.answers import offered, respond
from simulator.units import format_time

NAME = "</script><img src=x onerror=errors.push(1)> on 4 GPUs"
JOB = {
    "name": NAME,
    "model": {"layers": 4, "profile": {"forward": "1ms", "backward_input": "2ms"}},
    "cluster": {"preset": "ideal", "gpus": 4},
    "batch": {"global": 8},
    "parallel": {"pp": 2, "schedule": "order.csv"},
}


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    """A teacher's scenario that names a file. The shipped lessons would take too long."""
    monkeypatch.setattr(answers, "LESSONS", {})
    folder = tmp_path / "Dr Secret's é course"
    folder.mkdir()
    (folder / "order.csv").write_text("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n")
    (folder / "week 3.json").write_text(json.dumps(JOB | {"batch": {"global": 4}}))
    return folder / "week 3.json"


def replies(folder):
    scripts = {path.stem: path.read_text() for path in folder.glob("answers/*.js")}
    return {
        name: json.loads(zlib.decompress(base64.b64decode(script.split('"')[1])))
        for name, script in scripts.items()
    }


def reply(lessons, name, values):
    sent = []
    respond(lessons, {"lesson": name, "values": values}, sent.append, lambda: True)
    return sent[-1]


def test_a_teachers_lesson_has_the_figures_of_run_and_their_text_stays_text(
    scenario, tmp_path, cli, tab
):
    vary = ["--vary", "batch.global=2,4,8", "--vary", "parallel.schedule=gpipe,1f1b"]
    status, out, _ = cli("explore", scenario, *vary, "--out", tmp_path / "site", "--json")
    assert (status, json.loads(out)["settings"]) == (0, 6)
    tab.open(json.loads(out)["url"])
    assert NAME in tab.text(".pg-look")
    assert tab.text(".pg-slider b") == "4"  # the scenario's own
    tab.slide("batch.global", 2)
    tab.choose("parallel.schedule", "1f1b")
    summary = simulator.run(scenario, {"batch.global": 8, "parallel.schedule": "1f1b"}).summary()
    assert tab.figures()[0] == format_time(summary["step_time_s"])
    assert tab.each("img", "1") == []


@pytest.mark.parametrize("is_relative", [False, True])
def test_the_site_holds_no_path_of_the_teachers_machine(
    scenario, tmp_path, cli, monkeypatch, is_relative
):
    monkeypatch.chdir(tmp_path)
    given = scenario.relative_to(tmp_path) if is_relative else scenario
    orders = [str(given.with_name(name)) for name in ("order.csv", "missing.csv")]
    vary = ["--vary", f"parallel.schedule={json.dumps(orders)[1:-1]}", "--vary", "batch.global=4,6"]
    assert cli("explore", given, *vary, "--out", "site", "--workers", 1).status == 0
    found = replies(tmp_path / "site")
    assert ["answer" in found[name] for name in sorted(found)] == [True, False, False, False]
    texts = [path.read_text() for path in (tmp_path / "site").rglob("*") if path.is_file()]
    for text in (*texts, json.dumps(found)):
        assert "Secret" not in text and tmp_path.name not in text
    saved = scenario.with_name("saved.yaml")  # beside the file that it names
    saved.write_text(found["scenario-0-0"]["answer"]["scenario"])
    assert simulator.run(saved).summary()["step_time_s"] == pytest.approx(
        simulator.run(scenario).summary()["step_time_s"]
    )


def test_a_new_site_replaces_the_old_one_but_no_file_of_the_teachers(scenario, tmp_path, cli):
    out = tmp_path / "site"
    command = "explore", scenario, "--out", out, "--workers", 1, "--vary"
    assert cli(*command, "seed=1,2,3").status == cli(*command, "seed=4,5").status == 0
    assert sorted(x["values"]["seed"] for x in replies(out).values()) == ["4", "5"]
    (out / "index.html").write_text("mine")
    status, _, err = cli(*command, "seed=6")
    assert status == 2 and "has been changed since" in err
    assert (out / "index.html").read_text() == "mine"


def test_only_writes_the_one_lesson_that_is_named(tmp_path, cli):
    command = "explore", "--only", "--out", tmp_path, "--workers", 1
    assert "needs a lesson or a scenario" in cli(*command).err
    status, out, _ = cli(*command, "classroom-1f1b", "--vary", "batch.global=4,8")
    assert status == 0 and "Wrote 1 lesson with 2 settings" in out
    assert sorted(replies(tmp_path)) == ["scenario-0", "scenario-1"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "at most 500"),
        (["--vary", f"seed={','.join(map(str, range(501)))}"], "have 501 settings"),
        (["--vary", "parallel.pq=1,2"], "parallel.pq: unknown key"),
        (["--vary", "parallel.pp=3,5"], "no setting can run"),
        (["--vary", "seed=1,2", "--port", "0"], "has no server"),
    ],
)
def test_a_site_that_cannot_be_made_is_refused_before_any_work(
    scenario, tmp_path, cli, arguments, words
):
    status, _, err = cli("explore", scenario, *arguments, "--out", tmp_path / "site")
    assert status == 2 and words in " ".join(err.split())
    assert not (tmp_path / "site").exists()


def test_a_changed_job_does_not_keep_a_name_that_tells_of_its_old_size():
    lessons, name = offered(JOB | {"parallel": {"pp": 2}})
    assert "4 GPUs" not in lessons[name].title
    assert reply(lessons, name, {})["answer"]["timeline"]["name"] == NAME
    moved = reply(lessons, name, {"gpus": "8"})["answer"]
    assert moved["timeline"]["name"] == "scenario with cluster.gpus=8"
    assert "on 4 GPUs" not in moved["scenario"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bubbles", {"schedule": "Interleaved", "stages": "3", "microbatches": "2"}),
        ("bubbles", {"schedule": "DualPipe", "stages": "3", "microbatches": "1"}),
        ("scenario", {"gpus": "1"}),
        ("scenario", {"micro": "8", "global": "2"}),
    ],
)
def test_each_fix_is_a_move_of_a_control_after_which_the_job_runs(name, values):
    lessons, _ = offered(JOB | {"parallel": {"pp": 2}})
    controls = {control.label: control.name for control in lessons[name].controls}
    (fix,) = filter(None, (each["fix"] for each in reply(lessons, name, values)["problems"]))
    for way in fix.split(", or "):
        moves = re.findall(r"“(.+?)” to (\S+)", way)
        assert moves
        assert "answer" in reply(lessons, name, values | {controls[a]: b for a, b in moves})
