"""report.html: one file that needs no network, for a run or for a comparison."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from simulator.errors import printable
from simulator.outcome.outcome import Outcome
from simulator.outcome.summary import summary_of
from simulator.simulation.sources import AnyOutcome
from simulator.views.data.facts import facts_of
from simulator.views.html.component import embedded
from simulator.views.html.render import render
from simulator.views.html.scenario_text import scenario_text
from simulator.views.html.timeline_data import MOST_JOBS, stacked_data, timeline_data
from simulator.views.plots.pictures import Pictures
from simulator.views.ranges import evidence_of
from simulator.views.text import parts, phases
from simulator.views.text.compare import (
    FIRST_JOB,
    SHARED_ERROR,
    close_call,
    differing_settings,
    jobs_table,
)
from simulator.views.text.measured import Page
from simulator.views.text.what_if import remark_on
from simulator.views.words import counted

Row = Mapping[str, Any]

_SCENARIO_LETTERS = 60_000  # of all the scenarios on a page; a user's own graph can be far more
_TITLE_LETTERS = 200
_MOST_DIFFERENCES = 100


def run_report(pictures: Pictures, what_ifs: Sequence[Row] | None = None) -> str:
    """Return the HTML report of one run, with its plots and its interactive timeline."""
    outcome = pictures.outcome
    jobs = outcome.jobs[:MOST_JOBS]
    facts = [facts_of(job) for job in jobs]
    summary = summary_of(outcome)
    timeline = timeline_data(outcome)
    return render(
        "run.html",
        title=printable(outcome.title)[:_TITLE_LETTERS],
        summary=summary,
        jobs=facts,
        what_ifs=[{**row, "remark": remark_on(row)} for row in what_ifs or ()],
        timeline=embedded(timeline),
        overview=None if timeline["whole"] else pictures.timeline,
        memories=[
            each.memory for each in (pictures, *map(Pictures, jobs[1:])) if outcome.follows_memory
        ],
        utilization=pictures.utilization,
        links=pictures.links if summary["busiest_link"] else None,
        scenario=scenario_text(summary["scenario"], _SCENARIO_LETTERS),
    )


def comparison_report(
    rows: Sequence[Row], outcomes: Sequence[AnyOutcome | None], jobs: Sequence[Outcome]
) -> str:
    """Return the HTML report of a comparison's `rows`, with the timelines of the runs' `jobs`.

    A run that was refused has no outcome.
    """
    facts = [facts_of(outcome) if outcome else None for outcome in outcomes]
    letters = _SCENARIO_LETTERS // min(len(rows), 6)
    title = f"{counted(len(rows), 'run')} compared"
    names = {outcome.scenario_name for outcome in outcomes if outcome}
    return render(
        "comparison.html",
        title=f"{names.pop()[:_TITLE_LETTERS]}: {title}" if len(names) == 1 else title,
        runs=[
            {
                "row": row,
                "job": job,
                "scenario": job and scenario_text(job.summary["scenario"], letters),
            }
            for row, job in zip(rows, facts)
        ],
        close_call=close_call([(row["name"], row) for row in rows]),
        shared=jobs_table(rows),
        shared_legend=FIRST_JOB,
        bills=parts.bills_table(rows),
        bills_legend=parts.legend(rows),
        phases=phases.phases_table([(row["name"], row) for row in rows]),
        phases_legend=phases.legend(rows),
        placement=phases.quickest_placement(rows),
        shared_error=SHARED_ERROR,
        evidence=evidence_of((row["name"], row) for row in rows),
        differences=dict(islice(differing_settings(rows).items(), _MOST_DIFFERENCES)),
        timeline=embedded(stacked_data(jobs)),
    )


def measured_report(page: Page, outcomes: Sequence[Outcome]) -> str:
    """Return the HTML report of `trace` or `diff`, with the timelines of these runs."""
    return render(
        "measured.html",
        title=printable(page.title)[:_TITLE_LETTERS],
        page=page,
        timeline=embedded(stacked_data(outcomes, titled=True)),
    )
