"""Fills the templates. Everything that goes into them is escaped."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from simulator.outcome.outcome import Outcome
from simulator.units import format_bytes, format_count, format_time
from simulator.version import VERSION
from simulator.views import palette, ranges
from simulator.views.data.facts import facts_of
from simulator.views.words import percent, printable, verdict_words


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
    }
    environment.globals |= {
        "palette": palette,
        "ranges": ranges,
        "verdict_words": verdict_words,
        "version": VERSION,
    }
    return environment


def _printable_lines(value: Any) -> Any:
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def render(template: str, **values: Any) -> str:
    """Fill an HTML template with these values."""
    return _environment().get_template(template).render(values)


def notebook_html(outcome: Outcome) -> str:
    """Render the summary for a notebook cell.

    It has no scripts or styles, which would be stripped.
    """
    return render("notebook.html", jobs=[facts_of(job) for job in outcome.jobs])
