"""The gallery of schedules, and the picture that opens the README. generate.py runs this."""

import io
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from PIL import Image

import simulator
from schedules.pipelines.registry import SCHEDULES
from simulator.units import format_bytes, format_time
from simulator.views.plots.pictures import png

IMAGES = Path(__file__).with_name("images")
SCENARIO = "classroom-interleaved"
_COLOURS = 96  # a palette makes the files a third of the size


@cache
def _result(schedule: str) -> simulator.Result:
    chunks = SCHEDULES[schedule].chunks
    keys = {"name": schedule, "parallel.schedule": schedule, "parallel.virtual_stages": chunks}
    return simulator.run(SCENARIO, keys)


def gallery() -> str:
    rows, sections = [], []
    for name, entry in SCHEDULES.items():
        figures = _result(name).summary()
        cells = (
            f"[`{name}`](#{name})",
            str(entry.chunks),
            format_time(figures["step_time_s"]),
            f"{figures['bubble_fraction']:.1%}",
            format_bytes(figures["memory_bytes"]["activations"]),
        )
        rows.append(f"| {' | '.join(cells)} |\n")
        picture = f"![The timeline of {name}](images/schedule-{name}.png)"
        sections.append(f"\n## {name}\n\n{entry.summary}\n\n{picture}\n")
    head = (
        "\n| schedule | chunks a rank | step | bubble | peak activations |\n|---|--:|--:|--:|--:|\n"
    )
    return head + "".join(rows + sections)


def draw_pictures() -> None:
    matplotlib.use("agg")
    axis_s = _result("gpipe").summary()["step_time_s"]
    for name in SCHEDULES:
        ax = _result(name).plot_timeline(critical_path=False)
        ax.set_xlim(0, max(axis_s, ax.get_xlim()[1]))
        _save(ax, f"schedule-{name}")
    _save(simulator.run(SCENARIO).plot_timeline(), SCENARIO)
    _save(
        simulator.plot_schedules(SCENARIO, {"name": "4 ranks, 8 microbatches"}), "schedules-front"
    )
    _save(simulator.run("grpo-qwen3-8b").plot_timeline(critical_path=False), "grpo-tail")
    two = simulator.compare(["classroom-1f1b", SCENARIO])
    _save(two.plot_timeline()[0], "two-schedules")


def _save(ax: Axes, name: str) -> None:
    picture = Image.open(io.BytesIO(png(ax))).convert("RGB")
    few = picture.quantize(_COLOURS, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    few.save(IMAGES / f"{name}.png", optimize=True)
