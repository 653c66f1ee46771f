"""The HTML report, as a browser shows it, and a result as a notebook shows it."""

import io
import json
import re
from base64 import b64decode
from contextlib import contextmanager

import matplotlib
import networkx as nx
import pytest
from PIL import Image

import simulator
from simulator.cli import main
from simulator.ops import compute
from simulator.views.html import report, timeline_data
from simulator.views.html.component import timeline_script, timeline_style

MARKUP = '</script></title><img src="x.png" onerror="document.title=1"> {{ 7 * 7 }} &amp;'
FORWARD, BACKWARD, IDLE = "#0072b2", "#e69f00", "#eeeeee"


@pytest.fixture(autouse=True)
def no_display():
    matplotlib.use("agg")


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report, and checks that its script runs cleanly and that it fetches nothing."""

    @contextmanager
    def open_report(result=None, body=None, **screen):
        path = tmp_path / "report.html"
        if result:
            result.write_report(path)
        if body:
            path.write_text(f'<!doctype html><meta charset="utf-8">{body}', encoding="utf-8")
        page, errors, fetched = browser.new_page(offline=True, **screen), [], []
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
    page.evaluate("document.querySelector('.clustersim-timeline').scrollIntoView()")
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
        assert "repeats this run" in page.inner_text("#scenario")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.click(".copy")
        page.wait_for_selector("text=Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        (tmp_path / "again.yaml").write_text(copied, encoding="utf-8")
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


@pytest.fixture(scope="module")
def gpipe():
    return simulator.run("classroom-gpipe", {"name": MARKUP})


def test_the_keyboard_walks_from_op_to_op_and_announces_each(opened, gpipe):
    with opened(body=gpipe._repr_html_()) as page:

        def after(*keys):
            for key in keys:
                page.keyboard.press(key)
            return page.get_by_role("status").text_content()

        after(*["Tab"] * 7)  # past the critical path's box and five buttons
        assert "forward of microbatch 2" in after(*["ArrowRight"] * 3)
        # Each rank runs a microbatch one pass later than the rank before it.
        assert re.search(r"microbatch 1, .* 1 ms from 2 ms, on rank 1", after("ArrowDown"))
        assert "2 ms from 31 ms, on rank 0" in after("ArrowUp", "End", "ArrowRight")
        assert "2 ms from 31 ms, on rank 0" in page.inner_text(".tl-tip")
        assert after("Enter") == "Showing 27 ms to 33 ms"
        after("Home")
        assert page.inner_text(".tl-shown") == "0 to 6 ms"
        assert after("Shift+ArrowRight") == "Showing 1.5 ms to 7.5 ms"
        assert after("+") == "Showing 3 ms to 6 ms"
        assert after("-", "-") == "Showing 0 to 12 ms"
        assert after("0") == "Showing 0 to 33 ms"
        assert after("Escape") == "" and not page.is_visible(".tl-tip")


def test_on_a_phone_a_pinch_follows_the_fingers_and_plots_stay_legible(opened, gpipe):
    phone = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}
    with opened(gpipe, **phone) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        # A plot is 11 inches wide, and its smallest text is 8 points.
        assert page.locator("#memory img").bounding_box()["width"] / 11 * 8 / 72 > 9
        at, _ = first_row(page)
        screen = page.context.new_cdp_session(page)

        def touch(kind, *shares):
            points = [dict(zip("xy", at(share)), id=n) for n, share in enumerate(shares)]
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            page.evaluate("new Promise(requestAnimationFrame)")
            return [float(ms) for ms in re.findall(r"[\d.]+", page.inner_text(".tl-shown"))]

        assert touch("touchStart", 0.4, 0.6) == [0, 33]
        assert touch("touchMove", 0.3, 0.7) == pytest.approx([8.25, 24.75], abs=0.2)
        assert touch("touchEnd") == pytest.approx([8.25, 24.75], abs=0.2)
        touch("touchStart", 0.7)
        assert touch("touchMove", 0.3) == pytest.approx([14.85, 31.35], abs=0.2)


def test_cells_share_a_page_and_follow_its_theme(opened, gpipe):
    compared = simulator.compare("classroom-gpipe", {"parallel.schedule": ["gpipe", "zb-h1"]})
    with opened(body=gpipe._repr_html_() + compared._repr_html_(), color_scheme="dark") as page:
        page.locator(".tl-in").nth(1).click()
        assert page.locator(".tl-shown").all_inner_texts() == ["0 to 33 ms", "8.25 ms to 24.75 ms"]
        assert MARKUP in page.inner_text("body") and "zb-h1  27 ms" in page.inner_text("pre")
        assert page.locator("img").count() == 0
        assert page.evaluate("typeof createTimeline") == "undefined"
        paper_is = """(red) => {
            const canvas = document.querySelector(".tl-rows"), copy = canvas.cloneNode();
            const pen = copy.getContext("2d", { willReadFrequently: true });
            pen.drawImage(canvas, 0, 0);
            return pen.getImageData(0, 0, 1, 1).data[0] === red;
        }"""
        assert page.evaluate(paper_is, 0x11)
        page.evaluate("document.body.dataset.jpThemeLight = 'true'")
        page.wait_for_function(paper_is, arg=0xFF)


def test_a_page_of_its_own_stacks_runs_plays_them_and_saves_a_picture(opened, gpipe):
    runs = [
        {"label": MARKUP, "data": timeline_data.timeline_data(result._outcome)}
        for result in (simulator.run("classroom-gpipe", {"batch.global": 4}), gpipe)
    ]
    data = json.dumps(runs).replace("<", "\\u003c")
    script = f"var runs = {data}, view = createTimeline(document.body); view.show(runs)"
    body = f"<style>{timeline_style()}</style><body><script>{timeline_script()}{script}</script>"
    with opened(body=body) as page:
        at, _ = first_row(page, down=38)
        assert "2 ms from 19 ms, on rank 0" in tip_at(page, at(20 / 33))
        page.evaluate("view.setTime(0.011)")
        assert page.locator(".tl-cursor").bounding_box()["x"] == pytest.approx(at(1 / 3)[0], abs=2)
        page.evaluate("view.setTime(null)")
        assert not page.is_visible(".tl-cursor")

        page.click(".tl-in")
        page.evaluate("view.show(runs, { keepZoom: true })")
        assert page.inner_text(".tl-shown") == "8.25 ms to 24.75 ms"
        page.evaluate("view.show(runs.slice(0, 1))")
        assert page.inner_text(".tl-shown") == "0 to 21 ms"
        png = page.evaluate(
            "view.toPng().then((b) => b.arrayBuffer()).then((b) => [...new Uint8Array(b)])"
        )
        assert backward_over_forward(bytes(png)) == pytest.approx(2, rel=0.05)
        page.evaluate("view.destroy()")
        assert page.locator("canvas").count() == 0


def backward_over_forward(png):
    """The ratio of the areas that the two passes take in a picture."""
    colours = Image.open(io.BytesIO(png)).convert("RGB").getcolors(2**24)
    areas = {f"#{bytes(colour).hex()}": count for count, colour in colours}
    return areas[BACKWARD] / areas[FORWARD]


def test_without_scripts_a_cell_is_small_and_has_a_still_picture(gpipe):
    html = re.sub(r"(?s)<(script|style)\b.*?</\1>", "", gpipe._repr_html_())
    assert "33 ms" in html and "27.3%" in html and "&lt;img" in html and len(html) < 8000
    [png] = re.findall(r'<img src="data:image/png;base64,([^"]*)', html)
    assert backward_over_forward(b64decode(png)) == pytest.approx(2, rel=0.1)


def test_a_cell_shows_runs_that_are_empty_aborted_or_partly_refused():
    dead = {"faults": [{"kind": "gpu_down", "rank": 0, "at": "0ms"}]}
    vary = {"parallel.schedule": ["gpipe", "dualpipe"], "batch.global": [7]}
    for shown, text in (
        (simulator.replay([[compute(0)]], {"preset": "ideal", "gpus": 1}), "0 s"),
        (simulator.run("classroom-1f1b", dead), "dead"),
        (simulator.compare("classroom-gpipe", vary), "Cannot run as it is"),
    ):
        html = shown._repr_html_()
        assert text in html.partition("<img")[0] and html.count("<img") == 1


def test_a_report_whose_scripts_are_off_says_how_to_turn_them_on(browser, tmp_path):
    simulator.compare("classroom-gpipe").write_report(path := tmp_path / "report.html")
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(path.as_uri())
        assert "Trust HTML" in page.inner_text("#timeline")


def test_a_scenario_that_is_cut_or_names_a_file_is_not_said_to_repeat(tmp_path, monkeypatch):
    def report_of(scenario, overrides=None):
        simulator.compare(scenario, overrides=overrides).write_report(tmp_path / "report.html")
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    assert "repeats this run" in report_of("classroom-gpipe")
    (order := tmp_path / "order.csv").write_text("".join(f"{r}F0,{r}B0\n" for r in range(4)))
    (lengths := tmp_path / "lengths.txt").write_text("100\n200\n")
    pair = nx.Graph([("a", "b", {"bandwidth": "100GB/s", "latency": "1us"})])
    nx.set_node_attributes(pair, "gpu", "kind")
    nx.set_node_attributes(pair, "h100", "gpu")
    nx.write_graphml(pair, graph := tmp_path / "cluster.graphml")
    small = {
        "model": "gpt2",
        "cluster": {"preset": "dgx-h100", "gpus": 1},
        "batch": {"global": 2, "seq_len": 256},
    }
    for path, html in (
        (order, report_of("classroom-gpipe", {"parallel.schedule": order, "batch.global": 1})),
        (lengths, report_of(small, {"batch.documents.lengths": str(lengths)})),
        (graph, report_of(small | {"cluster": {"graph": str(graph)}})),
    ):
        assert f"<code>{path}</code>" in html and "repeats this run" not in html
    monkeypatch.setattr(report, "_SCENARIO_LETTERS", 100)
    html = report_of("classroom-gpipe")
    assert "will not run" in html and "repeats this run" not in html
