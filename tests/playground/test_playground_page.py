"""The page, in Chromium."""

import json
from threading import Event

import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

import simulator
from simulator.playground import answers
from simulator.playground.lessons import LESSONS
from simulator.units import format_bytes, format_time

SETTLED = ".playground[aria-busy=false]"


@pytest.fixture(scope="module")
def window(browser):
    return browser.new_page()


@pytest.fixture
def page(window, server):
    """Its script must run cleanly, and fetch only from its own server."""
    errors, fetched = [], []
    window.on("pageerror", lambda error: errors.append(error))
    window.on("console", lambda message: errors.append(message.text))
    window.on("request", lambda request: fetched.append(request.url))
    window.set_viewport_size({"width": 1280, "height": 800})
    window.goto(server.url)
    window.wait_for_selector(SETTLED)
    yield window
    assert errors == []
    assert [url for url in fetched if not url.startswith(server.url)] == []


def choose(page, name, value, lesson="bubbles", waits=True):
    control = next((each for each in LESSONS[lesson].controls if each.name == name), None)
    if control and control.is_slider:
        page.fill(f"[name={name}]", str(list(control.options).index(value)))
    else:
        page.dispatch_event(f'[name={name}][value="{value}"]', "click")
    if waits:
        page.wait_for_function(f"() => document.querySelector('{SETTLED}')")


def figures(page):
    return page.locator(".pg-step b, .pg-peak b").all_text_contents()


def figures_of(summary):
    return [format_time(summary["step_time_s"]), format_bytes(summary["peak_memory_bytes"])]


def picture(page):
    return page.evaluate("document.querySelector('.tl-rows').toDataURL()")


def test_each_control_changes_the_picture_to_the_figures_of_run(page):
    for lesson in LESSONS.values():
        choose(page, "lesson", lesson.name)
        values = {}
        for control in lesson.controls:
            before = picture(page)
            options = list(control.options)
            values[control.name] = options[abs(options.index(control.default) - 1)]  # a neighbour
            choose(page, control.name, values[control.name], lesson.name)
            summary = simulator.run(lesson.source.data, lesson.overrides(values)).summary()
            assert figures(page) == figures_of(summary), values
            assert picture(page) != before, values
        assert page.is_visible(".pg-range") == bool(summary["step_time_range_s"])


