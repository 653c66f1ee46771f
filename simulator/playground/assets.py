"""The page's script and style, which the server, a static site and the widget share."""

import json
from importlib.resources import files
from typing import Any

from simulator.views import palette
from simulator.views.html.component import timeline_script, timeline_style

_SHARED = ("dom.js", "controls.js", "figures.js", "player.js", "playground.js")


def page_file(name: str) -> str:
    """Read one of the page's own files."""
    return (files("simulator.playground") / "page" / name).read_text(encoding="utf-8")


def page(catalogue: dict[str, Any], asking: str) -> dict[str, str]:
    """Return the files of a whole page by name. `asking` is the script that gets its answers."""
    start = f'"use strict";\nconst CATALOGUE = {json.dumps(catalogue)};\n'
    return {
        "index.html": page_file("index.html"),
        "playground.js": start + script(asking, "browser.js"),
        "playground.css": style(),
    }


def script(*host: str) -> str:
    """The whole script. `host` names the files that start it and connect it to its answers."""
    dark = {**palette.DARK, "bubble": "#5c5c5c"}  # on a dark page, idle time is dark too
    time = {
        kind: f"light-dark({colour}, {dark.get(kind, colour)})"
        for kind, colour in palette.TIME.items()
    }
    colours = json.dumps({"time": time, "memory": dict(palette.MEMORY)})
    parts = [timeline_script(), f"const PALETTE = {colours};", *map(page_file, (*_SHARED, *host))]
    return "\n".join(parts)


def style() -> str:
    """The whole style sheet. It touches nothing outside the playground's element."""
    return timeline_style() + page_file("playground.css")
