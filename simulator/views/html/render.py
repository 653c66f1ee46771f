"""Fills the templates. Everything that goes into them is escaped."""

import base64
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from simulator.errors import printable
from simulator.units import format_bytes, format_count, format_time
from simulator.version import VERSION
from simulator.views import palette, ranges
from simulator.views.words import percent, verdict_words


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("simulator.views.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A name read from a file may hold what UTF-8 cannot encode.
        finalize=_printable_lines,
    )
    environment.filters |= {
        "time": format_time,
        "bytes": format_bytes,
        "amount": format_count,
        "percent": percent,
        "png_url": _png_url,
        "themed": _themed,
    }
    environment.globals |= {
        "palette": palette,
        "ranges": ranges,
        "verdict_words": verdict_words,
        "version": VERSION,
    }
    return environment


def _png_url(png: bytes) -> str:
    """Plots go in as PNG, whose size does not grow with the run."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _themed(colour: str) -> str:
    """The variable of page.css that stands for a colour which a dark page changes."""
    return next((f"var(--{k})" for k in ("pp", "tp") if palette.LIGHT[k] == colour), colour)


def _printable_lines(value: Any) -> Any:
    if type(value) is not str or value.isprintable():
        return value
    return "\n".join(map(printable, value.split("\n")))


def render(template: str, **values: Any) -> str:
    """Fill an HTML template with these values."""
    return _environment().get_template(template).render(values)
