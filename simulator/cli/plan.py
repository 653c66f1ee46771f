"""`clustersim plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.cli.common import json_text, note, picture, print_json, print_view
from simulator.cli.export import note_unsaid
from simulator.cli.grids import Workers
from simulator.cli.options import AsJson, Force, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress

if TYPE_CHECKING:
    from simulator.cli.destination import Contents, Destination
    from simulator.scenario.read.source import Source
    from simulator.studies.plan.study import Plan, Request
    from simulator.studies.variants import Grid

WINNER = "best.yaml"
_WRITING_S = 1.5  # about what --out takes, mostly to draw the picture
_OTHER_MODEL = """No launch was written, as it would train another model.
  fix: add what is listed above to {to}'s model code, and take the other settings from
    clustersim export {winner} --to {to}
  or plan for a framework that has this model, as with --set training.framework=transformers"""


def plan(
    scenario: ScenarioName,
    overrides: OverridesOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="Write best.yaml, its launch, plan.json and plan.png here."
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            "--budget", metavar="TIME", help="How long to search (45s; 4min beyond 1,024 GPUs)."
        ),
    ] = None,
    top: Annotated[int, typer.Option("--top", metavar="N", help="How many layouts to list.")] = 5,
    tokens: Annotated[
        str | None,
        typer.Option("--tokens", metavar="N", help="Tokens to train on, as in 15T: adds the days."),
    ] = None,
    price: Annotated[
        str | None,
        typer.Option(
            "--price",
            metavar="X",
            help="The price of a GPU-hour: adds the cost. With --vary, X,Y is one for each.",
        ),
    ] = None,
    any_layout: Annotated[
        bool,
        typer.Option(
            "--any-layout", help="Also search what the framework cannot run, and say what it gains."
        ),
    ] = False,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            "--vary",
            metavar="KEY=A,B",
            help="Plan for each value, as in cluster.preset=dgx-h100,dgx-b200, under failures.",
        ),
    ] = None,
    workers: Workers = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Search for the best layouts. Keys that the scenario sets stay fixed."""
    from simulator.cli.destination import scenario_files
    from simulator.scenario.read.source import load
    from simulator.studies.plan.costs import prices_of
    from simulator.studies.plan.study import Request
    from simulator.studies.variants import parse_vary

    source = load(scenario, keys := parse_overrides(overrides))
    folder = _claim(out, bool(vary), scenario_files([scenario], keys), force) if out else None
    request = Request(budget, top, tokens, None, workers, any_layout)
    request = request._replace(writing_s=_WRITING_S * (out is not None))
    if vary:
        interrupted = _plan_each(source, parse_vary(vary), request, price, folder, as_json)
    else:
        request = request._replace(price=prices_of(price, 1)[0])
        interrupted = _plan_one(source, request, folder, as_json)
    if interrupted:
        raise KeyboardInterrupt  # for the exit status


def _claim(out: Path, is_varied: bool, inputs: list[Path], force: bool) -> Destination:
    from simulator.cli.destination import claim
    from simulator.exporters.registry import EXPORTERS

    one = ["plan.json", "plan.png", WINNER, *(each.file_name for each in EXPORTERS.values())]
    rows = [each.name for each in out.glob("*") if each.name.isdecimal()]
    each_row = [f"{row}/{name}" for row in rows for name in one]
    names, others = (["plan.json", *each_row], one) if is_varied else (one, each_row)
    return claim(out, names, inputs, force, others)


def _plan_one(source: Source, request: Request, out: Destination | None, as_json: bool) -> bool:
    """Returns whether Ctrl-C ended the search."""
    from simulator.studies.plan.rows import layout_of, rows_of
    from simulator.studies.plan.study import planned
    from simulator.views.text.plan import layout_words, plan_view

    with shown_progress() as progress:
        found = planned(source, request, progress)
        progress("writing up", None)
        rows = rows_of(found)
        written = [] if out is None else out.write(_files(found, rows, out.folder))

    if as_json:
        print_json(rows)
        for warning in found.warnings:
            note(str(warning))
        return found.interrupted
    space, warnings = found.search.tree.space, list(map(str, found.warnings))
    runnable = layout_words(layout_of(found, found.runnable)) if found.runnable else ""
    limit = runnable if space.any_layout else None
    print_view(plan_view(found.name, rows, list(space.fixed), warnings, space.plain.job, limit))
    if out:
        note(f"\nWrote {', '.join(written)} to {out.folder}")
    elif found.best:
        note(f"\n--out DIR writes the best as a scenario, {WINNER}")
    return found.interrupted


def _plan_each(
    source: Source,
    grid: Grid,
    request: Request,
    price: str | None,
    out: Destination | None,
    as_json: bool,
) -> bool:
    """Returns whether Ctrl-C ended the search."""
    from simulator.studies.plan.buying import planned_for_each
    from simulator.studies.plan.rows import best_row
    from simulator.views.text.buying import buying_view

    with shown_progress() as progress:
        name, choices, interrupted = planned_for_each(source, grid, request, price, progress)
        rows = [choice.row for choice in choices]
        if out is not None:
            progress("writing up", None)
            files: dict[str, Contents] = {"plan.json": json_text(rows)}
            for number, (found, _) in enumerate(choices, 1):
                if found:
                    own = _files(found, [best_row(found)], out.folder / str(number))
                    files |= {f"{number}/{name}": contents for name, contents in own.items()}
            out.write(files)

    warnings = [f"{x.row['name']}: {each}" for x in choices if x.plan for each in x.plan.warnings]
    if as_json:
        print_json(rows)
        for warning in warnings:
            note(warning)
        return interrupted
    print_view(buying_view(name, rows, warnings))
    if out is not None:
        others = f"each row's {WINNER} to a folder with its number"
        note(f"\nWrote plan.json to {out.folder}, and {others}")
    return interrupted


def _files(found: Plan, rows: list[dict[str, Any]], folder: Path) -> dict[str, Contents]:
    from simulator.scenario.read import yaml_text
    from simulator.views.plots.plan import plot_plan

    files: dict[str, Contents] = {}
    if found.winner:
        files = {WINNER: yaml_text.dump(found.winner, width=200), **_launch(found.winner, folder)}
    return files | {"plan.json": json_text(rows), "plan.png": picture(plot_plan(found.name, rows))}


def _launch(winner: dict[str, Any], folder: Path) -> dict[str, str]:
    from simulator.exporters.export import can_launch, launch_of
    from simulator.exporters.registry import EXPORTERS, exporter_of
    from simulator.scenario.resolve.setup import prepare

    setup = prepare(winner)
    framework = exporter_of(setup.job.framework)
    if not (framework and setup.job.model.has_shape and can_launch(setup.job, framework)):
        return {}
    launch, name = launch_of(setup, framework), EXPORTERS[framework].file_name
    note_unsaid(launch)
    if any(each.key.startswith("model") for each in launch.unsaid):
        note(_OTHER_MODEL.format(to=framework, winner=folder / WINNER))
        return {}
    return {name: launch.text}
