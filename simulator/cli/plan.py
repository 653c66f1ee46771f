"""`clustersim plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.cli.common import (
    AsJson,
    ScenarioName,
    Settings,
    json_text,
    note,
    print_json,
    print_view,
)
from simulator.cli.export import note_unsaid
from simulator.cli.grids import Workers
from simulator.cli.progress import shown_progress

if TYPE_CHECKING:
    from simulator.studies.plan.study import Plan

WINNER = "best.yaml"


def plan(
    scenario: ScenarioName,
    settings: Settings = None,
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
        float | None,
        typer.Option("--price", metavar="X", help="The price of a GPU-hour: adds the cost."),
    ] = None,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Search for the best layouts. Keys that the scenario sets stay fixed."""
    with shown_progress() as progress:
        from simulator.scenario.read.files import prepare_folder
        from simulator.scenario.read.source import parse_settings
        from simulator.studies.plan.rows import rows_of
        from simulator.studies.plan.study import planned

        if out is not None:
            prepare_folder(out)
        overrides = parse_settings(settings or ())
        found = planned(scenario, overrides, budget, top, tokens, price, workers, progress)
        progress("writing up", None)
        rows = rows_of(found)
        written = [] if out is None else _write(found, rows, out)

    if as_json:
        print_json(rows)
        for warning in found.warnings:
            note(str(warning))
        return
    from simulator.views.text.plan import plan_view

    search, warnings = found.search, list(map(str, found.warnings))
    fixed = list(search.tree.space.fixed)
    job = search.tree.space.plain.job
    print_view(plan_view(found.name, rows, len(search.found), fixed, warnings, job))
    if written:
        note(f"\nWrote {', '.join(written)} to {out}")
    elif found.best:
        note(f"\n--out DIR writes the best as a scenario, {WINNER}")


def _write(found: Plan, rows: list[dict[str, Any]], folder: Path) -> list[str]:
    from ruamel.yaml import YAML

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
    writer = YAML(typ="safe", pure=True)
    writer.width = 200
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    with written_whole(folder / WINNER) as partial, partial.open("w", encoding="utf-8") as file:
        writer.dump(found.winner, file)
    return [WINNER, *_write_launch(found.winner, folder), "plan.json", "plan.png"]


def _write_launch(winner: dict[str, Any], folder: Path) -> list[str]:
    from simulator.exporters.export import launch_of
    from simulator.exporters.registry import EXPORTERS
    from simulator.scenario.read.files import write_text
    from simulator.scenario.resolve.setup import prepare

    setup = prepare(winner)
    if (framework := setup.job.framework.name) not in EXPORTERS or not setup.job.model.has_shape:
        return []
    launch, name = launch_of(setup, framework), EXPORTERS[framework].file_name
    write_text(folder / name, launch.text)
    note_unsaid(launch)
    return [name]
