"""The served page, in Chromium and Firefox. test_playground_site.py checks each lesson."""

import io
import json
from threading import Event

import pytest
from matplotlib.image import imread

import simulator
from simulator.playground import answers
from simulator.playground.lessons import LESSONS
from simulator.units import format_bytes, format_time

BUBBLES, FAULTS = LESSONS["bubbles"], LESSONS["faults"]


def enabled(tab):
    return tab.each(".pg-actions button:enabled", "e.textContent")


def test_it_works_by_keyboard_at_the_width_of_a_phone(tab, server):
    tab.open(server.url, (375, 700))
    tab.each("nav :checked", "e.focus()")
    tab.press("ArrowRight")  # the second lesson
    tab.press("Tab", "Enter")  # pin
    tab.press("Tab", "Tab", "Tab", "Home")  # the smallest bucket
    assert tab.figures()[0] == "51 ms"
    assert "Pinned, 60 ms" in tab.text(".pg-bars")
    tab.press("Tab", "Tab", "ArrowLeft")  # no overlap
    assert tab.figures()[0] == "72 ms"
    tab.press("Tab", "Space")
    assert tab.js("document.activeElement.textContent") == "Pause"
    tab.until("!document.querySelector('.tl-cursor').hidden")
    assert tab.js("document.documentElement.scrollWidth <= innerWidth")


def test_an_impossible_setting_says_why_over_a_picture_that_cannot_be_kept(tab, server):
    tab.open(f"{server.url}#lesson=bubbles&schedule=DualPipe")
    before = tab.picture(), tab.figures()
    tab.choose("stages", "3", BUBBLES)
    with pytest.raises(simulator.ScenarioError) as refused:
        simulator.run(
            BUBBLES.source.data, BUBBLES.overrides({"schedule": "DualPipe", "stages": "3"})
        )
    assert f"Pipeline ranks: {refused.value.problems[0].cause}" in tab.text(".pg-problem")
    assert "set “Pipeline ranks” to 2, or “Schedule” to GPipe." in tab.text(".pg-problem")
    assert "is old (Pipeline ranks: 4)" in tab.text(".pg-problem")
    assert tab.text(".pg-old")
    assert (tab.picture(), tab.figures()) == before
    assert enabled(tab) == []
    tab.choose("stages", "2", BUBBLES)
    assert not tab.text(".pg-old, .pg-problem")
    tab.click("Pin this run")
    tab.choose("stages", "3", BUBBLES)
    assert enabled(tab) == ["Unpin"]


def test_a_long_run_shows_progress_until_a_newer_one_replaces_it(tab, server, monkeypatch):
    simulate, stopped = answers.simulate, Event()

    def slow_for_one(setup, progress, engine):
        try:
            while setup.job.microbatches == 1 and not stopped.wait(0.01):
                progress("replaying 4 ranks", 0.5)
        finally:
            stopped.set()
        return simulate(setup)

    tab.open(server.url)
    monkeypatch.setattr(answers, "simulate", slow_for_one)
    tab.choose("microbatches", "1", BUBBLES, waits=False)
    assert enabled(tab) == []
    tab.until("document.querySelector('progress')?.value === 0.5")
    assert tab.text(".pg-old")
    tab.choose("microbatches", "2", BUBBLES)  # which can start only once the other has stopped
    assert tab.figures()[0] == "180 ms"
    assert not tab.each(".pg-old, progress", "1")
    assert enabled(tab) == ["Pin this run", "Save scenario", "Save picture"]


def test_the_saved_picture_is_as_tall_from_a_short_window(tab, server):
    heights = []
    for window_height in (560, 760):
        tab.open(f"{server.url}#lesson=bubbles&pin.stages=4", (1024, window_height))
        before = tab.picture()
        heights.append(len(imread(io.BytesIO(tab.saved("Save picture")[1]))))
        tab.click("Show all")  # which redraws
        assert tab.picture() == before
    assert heights[0] == heights[1]


def test_the_key_names_a_colour_that_only_the_pinned_run_has(tab, server):
    tab.open(f"{server.url}#lesson=faults")
    tab.click("Pin this run")
    assert tab.text(".pg-healthy b") == "51 ms"  # 48 ms of compute and one all-reduce
    tab.choose("gpu", "None", FAULTS)
    assert "waiting for host/peers none" in tab.text("[aria-label=Time] .pg-key")
    assert not tab.text(".pg-healthy")


def test_playing_lights_the_cables_while_they_carry_bytes(tab, server):
    tab.open(f"{server.url}#lesson=buckets")
    tab.slide("time", 10)
    assert not any(tab.each(".pg-lit", "parseFloat(e.style.strokeWidth)"))
    tab.slide("time", 90)
    assert tab.each(".pg-lit", "parseFloat(e.style.strokeWidth) > 0") == [True] * 8


def test_downloads_hold_what_is_shown_and_only_the_server_is_asked(
    chromium_tab, server, tmp_path, cli
):
    tab = chromium_tab
    tab.open(f"{server.url}#lesson=faults")
    tab.choose("link", "25%", FAULTS)
    for button in ("Save scenario", "Save picture"):
        with tab.page.expect_download() as download:
            tab.click(button)
        download.value.save_as(tmp_path / download.value.suggested_filename)
    status, out, _ = cli("run", tmp_path / "faults.yaml", "--json")
    summary = json.loads(out)
    figures = [format_time(summary["step_time_s"]), format_bytes(summary["peak_memory_bytes"])]
    assert (status, figures) == (0, tab.figures())
    pixels = (255 * imread(tmp_path / "faults.png")[..., :3]).round()
    assert (pixels == (0xE6, 0x9F, 0x00)).all(axis=2).mean() > 0.02  # the backward passes
    assert tab.logged == []
    assert [url for url in tab.fetched if not url.startswith(server.url)] == []
