"""`clustersim trace` and `clustersim diff`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.cli.common import json_text, note, picture, print_json, print_view
from simulator.cli.options import AsJson, Force, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress

if TYPE_CHECKING:
    from simulator.cli.destination import Destination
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


def trace(
    path: Traces,
    out: Out = None,
    what_if: WhatIf = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Read a real run's profiler trace: where its time goes."""
    with shown_progress() as progress:
        from simulator.measured.traces.run import read_run
        from simulator.studies.traces.outcome import measured_outcome
        from simulator.studies.traces.summary import trace_summary
        from simulator.studies.traces.what_if import trace_what_ifs
        from simulator.views.text.measured import trace_page

        folder = out and _claim(out, path, [], force)
        run = read_run(path, progress)
        progress("dividing up the time", None)
        summary = trace_summary(run)
        if what_if:
            summary["what_if"] = trace_what_ifs(run, progress)
        page = trace_page(summary)
        if folder:
            progress("drawing", None)
            _write(folder, summary, page, [measured_outcome(run)])
    _print(summary, page, as_json, out)


def diff(
    scenario: ScenarioName,
    path: Measured,
    overrides: OverridesOption = None,
    out: Out = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Say why a real run is slower than its simulation."""
    with shown_progress() as progress:
        from simulator.cli.destination import scenario_files
        from simulator.scenario.resolve.setup import prepare
        from simulator.studies.traces.diff.causes import diff_of, timelines_of
        from simulator.views.text.measured import diff_page

        setup = prepare(scenario, keys := parse_overrides(overrides))
        folder = out and _claim(out, path, scenario_files([scenario], keys), force)
        found = diff_of(setup, path, progress)
        page = diff_page(found.summary)
        if folder:
            progress("drawing", None)
            _write(folder, found.summary, page, timelines_of(found))
    _print(found.summary, page, as_json, out)


def _claim(out: Path, measured: Path, inputs: list[Path], force: bool) -> Destination:
    from simulator.cli.destination import BESIDE_A_REPORT, REPORT, claim
    from simulator.measured.traces.run import files_of

    return claim(out, REPORT, [*files_of(measured), *inputs], force, BESIDE_A_REPORT)


def _write(
    folder: Destination, summary: dict[str, Any], page: Page, outcomes: list[Outcome]
) -> None:
    from simulator.views.html.report import measured_report
    from simulator.views.plots.stacked import plot_stacked
    from simulator.views.plots.timeline import plot_timeline

    only = len(outcomes) == 1
    ax = plot_timeline(outcomes[0], None, (), None) if only else plot_stacked(outcomes, None)[0]
    report = measured_report(page, outcomes)
    folder.write(
        {"summary.json": json_text(summary), "report.html": report, "timeline.png": picture(ax)}
    )


def _print(summary: dict[str, Any], page: Page, as_json: bool, out: Path | None) -> None:
    from simulator.views.text.measured import page_view

    if as_json:
        print_json(summary)
        return
    print_view(page_view(page))
    if out is not None:
        note(f"\nWrote summary.json, report.html, timeline.png to {out}")
