"""`clustersim plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.cli.common import json_text, note, print_json, print_view
from simulator.cli.export import note_unsaid
from simulator.cli.grids import Workers
from simulator.cli.options import AsJson, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress

if TYPE_CHECKING:
    from simulator.scenario.read.source import Source
    from simulator.studies.plan.study import Plan, Request
    from simulator.studies.variants import Grid

WINNER = "best.yaml"
_WRITING_S = 1.5  # about what --out takes, mostly to draw the picture
_OTHER_MODEL = """No launch was written, as it would train another model{stale}.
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
    as_json: AsJson = False,
) -> None:
    """Search for the best layouts. Keys that the scenario sets stay fixed."""
    from simulator.scenario.read.files import prepare_folder
    from simulator.scenario.read.source import load
    from simulator.studies.plan.costs import prices_of
    from simulator.studies.plan.study import Request
    from simulator.studies.variants import parse_vary

    if out is not None:
        prepare_folder(out)
    source = load(scenario, parse_overrides(overrides))
    request = Request(budget, top, tokens, None, workers, any_layout)
    request = request._replace(writing_s=_WRITING_S * (out is not None))
    if vary:
        interrupted = _plan_each(source, parse_vary(vary), request, price, out, as_json)
    else:
        request = request._replace(price=prices_of(price, 1)[0])
        interrupted = _plan_one(source, request, out, as_json)
    if interrupted:
        raise KeyboardInterrupt  # for the exit status


def _plan_one(source: Source, request: Request, out: Path | None, as_json: bool) -> bool:
    """Returns whether Ctrl-C ended the search."""
    from simulator.studies.plan.rows import layout_of, rows_of
    from simulator.studies.plan.study import planned
    from simulator.views.text.plan import layout_words, plan_view

    with shown_progress() as progress:
        found = planned(source, request, progress)
        progress("writing up", None)
        rows = rows_of(found)
        written = [] if out is None else _write(found, rows, out)

    if as_json:
        print_json(rows)
        for warning in found.warnings:
            note(str(warning))
        return found.interrupted
    space, warnings = found.search.tree.space, list(map(str, found.warnings))
    runnable = layout_words(layout_of(found, found.runnable)) if found.runnable else ""
    limit = runnable if space.any_layout else None
    print_view(plan_view(found.name, rows, list(space.fixed), warnings, space.plain.job, limit))
    if written:
        note(f"\nWrote {', '.join(written)} to {out}")
    elif found.best:
        note(f"\n--out DIR writes the best as a scenario, {WINNER}")
    return found.interrupted


def _plan_each(
    source: Source, grid: Grid, request: Request, price: str | None, out: Path | None, as_json: bool
) -> bool:
    """Returns whether Ctrl-C ended the search."""
    from simulator.scenario.read.files import prepare_folder, write_text
    from simulator.studies.plan.buying import planned_for_each
    from simulator.studies.plan.rows import best_row
    from simulator.views.text.buying import buying_view

    with shown_progress() as progress:
        name, choices, interrupted = planned_for_each(source, grid, request, price, progress)
        rows = [choice.row for choice in choices]
        if out is not None:
            progress("writing up", None)
            write_text(out / "plan.json", json_text(rows))
            for number, (found, _) in enumerate(choices, 1):
                if found:
                    prepare_folder(out / str(number))
                    _write(found, [best_row(found)], out / str(number))
                elif (out / str(number)).exists():
                    note(f"{out / str(number)} is not of this plan, in which that row has none")

    warnings = [f"{x.row['name']}: {each}" for x in choices if x.plan for each in x.plan.warnings]
    if as_json:
        print_json(rows)
        for warning in warnings:
            note(warning)
        return interrupted
    print_view(buying_view(name, rows, warnings))
    if out is not None:
        note(f"\nWrote plan.json to {out}, and each row's {WINNER} to a folder with its number")
    return interrupted


def _write(found: Plan, rows: list[dict[str, Any]], folder: Path) -> list[str]:
    from simulator.scenario.read import yaml_text
    from simulator.scenario.read.files import write_text, written_whole
    from simulator.views.plots.plan import plot_plan
    from simulator.views.plots.style import save

    write_text(folder / "plan.json", json_text(rows))
    with written_whole(folder / "plan.png") as partial:
        save(plot_plan(found.name, rows), partial)
    if not found.winner:
        if (folder / WINNER).is_file():
            note(f"{folder / WINNER} is not of this plan, in which nothing fits")
        return ["plan.json", "plan.png"]
    write_text(folder / WINNER, yaml_text.dump(found.winner, width=200))
    return [WINNER, *_write_launch(found.winner, folder), "plan.json", "plan.png"]


def _write_launch(winner: dict[str, Any], folder: Path) -> list[str]:
    from simulator.exporters.export import launch_of
    from simulator.exporters.registry import EXPORTERS, exporter_of
    from simulator.scenario.read.files import write_text
    from simulator.scenario.resolve.setup import prepare

    setup = prepare(winner)
    if not (framework := exporter_of(setup.job.framework)) or not setup.job.model.has_shape:
        return []
    launch, name = launch_of(setup, framework), EXPORTERS[framework].file_name
    note_unsaid(launch)
    if any(each.key.startswith("model") for each in launch.unsaid):
        stale = f"; {folder / name} is not of this plan" * (folder / name).exists()
        note(_OTHER_MODEL.format(stale=stale, to=framework, winner=folder / WINNER))
        return []
    write_text(folder / name, launch.text)
    return [name]
