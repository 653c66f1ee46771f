"""The HTML report, as a browser shows it, and a result as a notebook shows it."""

import os
import shutil
from contextlib import contextmanager

import matplotlib
import pytest
from playwright.sync_api import sync_playwright

import simulator
from simulator.cli import main
from simulator.ops import compute
from simulator.views.html import timeline_data

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
MARKUP = '</script></title><img src="x.png" onerror="document.title=1"> {{ 7 * 7 }} &amp;'
FORWARD, BACKWARD, IDLE = "#0072b2", "#e69f00", "#eeeeee"


@pytest.fixture(autouse=True)
def no_display():
    matplotlib.use("agg")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("there is no chromium on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # which its sandbox refuses
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=not is_root)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report, and checks that its script runs cleanly and that it fetches nothing."""

    @contextmanager
    def open_report(result=None):
        path = tmp_path / "report.html"
        if result:
            result.write_report(path)
        page, errors, fetched = browser.new_page(offline=True), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))  # blocked fetches too
        page.on("request", lambda request: fetched.append(request.url))
        try:
            page.goto(path.as_uri())
            page.wait_for_selector(".tl-shown:not(:empty)")
            yield page
            assert page.evaluate("[...document.images].every((each) => each.naturalWidth > 0)")
        finally:
            page.close()
            assert errors == []
        assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]

    return open_report


def first_row(page, down=12):
    """Where a share of the time axis lies on the top row, going by what is painted there."""
    page.evaluate("document.getElementById('timeline').scrollIntoView()")
    box = page.locator(".tl-rows").bounding_box()
    colours = page.evaluate(
        """(y) => {
            const canvas = document.querySelector(".tl-rows"), copy = canvas.cloneNode();
            const pen = copy.getContext("2d", { willReadFrequently: true });
            pen.drawImage(canvas, 0, 0);
            return [...pen.getImageData(0, y, canvas.width, 1).data];
        }""",
        down,
    )
    pixels = [f"#{bytes(colours[n : n + 3]).hex()}" for n in range(0, len(colours), 4)]
    left = next(x for x, colour in enumerate(pixels) if colour in (FORWARD, BACKWARD, IDLE))
    return (
        lambda share: (box["x"] + left + share * (len(pixels) - left), box["y"] + down)
    ), pixels[left:]


def tip_at(page, place):
    page.mouse.move(*place)
    return page.inner_text(".tl-tip").splitlines() if page.is_visible(".tl-tip") else []


def test_the_timeline_is_drawn_to_scale_and_answers_the_pointer(opened):
    # GPipe's first rank runs 8 forwards of 1 ms, idles for 9 ms, and runs 8 backwards of 2 ms.
    with opened(simulator.run("classroom-gpipe")) as page:
        at, pixels = first_row(page)
        for colour, time_ms in ((FORWARD, 8), (IDLE, 9), (BACKWARD, 16)):
            assert pixels.count(colour) / len(pixels) == pytest.approx(time_ms / 33, abs=0.015)
        assert tip_at(page, at(32 / 33))[1:] == [
            "backward of microbatch 7, stage 0, layer 0",
            "2 ms from 31 ms, on rank 0",
            "on the critical path",
        ]
        assert tip_at(page, at(12 / 33)) == ["idle", "9 ms from 8 ms, on rank 0"]
        assert tip_at(page, (1, 1)) == []

        page.mouse.move(*at(2 / 33))
        page.mouse.down()
        page.mouse.move(*at(5 / 33))
        page.mouse.up()
        assert tip_at(page, at(0.5))[1:] == [
            "forward of microbatch 3, stage 0, layer 0",
            "1 ms from 3 ms, on rank 0",
        ]
        page.click(".tl-all")
        page.click(".tl-in")
        page.click(".tl-later")
        assert page.inner_text(".tl-shown") == "16.5 ms to 33 ms"


def test_the_command_reports_the_verdict_and_a_scenario_that_runs_again(opened, tmp_path):
    settings = ["--set", "cluster.gpu.memory=3GB", "--set", f"name='{MARKUP}'"]
    with pytest.raises(SystemExit):
        main(["run", "classroom-flapping-link", *settings, "--what-if", "--out", str(tmp_path)])
    with opened() as page:
        assert page.title() == page.inner_text("h1") == MARKUP
        verdict = page.inner_text(".verdict")
        assert "does not fit" in verdict and "47 ms" in verdict and "links twice as fast" in verdict
        headings = ["Timeline", "Memory", "Utilization", "Links", "Faults", "Scenario"]
        assert page.locator("h2").all_inner_texts() == headings
        assert "60 ms\t80 ms" in page.inner_text("#faults")
        (tmp_path / "again.yaml").write_text(page.inner_text("pre"), encoding="utf-8")
    again = simulator.run(tmp_path / "again.yaml").summary()
    assert (again["name"], again["step_time_s"], again["fits"]) == (MARKUP, 0.047, False)


def test_an_abort_shows_who_stalled(opened):
    dead = {"faults": [{"kind": "gpu_down", "rank": 2, "at": "12ms"}]}
    with opened(simulator.run("classroom-1f1b", dead)) as page:
        assert "rank 2 dead" in page.inner_text(".alert")
        at, _ = first_row(page, down=14)
        assert tip_at(page, at(0.95)) == ["stalled", "since 16 ms, on rank 0", "fault: rank 2 dead"]


def test_every_job_has_a_verdict(opened):
    result = simulator.run("two-jobs")
    with opened(result) as page:
        for text, job in zip(page.locator(".verdict").all_inner_texts(), result.jobs, strict=True):
            figures = job.summary()
            assert figures["name"] in text and f"{figures['slowdown_vs_alone'] - 1:+.1%}" in text


def test_a_comparison_marks_the_best_and_keeps_a_refused_run(opened, tmp_path):
    vary = ["--vary", "parallel.schedule=gpipe,zb-h1,dualpipe", "--set", "batch.global=7"]
    with pytest.raises(SystemExit):
        main(["compare", "classroom-gpipe", *vary, "--out", str(tmp_path)])
    with opened() as page:
        # (m + p - 1)(F + B), against m(F + B) + (p - 1)F.
        rows = [row.split("\t") for row in page.locator(".figures tbody tr").all_inner_texts()]
        assert [row[:2] for row in rows] == [
            ["gpipe", "30 ms"],
            ["zb-h1", "24 ms"],
            ["dualpipe", "invalid"],
        ]
        assert page.inner_text(".best th") == "zb-h1"
        at, _ = first_row(page, down=38)
        assert "2 ms from 28 ms, on rank 0" in tip_at(page, at(29 / 30))


def test_a_replays_names_stay_text_and_an_empty_one_opens(opened):
    cluster = {"preset": "ideal", "gpus": 1}
    with opened(simulator.replay([[compute("1ms", name=MARKUP)]], cluster)) as page:
        assert tip_at(page, first_row(page)[0](0.5))[0] == MARKUP
    with opened(simulator.replay([[compute(0)]], cluster)) as page:
        assert "0 s" in page.inner_text(".cards")


@pytest.mark.parametrize(("bound", "most"), [("MOST_OPS", 400), ("MOST_BYTES", 3000)])
def test_a_timeline_past_its_bounds_ends_early_and_says_so(bound, most, monkeypatch):
    jitter = {"batch.global": 200, "steps": 3, "faults": [{"kind": "jitter", "sigma": "5%"}]}
    outcome = simulator.run("classroom-1f1b", jitter)._outcome
    whole = timeline_data.timeline_data(outcome)
    monkeypatch.setattr(timeline_data, bound, most)
    cut = timeline_data.timeline_data(outcome)
    assert whole["whole"] and not cut["whole"] and "it ends at" in cut["notes"][-1]
    assert len(timeline_data.packed(cut)) < len(timeline_data.packed(whole)) / 3


def test_16384_gpus_with_a_straggler_take_under_5_mb(tmp_path):
    slow = {"faults": [{"kind": "straggler", "rank": 77, "slowdown": 1.5}]}
    simulator.run("llama3-405b", slow).write_report(path := tmp_path / "report.html")
    html = path.read_text(encoding="utf-8")
    assert path.stat().st_size < 5e6 and "timeline of the whole run" not in html
