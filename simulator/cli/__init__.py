"""The `clustersim` command. To add a command, write its file and name it in `COMMANDS`.

So that `--help` is quick, a command imports what it needs inside its function.
"""

import atexit
import gc
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Annotated

import typer

from simulator.cli import (
    accuracy,
    catalogue,
    explore,
    export,
    goodput,
    grids,
    importing,
    measured,
    network,
    plan,
    record,
    run,
)
from simulator.cli.common import exiting_cleanly
from simulator.cli.signals import stopping_as_on_ctrl_c
from simulator.cli.streams import guard_standard_streams
from simulator.version import VERSION

COMMANDS: Mapping[str, Callable[..., None]] = {
    "run": run.run,
    "explore": explore.explore,
    "compare": grids.compare,
    "sweep": grids.sweep,
    "plan": plan.plan,
    "goodput": goodput.goodput,
    "collective": network.collective,
    "topology": network.topology,
    "record": record.record,
    "trace": measured.trace,
    "diff": measured.diff,
    "validate": accuracy.validate,
    "calibrate": accuracy.calibrate,
    "export": export.export,
    "import": importing.import_file,
    "list": catalogue.list_known,
    "show": catalogue.show,
    "schema": catalogue.schema,
}
_OBJECTS_BETWEEN_COLLECTIONS = 5_000_000

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in COMMANDS.items():
    app.command(_name)(_command)


@app.callback(invoke_without_command=True)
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
    if arguments is None:  # the process is ours
        guard_standard_streams()
        # A replay's record lives to the end. Scanning it for garbage would add a third to the time.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    os.environ["MPLBACKEND"] = "agg"  # whatever the user's settings say, no command needs a display
    with stopping_as_on_ctrl_c() if arguments is None else nullcontext(), exiting_cleanly():
        app(args=arguments, prog_name="clustersim")
