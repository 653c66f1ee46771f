"""The charts of several jobs as one, on the time axis that they share."""

from dataclasses import replace

from schedules.ops import MAIN
from simulator.outcome.outcome import Outcome
from simulator.units import format_time
from simulator.views.data.chart import MOST_RANKS, Chart, chart_of, representatives
from simulator.views.data.spans import Window

_NAME_LETTERS = 18


def chart_of_jobs(outcome: Outcome, time_s: Window | None, pixels: float) -> Chart:
    """One chart with a few ranks of each job on the cluster."""
    rows, figures, notes = [], [], []
    most = max(1, MOST_RANKS // len(outcome.jobs))
    for number, job in enumerate(outcome.jobs):
        ranks = representatives(job)[0]
        chart = chart_of(job, ranks[:: -(-len(ranks) // most)], time_s, pixels)
        for row in chart.rows:
            title = f"{job.name[:_NAME_LETTERS]} · {row.title}" if row.stream == MAIN else row.title
            rows.append(replace(row, title=title, job=number))
        if not job.record.abort:
            step, alone = format_time(job.step_time_s), format_time(job.alone_step_s or 0)
            figures.append(f"{job.name}: {step} a step, {alone} alone.")
        notes += chart.notes[1:]  # the first is the job's layout
    return Chart(rows, chart.window, [*figures, *dict.fromkeys(notes)])
