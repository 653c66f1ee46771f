"""`clustersim explore`."""

import gc
import sys
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Annotated

import typer

from simulator.cli.common import note, print_json
from simulator.cli.grids import Vary, Workers
from simulator.cli.options import AsJson, Force, OverridesOption, parse_overrides
from simulator.cli.progress import shown_progress
from simulator.errors import refuse
from simulator.units import format_bytes

if TYPE_CHECKING:
    from simulator.playground.answers import Lessons

Subject = Annotated[
    str | None,
    typer.Argument(
        metavar="[SCENARIO]",
        help="A scenario, or a lesson to open on, such as bubbles or zero.",
    ),
]
Port = Annotated[
    int | None,
    typer.Option("--port", metavar="N", help="The port. By default 8765, or any that is free."),
]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Only print the address.")]
Only = Annotated[bool, typer.Option("--only", help="Leave out the other lessons.")]
Site = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Write the lessons here as a static site."),
]

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def explore(
    scenario: Subject = None,
    overrides: OverridesOption = None,
    port: Port = None,
    no_browser: NoBrowser = False,
    vary: Vary = None,
    only: Only = False,
    out: Site = None,
    workers: Workers = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Open the playground: move a slider, and watch the step change."""
    from simulator.cli.destination import scenario_files
    from simulator.playground.answers import offered
    from simulator.studies.variants import parse_vary

    if out is not None and port is not None:
        raise refuse("--port", "a static site has no server", "leave out --port or --out")
    if out is None and (workers is not None or force):
        raise refuse("--force" if force else "--workers", "is for a static site", "add --out DIR")
    if only and scenario is None:
        raise refuse("--only", "needs a lesson or a scenario", "name one: explore bubbles --only")
    keys = parse_overrides(overrides)
    lessons, first = offered(scenario, keys, parse_vary(vary or ()))
    if only:
        lessons = {first: lessons[first]}
    if out is None:
        _serve(lessons, first, port, no_browser, as_json)
    else:
        inputs = scenario_files([scenario] if scenario else [], keys)
        _write_site(lessons, first, out, inputs, workers, force, as_json)


def _write_site(
    lessons: "Lessons",
    first: str,
    out: Path,
    inputs: list[Path],
    workers: int | None,
    force: bool,
    as_json: bool,
) -> None:
    from simulator.cli.destination import claim
    from simulator.playground import site
    from simulator.studies.workers import check_workers
    from simulator.views.words import counted

    check_workers(workers)
    settings = site.settings_of(lessons)
    folder = claim(out, site.NAMES, inputs, force)
    with shown_progress() as progress:
        files = site.page_files(lessons, first) | site.answer_files(settings, workers, progress)
        progress("writing the files", None)
        folder.write(files)
    url, size = (
        (out / "index.html").resolve().as_uri(),
        sum(len(x.encode()) for x in files.values()),
    )
    if as_json:
        print_json({"url": url, "lessons": list(lessons), "settings": len(settings), "bytes": size})
    else:
        written = f"{counted(len(lessons), 'lesson')} with {counted(len(settings), 'setting')}"
        print(f"Wrote {written} ({format_bytes(size)}).")
        print(f"Open {url}, or put the whole folder on any web host.")


def _serve(
    lessons: "Lessons", first: str, port: int | None, no_browser: bool, as_json: bool
) -> None:
    import webbrowser

    from simulator.playground.server import listening

    with listening(lessons, first, port) as server:
        try:
            if as_json:
                print_json({"url": server.url, "port": server.port, "lessons": list(lessons)})
            else:
                print(f"The playground is at {server.url}\nPress Ctrl-C to stop it.")
            sys.stdout.flush()
            if not no_browser:  # on a thread, because a browser in the terminal does not return
                Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
            # Unlike other commands, this one must free each run. It need not scan the imports.
            gc.freeze()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 1, 1)
            server.serve_forever()
        except KeyboardInterrupt:
            note("\nThe playground has stopped.")
            raise
