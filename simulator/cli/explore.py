"""`clustersim explore`."""

import gc
import sys
from threading import Thread
from typing import Annotated

import typer

from simulator.cli.common import note, print_json
from simulator.cli.options import AsJson, OverridesOption, parse_overrides

Subject = Annotated[
    str | None,
    typer.Argument(
        metavar="[SCENARIO]",
        help="A scenario, or a lesson: bubbles, buckets, zero, tensor, experts, faults or tail.",
    ),
]
Port = Annotated[
    int | None,
    typer.Option("--port", metavar="N", help="The port. By default 8765, or any that is free."),
]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Only print the address.")]

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def explore(
    scenario: Subject = None,
    overrides: OverridesOption = None,
    port: Port = None,
    no_browser: NoBrowser = False,
    as_json: AsJson = False,
) -> None:
    """Open the playground: move a slider, and watch the step change."""
    import webbrowser

    from simulator.playground.answers import offered
    from simulator.playground.server import listening

    lessons, first = offered(scenario, parse_overrides(overrides))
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