def test_it_works_by_keyboard_at_the_width_of_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        page.wait_for_selector(SETTLED)

    press("Tab", "ArrowRight")  # the second lesson
    press("Tab", "Enter")  # pin
    press("Tab", "Tab", "Tab", "Home")  # the smallest bucket
    assert figures(page)[0] == "51 ms"
    assert "Pinned, 60 ms" in page.inner_text(".pg-bars")
    press("Tab", "Tab", "ArrowLeft")  # no overlap
    assert figures(page)[0] == "72 ms"
    press("Tab", "Space")
    expect(page.get_by_role("button", name="Pause")).to_be_focused()
    expect(page.locator(".tl-cursor")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_an_impossible_setting_says_why_over_the_old_picture(page):
    choose(page, "schedule", "DualPipe")
    before = picture(page), figures(page)
    choose(page, "stages", "3")
    lesson = LESSONS["bubbles"]
    with pytest.raises(simulator.ScenarioError) as refused:
        simulator.run(lesson.source.data, lesson.overrides({"schedule": "DualPipe", "stages": "3"}))
    assert f"Pipeline ranks: {refused.value.problems[0].cause}" in page.inner_text(".pg-problem")
    assert "is old (Pipeline ranks: 4)" in page.inner_text(".pg-problem")
    assert page.is_visible(".pg-old")
    assert (picture(page), figures(page)) == before
    choose(page, "stages", "2")
    assert page.locator(".pg-old, .pg-problem").count() == 0


def test_a_long_run_shows_progress_until_a_newer_one_replaces_it(page, monkeypatch):
    simulate, stopped = answers.simulate, Event()

    def slow_for_one(setup, progress, engine):
        try:
            while setup.job.microbatches == 1 and not stopped.wait(0.01):
                progress("replaying 4 ranks", 0.5)
        finally:
            stopped.set()
        return simulate(setup)

    monkeypatch.setattr(answers, "simulate", slow_for_one)
    choose(page, "microbatches", "1", waits=False)
    expect(page.locator("progress")).to_have_attribute("value", "0.5")
    assert page.is_visible(".pg-old")
    choose(page, "microbatches", "2")  # which can start only once the other has stopped
    assert figures(page)[0] == "180 ms"
    assert page.locator(".pg-old, progress").count() == 0


def test_the_address_holds_the_controls_and_the_pinned_run(page):
    page.set_viewport_size({"width": 1280, "height": 1200})
    height = page.locator(".tl-rows").bounding_box()["height"]
    page.get_by_text("Pin this run").click()
    choose(page, "schedule", "ZB-H1")
    assert page.locator(".tl-rows").bounding_box()["height"] > 2 * height
    assert page.inner_text(".tl-shown") == "0 to 396 ms"  # the pinned run's, which is longer
    before = picture(page), figures(page)
    page.reload()
    page.wait_for_selector(SETTLED)
    assert (picture(page), figures(page)) == before
    page.evaluate("location.hash = 'lesson=zero&stage=<b>9'")
    expect(page.locator(".pg-warnings")).to_contain_text("stage=<b>9, which is not offered")


@pytest.mark.parametrize("size", [(1366, 768), (1920, 1080)])
def test_a_pinned_run_and_the_present_one_fit_on_a_projector(page, size):
    page.set_viewport_size(dict(zip(("width", "height"), size)))
    for lesson in LESSONS:
        choose(page, "lesson", lesson)
        page.get_by_text("Pin this run").click()
        rows = page.locator(".tl-rows").bounding_box()
        assert page.evaluate("scrollY") + rows["y"] + rows["height"] <= size[1], lesson


def test_the_saved_picture_is_as_tall_from_a_short_window(page):
    heights = []
    for window_height in (600, 1200):
        page.set_viewport_size({"width": 1280, "height": window_height})
        page.get_by_text("Pin this run").click()
        before = picture(page)
        with page.expect_download() as download:
            page.get_by_text("Save picture").click()
        heights.append(len(imread(download.value.path(), format="png")))
        page.click(".tl-all")  # which redraws
        assert picture(page) == before
        page.get_by_text("Unpin").click()
    assert heights[0] == heights[1]


def test_the_key_names_a_colour_that_only_the_pinned_run_has(page):
    choose(page, "lesson", "faults")
    page.get_by_text("Pin this run").click()
    assert page.inner_text(".pg-healthy b") == "51 ms"  # 48 ms of compute and one all-reduce
    choose(page, "gpu", "None", "faults")
    assert "waiting for host/peers none" in page.inner_text("[aria-label=Time] .pg-key")
    assert page.locator(".pg-healthy").count() == 0


def test_playing_lights_the_cables_while_they_carry_bytes(page):
    choose(page, "lesson", "buckets")
    widths = "[...document.querySelectorAll('.pg-lit')].map((each) => +each.style.strokeWidth)"
    page.fill("[name=time]", "10")
    assert not any(page.evaluate(widths))
    page.fill("[name=time]", "90")
    assert all(page.evaluate(widths)) and len(page.evaluate(widths)) == 8


def test_the_saved_scenario_runs_to_the_same_figures_and_the_picture_is_one(page, tmp_path, cli):
    choose(page, "lesson", "faults")
    choose(page, "link", "25%", "faults")
    for button in ("Save scenario", "Save picture"):
        with page.expect_download() as download:
            page.get_by_text(button).click()
        download.value.save_as(tmp_path / download.value.suggested_filename)
    status, out, _ = cli("run", tmp_path / "faults.yaml", "--json")
    assert (status, figures_of(json.loads(out))) == (0, figures(page))
    pixels = (255 * imread(tmp_path / "faults.png")[..., :3]).round()
    assert (pixels == (0xE6, 0x9F, 0x00)).all(axis=2).mean() > 0.02  # the backward passes
