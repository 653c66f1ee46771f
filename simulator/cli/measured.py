"""`clustersim trace` and `clustersim diff`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.cli.common import json_text, note, print_json, print_view, write_plot
from simulator.cli.options import AsJson, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress

if TYPE_CHECKING:
    from simulator.outcome.outcome import Outcome
    from simulator.views.text.measured import Page

Traces = Annotated[
    Path,
    typer.Argument(metavar="PATH", help="A PyTorch profiler trace, or a folder with one a rank."),
]
Measured = Annotated[
    Path, typer.Argument(metavar="PATH", help="A trace, a folder of traces, or a training log.")
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Write report.html, timeline.png and summary.json."),
]
WhatIf = Annotated[
    bool,
    typer.Option(
        "--what-if", help="Replay without host delays or a late rank, and with faster parts."
    ),
]


def trace(path: Traces, out: Out = None, what_if: WhatIf = False, as_json: AsJson = False) -> None:
    """Read a real run's profiler trace: where its time goes."""
    with shown_progress() as progress:
        from simulator.measured.traces.run import read_run
        from simulator.scenario.read.files import prepare_folder
        from simulator.studies.traces.outcome import measured_outcome
        from simulator.studies.traces.summary import trace_summary
        from simulator.studies.traces.what_if import trace_what_ifs
        from simulator.views.text.measured import trace_page

        prepare_folder(out)
        run = read_run(path, progress)
        progress("dividing up the time", None)
        summary = trace_summary(run)
        if what_if:
            summary["what_if"] = trace_what_ifs(run, progress)
        page = trace_page(summary)
        if out is not None:
            progress("drawing", None)
            _write(out, summary, page, [measured_outcome(run)])
    _print(summary, page, as_json, out)


def diff(
    scenario: ScenarioName,
    path: Measured,
    overrides: OverridesOption = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Say why a real run is slower than its simulation."""
    with shown_progress() as progress:
        from simulator.scenario.read.files import prepare_folder
        from simulator.scenario.resolve.setup import prepare
        from simulator.studies.traces.diff.causes import diff_of, timelines_of
        from simulator.views.text.measured import diff_page

        setup = prepare(scenario, parse_overrides(overrides))
        prepare_folder(out)
        found = diff_of(setup, path, progress)
        page = diff_page(found.summary)
        if out is not None:
            progress("drawing", None)
            _write(out, found.summary, page, timelines_of(found))
    _print(found.summary, page, as_json, out)


def _write(folder: Path, summary: dict[str, Any], page: Page, outcomes: list[Outcome]) -> None:
    from simulator.scenario.read.files import write_text
    from simulator.views.html.report import measured_report
    from simulator.views.plots.stacked import plot_stacked
    from simulator.views.plots.timeline import plot_timeline

    write_text(folder / "summary.json", json_text(summary))
    write_text(folder / "report.html", measured_report(page, outcomes))
    only = len(outcomes) == 1
    ax = plot_timeline(outcomes[0], None, (), None) if only else plot_stacked(outcomes, None)[0]
    write_plot(folder / "timeline.png", ax)


def _print(summary: dict[str, Any], page: Page, as_json: bool, out: Path | None) -> None:
    from simulator.views.text.measured import page_view

    if as_json:
        print_json(summary)
        return
    print_view(page_view(page))
    if out is not None:
        note(f"\nWrote summary.json, report.html, timeline.png to {out}")
