"""The static site, opened from its files with no server, in Chromium and Firefox."""

from urllib.parse import urlencode

import pytest

import simulator
from simulator.playground import site
from simulator.playground.lessons import LESSONS
from simulator.units import format_bytes, format_time

# The settings that have the most rows or the longest keys.
CROWDED = {
    "bubbles": {"microbatches": "16", "stages": "8", "sent": "200 MB", "schedule": "DualPipe"},
    "zero": {"stage": "3", "gpus": "16"},
    "faults": {"link": "10%", "layout": "Pipeline"},
    "tail": {"gpus": "16", "placement": "Half, a step ahead"},
}


def walk(lesson):
    """List the defaults, and then the setting after each control has moved to a neighbour."""
    steps = [lesson.chosen({})]
    for control in lesson.controls:
        options = list(control.options)
        steps.append(steps[-1] | {control.name: options[abs(options.index(control.default) - 1)]})
    return steps


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Write a site with only the settings that the tests visit."""
    folder = tmp_path_factory.mktemp("site") / "a class #1 é"
    (folder / "answers").mkdir(parents=True)
    settings = [(lesson, values) for lesson in LESSONS.values() for values in walk(lesson)]
    settings += [(LESSONS[name], LESSONS[name].chosen(CROWDED[name])) for name in CROWDED]
    files = site.page_files(LESSONS, "bubbles") | site.answer_files(settings, 1, lambda *_: None)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return (folder / "index.html").as_uri()


@pytest.fixture(scope="module")
def summaries():
    return {
        name: [simulator.run(each.source.data, each.overrides(x)).summary() for x in walk(each)]
        for name, each in LESSONS.items()
    }


def test_each_control_gives_the_figures_of_run_with_both_timelines_in_view(tab, url, summaries):
    tab.open(url, (1024, 660))
    for name, lesson in LESSONS.items():
        tab.choose("lesson", name)
        assert tab.out_of_view() == [], name
        tab.click("Pin this run")
        for control, values, summary in zip(lesson.controls, walk(lesson)[1:], summaries[name][1:]):
            before = tab.picture()
            tab.choose(control.name, values[control.name], lesson)
            step, peak = summary["step_time_s"], summary["peak_memory_bytes"]
            assert tab.figures() == [format_time(step), format_bytes(peak)], values
            assert tab.picture() != before, values
            assert tab.out_of_view() == [], values
            assert bool(tab.text(".pg-range")) == bool(summary["step_time_range_s"])
        assert f"Pinned, {format_time(summaries[name][0]['step_time_s'])}" in tab.text(".pg-bars")
        assert ("simulated: " in tab.text(".pg-check")) == bool(lesson.explain)


@pytest.mark.parametrize("size", [(1024, 660), (900, 700), (1366, 768), (1920, 1080)])
def test_a_pinned_run_and_the_present_one_fit_on_a_projector(tab, url, size):
    tab.open(url, size)
    cut = {}
    for name in LESSONS:
        tab.js(f"location.hash = {urlencode({'lesson': name} | CROWDED.get(name, {}))!r}")
        tab.until(f"document.querySelector('nav :checked').value === {name!r}")
        tab.settle()
        tab.click("Pin this run")
        cut[name] = tab.out_of_view()
    assert not any(cut.values()), cut


def test_the_address_holds_the_controls_and_the_pinned_run(tab, url):
    tab.open(url)
    tab.click("Pin this run")
    tab.choose("microbatches", "6", LESSONS["bubbles"])
    assert tab.text(".tl-shown") == "0 to 396 ms"  # the pinned run's, which is longer
    before = tab.picture(), tab.figures()
    tab.open(tab.js("location.href"))
    assert (tab.picture(), tab.figures()) == before
    tab.js("location.hash = 'lesson=zero&stage=<b>9'")
    tab.until("document.querySelector('.pg-warnings').textContent")
    assert "stage=<b>9, which is not offered" in tab.text(".pg-warnings")


def test_a_tab_keeps_its_settings_and_pin_and_back_returns_to_it(tab, url):
    tab.open(url)
    tab.click("Pin this run")
    tab.choose("microbatches", "6", LESSONS["bubbles"])
    before = tab.picture(), tab.text(".pg-main")
    tab.choose("lesson", "zero")
    tab.choose("lesson", "bubbles")
    assert (tab.picture(), tab.text(".pg-main")) == before
    for name in ("zero", "bubbles"):
        tab.js("history.back()")
        tab.until(f"document.querySelector('nav :checked').value === {name!r}")
        tab.settle()
    assert (tab.picture(), tab.text(".pg-main")) == before


def test_a_missing_file_is_named_as_the_cause(tab, url):
    tab.open(url)
    tab.choose("microbatches", "24", LESSONS["bubbles"])  # which the site lacks
    assert "file did not load" in tab.text(".pg-problem")


def test_only_the_setting_that_is_shown_is_loaded(chromium_tab, url):
    chromium_tab.fetched.clear()
    chromium_tab.open(f"{url}#lesson=zero")
    loaded = [each.removeprefix(url.removesuffix("index.html")) for each in chromium_tab.fetched]
    assert sorted(loaded)[1:] == ["index.html", "playground.css", "playground.js"]
    assert sorted(loaded)[0].startswith("answers/zero-")
