"""A result or a comparison in a notebook cell.

The cell holds a still picture, which a script replaces with the live timeline. That needs no
kernel, so it survives a reload. An untrusted notebook loses its scripts, and keeps the picture.
"""

from collections.abc import Sequence
from typing import Any

from simulator.engine.inputs import NS
from simulator.outcome.outcome import Outcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.views.data.chart import chart_of
from simulator.views.data.facts import facts_of
from simulator.views.data.phases import LANE
from simulator.views.html.component import embedded
from simulator.views.html.render import render
from simulator.views.html.still import PLOT_PIXELS, still_png
from simulator.views.html.timeline_data import MOST_JOBS, stacked_data

_SHARE = 0.4  # of a report's bounds on its timeline, since a notebook stores one in every cell


def result_html(outcome: SimulatedOutcome) -> str:
    """Render a run's summary and its timeline."""
    jobs = [facts_of(job) for job in outcome.jobs]
    return render("notebook.html", jobs=jobs, text="", **_timeline(outcome.jobs[:MOST_JOBS]))


def text_and_timelines(text: str, outcomes: Sequence[Outcome]) -> str:
    """Render what a comparison or a trace prints, above its timelines."""
    return render("notebook.html", jobs=[], text=text, **_timeline(outcomes))


def _timeline(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    data = stacked_data(outcomes, _SHARE)
    stills, kinds = [], set()
    for outcome, group in zip(outcomes, data["groups"]):
        ranks = [row["rank"] for row in group["rows"]]
        chart = chart_of(outcome, ranks, (0.0, data["end"] / NS), PLOT_PIXELS)
        stills.append((group["title"], still_png(chart)))
        kinds |= {bar.kind for row in chart.rows for bar in row.drawing.bars}
    return {
        "timeline": embedded(data),
        "stills": stills,
        "kinds": [kind for kind in data["kinds"] if kind["name"] in kinds - {LANE}],
        "timeline_notes": data["notes"],
    }
