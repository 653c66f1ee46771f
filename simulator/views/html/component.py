"""The timeline that the report, notebook cells and the playground share: its script and style."""

from functools import cache
from importlib.resources import files
from typing import Any

from simulator.views.html.render import render
from simulator.views.html.timeline_data import packed

_SCRIPTS = ("ops", "draw", "frame", "pointer", "keys", "picture", "timeline")


@cache
def timeline_script() -> str:
    """Return JavaScript that defines `createTimeline` and nothing else, for a page or a module.

    `createTimeline(element)` adds a timeline to the element, and returns an object with:

    - `show([{label, data}, ...], {keepZoom})`, which draws runs above each other on one time axis.
      Each `data` comes from `timeline_data`, and a label is optional.
    - `setTime(seconds)`, which moves a cursor, or hides it if given null.
    - `toPng(title)`, which promises a blob of what is in view. The title is optional.
    - `destroy()`, which removes it.
    """
    folder = files("simulator.views.html") / "templates" / "timeline"
    body = "\n".join((folder / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    return f"function createTimeline(element) {{\n{body}\nreturn timelineIn(element);\n}}\n"


@cache
def timeline_style() -> str:
    """Return the timeline's CSS, light and dark. It touches only `.clustersim-timeline`."""
    return render("timeline/timeline.css")


def embedded(data: dict[str, Any]) -> dict[str, str]:
    """Return what a template needs to hold a live timeline of this data."""
    return {"packed": packed(data), "script": timeline_script(), "style": timeline_style()}
