"""The `clustersim` command. To add a command, write its file and name it in `COMMANDS`.

So that `--help` is quick, a command imports what it needs inside its function.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Annotated

import typer

from simulator import forks
from simulator.cli.common import exiting_cleanly
from simulator.cli.signals import stopping_as_on_ctrl_c
from simulator.cli.streams import guard_standard_streams
from simulator.interpreter import with_roomy_stack
from simulator.version import VERSION

COMMANDS = {
    "run": "run.run",
    "explore": "explore.explore",
    "compare": "grids.compare",
    "sweep": "grids.sweep",
    "plan": "plan.plan",
    "goodput": "goodput.goodput",
    "collective": "network.collective",
    "topology": "network.topology",
    "record": "record.record",
    "trace": "measured.trace",
    "diff": "measured.diff",
    "validate": "accuracy.validate",
    "calibrate": "accuracy.calibrate",
    "export": "export.export",
    "import": "importing.import_file",
    "list": "catalogue.list_known",
    "show": "catalogue.show",
    "schema": "catalogue.schema",
}
_OBJECTS_BETWEEN_COLLECTIONS = 5_000_000
# Our matrices are too small for BLAS's threads, and pydantic would search all packages for plugins.
_QUICKER_START = {"OPENBLAS_NUM_THREADS": "1", "PYDANTIC_DISABLE_PLUGINS": "1"}


def app_of(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Make the command line with these commands."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_root)
    for name in names:
        module, function = COMMANDS[name].split(".")
        app.command(name)(getattr(import_module(f"{__name__}.{module}"), function))
    return app


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Simulate large-model training on a GPU cluster.

    Start with: clustersim run gpt3-175b --out out
    """
    if version:
        print(f"clustersim {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. It always exits: 0 for an answer, 2 for bad input, 130 for Ctrl-C."""
    command = next(iter(sys.argv[1:] if arguments is None else arguments), "")
    if arguments is None:  # the process is ours
        guard_standard_streams()
        forks.allow()
        # A replay's record lives to the end. Scanning it for garbage would add a third to the time.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
        if command != "record":  # whose script gets the user's own environment
            os.environ.update(_QUICKER_START | dict(os.environ))
    os.environ["MPLBACKEND"] = "agg"  # whatever the user's settings say, no command needs a display
    with stopping_as_on_ctrl_c() if arguments is None else nullcontext(), exiting_cleanly():
        app = app_of([command] if command in COMMANDS else COMMANDS)
        with_roomy_stack(lambda: app(args=arguments, prog_name="clustersim"))
