"""The playground's answers are those of `simulator.run`."""

import json
import sys
from threading import Event

import pytest

import simulator
from simulator.playground.answers import offered, respond
from simulator.playground.lessons import LESSONS

FIGURES = ("step_time_s", "step_time_range_s", "breakdown_s", "peak_memory_bytes")


def messages(request, lessons=LESSONS, is_wanted=lambda: True):
    sent = []
    respond(lessons, request, sent.append, is_wanted)
    return json.loads(json.dumps(sent, allow_nan=False))


def answer(lesson, lessons=LESSONS, **values):
    return messages({"lesson": lesson, "values": values}, lessons)[-1]["answer"]


def saved_figures(reply, folder):
    (folder / "saved.yaml").write_text(reply["scenario"], encoding="utf-8")
    figures = simulator.run(folder / "saved.yaml").summary()
    return {key: figures[key] for key in FIGURES}


@pytest.mark.parametrize("lesson", LESSONS.values(), ids=LESSONS)
def test_every_value_of_a_control_gives_a_picture_of_its_own(lesson):
    for control in lesson.controls:
        replies = [answer(lesson.name, **{control.name: value}) for value in control.options]
        pictures = {
            json.dumps([each[k] for k in ("timeline", "memory", "cluster")]) for each in replies
        }
        assert len(pictures) == len(replies), control.name
        assert all(each["check"]["why"] for each in replies)
        assert [each["warnings"] for each in replies if each["warnings"]] == []


def test_a_scenario_names_its_faults_and_the_step_without_them():
    lessons, first = offered("classroom-straggler")
    reply = answer(first, lessons)
    assert "rank 1" in reply["layout"]
    assert reply["healthy"] == f"{(8 + 3) * 3} ms"


def test_too_few_microbatches_are_refused_in_the_words_of_the_control():
    request = {"lesson": "bubbles", "values": {"schedule": "DualPipe", "microbatches": "1"}}
    (problem,) = messages(request)[-1]["problems"]
    assert problem["cause"].startswith("Microbatches: DualPipe fills the pipeline from both ends")
    assert problem["fix"] == "set “Microbatches” to 8, or “Schedule” to GPipe"


def test_the_cables_and_gpus_light_up_when_they_work():
    cluster = answer("buckets", overlap="Off")["cluster"]  # 16 ms, 32 ms, then 24 ms of traffic
    cable = next(each for each in cluster["cables"] if each["ends"] == ["nic0", "leaf0"])
    doing = next(box["doing"] for box in cluster["boxes"] if box["name"] == "gpu3")
    slots = [int(time_ms / 72 * len(doing)) for time_ms in (8, 30, 60)]
    assert [cable["busy"][slot] for slot in slots] == [0, 0, 100]
    assert [[*cluster["kinds"], None][doing[s]] for s in slots] == ["forward", "backward", None]


@pytest.mark.parametrize(
    ("scenario", "overrides", "values"),
    [
        ("classroom-interleaved", {}, {"schedule": "GPipe", "pp": "2"}),
        ("classroom-flapping-link", {"timeout": "10ms"}, {"zero": "3"}),  # which aborts
        ("two-jobs", {"jobs.0.model.layers": 2, "jobs.1.model.layers": 2}, {"tp": "2"}),
        ("gemma2-2b", {"model.layers": 2}, {"recompute": "none"}),
    ],
)
def test_a_scenario_opens_as_it_is_and_saves_as_it_is_shown(scenario, overrides, values, tmp_path):
    lessons, first = offered(scenario, overrides)
    own, changed = answer(first, lessons), answer(first, lessons, **values)
    figures = simulator.run(scenario, overrides).summary()
    assert [own[key] for key in FIGURES] == [figures[key] for key in FIGURES]
    assert changed["timeline"] != own["timeline"]
    assert saved_figures(changed, tmp_path) == {key: changed[key] for key in FIGURES}


@pytest.mark.parametrize(
    "request_",
    [
        None,
        {"lesson": ["zero"]},
        {"lesson": "classroom-ddp"},
        {"lesson": "zero", "scenario": "mine.yaml"},
        {"lesson": "zero", "values": []},
        {"lesson": "zero", "values": {"model": "config.json"}},
        {"lesson": "zero", "values": {"gpus": "4096"}},
        {"lesson": "zero", "values": {"gpus": ["4"]}},
        {"lesson": "bubbles", "values": {"schedule": "order.csv"}},
    ],
)
def test_only_what_is_offered_is_accepted(request_):
    (only,) = messages(request_)
    assert only["problems"][0]["cause"] and only["problems"][0]["fix"]


def test_a_run_that_is_no_longer_wanted_stops_and_lets_the_next_one_run():
    wanted = iter([True, True, True])
    sent = messages({"lesson": "zero"}, is_wanted=lambda: next(wanted, False))
    assert [list(each) for each in sent] == [["progress"]] * 3
    assert answer("zero")["step_time_s"] == 0.051


def test_the_widget_answers_the_view_that_asked(monkeypatch):
    widget, replies, ended = simulator.explore("Zero"), [], Event()

    def send(reply):
        replies.append(reply)
        if "progress" not in reply["message"]:
            ended.set()

    monkeypatch.setattr(widget, "send", send)
    assert widget.get_state()["_catalogue"]["first"] == "zero"
    request = {"lesson": "zero", "values": {"stage": "3"}}
    widget._handle_custom_msg({"view": "a", "number": 7, "request": request}, [])
    assert ended.wait(60)
    assert {(reply["view"], reply["number"]) for reply in replies} == {("a", 7)}
    assert replies[-1]["message"]["answer"]["step_time_s"] == 0.0525


def test_without_anywidget_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(ImportError, match=r"pip install 'clustersim\[notebooks\]'"):
        simulator.explore()
