"""The lessons say what is true, and the answers are those of `simulator.run`."""

import json
import sys
from threading import Event

import numpy as np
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


def summary(lesson, **values):
    return simulator.run(LESSONS[lesson].source.data, LESSONS[lesson].overrides(values)).summary()


def saved_figures(reply, folder):
    (folder / "saved.yaml").write_text(reply["scenario"], encoding="utf-8")
    figures = simulator.run(folder / "saved.yaml").summary()
    return {key: figures[key] for key in FIGURES}


@pytest.mark.parametrize("lesson", LESSONS.values(), ids=LESSONS)
def test_every_value_of_a_control_gives_a_picture_of_its_own(lesson):
    for control in lesson.controls:
        replies = [answer(lesson.name, **{control.name: value}) for value in control.options]
        pictures = {json.dumps([each["timeline"], each["memory"]]) for each in replies}
        assert len(pictures) == len(replies), control.name
        assert [each["warnings"] for each in replies if each["warnings"]] == []


@pytest.mark.parametrize("microbatches", [4, 24])
def test_1f1b_has_the_bubble_of_gpipe_in_less_memory(microbatches):
    gpipe, other = (
        summary("bubbles", microbatches=str(microbatches), stages="3", schedule=name)
        for name in ("GPipe", "1F1B")
    )
    assert gpipe["bubble_fraction"] == pytest.approx(2 / (microbatches + 2))
    assert other["bubble_fraction"] == gpipe["bubble_fraction"]
    assert other["peak_memory_bytes"] == gpipe["peak_memory_bytes"] * 3 / microbatches


def test_only_the_last_bucket_is_exposed_unless_the_network_is_slow():
    def last_buckets(size_mb, rate_gb_s):
        run = summary("buckets", bucket=f"{size_mb} MB", network=f"{rate_gb_s} GB/s")
        return run["breakdown_s"]["dp"] / (2 * 3 / 4 * size_mb / rate_gb_s / 1000)

    assert [last_buckets(size, 25) for size in (50, 200)] == pytest.approx([1, 1])
    assert last_buckets(50, 5) > 2


def test_each_zero_stage_shards_one_more_thing_and_only_the_last_sends_more():
    runs = [summary("zero", stage=str(stage)) for stage in range(4)]
    for first, name in enumerate(("optimizer", "gradients", "parameters"), start=1):
        shares = [run["memory_bytes"][name] / runs[0]["memory_bytes"][name] for run in runs]
        assert shares == [1] * first + [1 / 4] * (4 - first), name
    assert [run["sent_bytes"]["dp"] for run in runs] == pytest.approx([6e8, 6e8, 6e8, 9e8])


def test_tensor_parallel_traffic_jumps_at_the_edge_of_the_node():
    def exposed_s(tp, node):
        return summary("tensor", tp=tp, node=node)["breakdown_s"]["tp"]

    assert exposed_s("16", "8") > 4 * exposed_s("16", "16")
    assert exposed_s("8", "4") > 4 * exposed_s("8", "8")


def test_overlap_hides_most_of_the_all_to_alls():
    off, on = (summary("experts", overlap=value) for value in ("Off", "On"))
    assert off["overlap"]["ep"]["hidden_s"] == 0
    assert on["breakdown_s"]["ep"] < off["breakdown_s"]["ep"] / 2
    assert on["step_time_s"] < 0.85 * off["step_time_s"]


def test_a_slow_gpu_sets_the_pace_and_so_does_a_link_that_is_slow_enough():
    def step_ms(**values):
        return 1000 * summary("faults", **values)["step_time_s"]

    # 48 ms of compute, and 8 all-reduces of 3 ms, the first of which can start after 20 ms.
    assert step_ms(gpu="2×") == pytest.approx(2 * 48 + 3)
    assert step_ms(gpu="None", link="75%") == pytest.approx(48 + 3 / 0.75)
    assert step_ms(gpu="None", link="10%") == pytest.approx(20 + 8 * 3 / 0.1)


@pytest.mark.parametrize("placement", ["Shared GPUs", "Half of them", "Half, a step ahead"])
def test_generation_grows_with_the_cap_and_twice_the_gpus_do_not_halve_it(placement):
    caps, sizes, _ = (control.options for control in LESSONS["tail"].controls)
    runs = [[summary("tail", cap=c, gpus=n, placement=placement) for c in caps] for n in sizes]
    times_s = np.array([[run["phases_s"]["generation"] for run in row] for row in runs])
    assert (times_s[:, 1:] > 1.1 * times_s[:, :-1]).all()
    assert (times_s[1:] > 0.8 * times_s[:-1]).all()
    assert all(run["tail_s"] > 0 and run["fits"] for row in runs for run in row)


def test_a_scenario_names_its_faults_and_the_step_without_them():
    lessons, first = offered("classroom-straggler")
    reply = answer(first, lessons)
    assert "rank 1" in reply["layout"]
    assert reply["healthy"] == f"{(8 + 3) * 3} ms"


def test_too_few_microbatches_are_refused_in_the_words_of_the_control():
    request = {"lesson": "bubbles", "values": {"schedule": "DualPipe", "microbatches": "1"}}
    (problem,) = messages(request)[-1]["problems"]
    assert problem["cause"].startswith("Microbatches: gives 1 microbatch a step")
    assert problem["fix"] == "use 8"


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
