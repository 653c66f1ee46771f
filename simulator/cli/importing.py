"""`clustersim import`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from simulator.cli.common import AsJson, Settings, note, print_json
from simulator.errors import refuse

Variables = Annotated[
    list[str] | None,
    typer.Option(
        "--var",
        metavar="NAME=VALUE",
        help="A variable that the script expects, or an argument as in 1=8. May be repeated.",
    ),
]


def import_file(
    kind: Annotated[
        str, typer.Argument(metavar="megatron|deepspeed", help="The file's framework.")
    ],
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A script, flags or config; - for standard input."),
    ],
    settings: Settings = None,
    variables: Variables = None,
    as_json: AsJson = False,
) -> None:
    """Print the scenario of a Megatron launch script or a DeepSpeed config."""
    from simulator.importers import printing
    from simulator.importers.deepspeed.config import import_deepspeed
    from simulator.importers.megatron.launch import import_megatron
    from simulator.scenario.read.files import as_unicode
    from simulator.scenario.read.source import parse_settings
    from simulator.scenario.schema.fields import argument, choose

    kind = argument("import", lambda name: choose(name, ("megatron", "deepspeed")), kind)
    overrides = parse_settings(settings or ())
    if kind == "deepspeed":
        if variables:
            raise refuse("--var", "a DeepSpeed config has no variables", "use --set KEY=VALUE")
        imported = import_deepspeed(*_text(file), overrides)
    else:
        imported = import_megatron(*_text(file), overrides, _variables(variables or []))

    if as_json:
        print_json(printing.document(imported))
        return
    # It is usually redirected to a file, which should be UTF-8 whatever the locale is.
    sys.stdout.buffer.write(as_unicode(printing.yaml_text(imported)).encode("utf-8"))
    if imported.gaps:
        note(f"Still to fill in, with --set KEY=VALUE: {', '.join(imported.gaps)}")
    elif imported.problems or imported.unresolved:
        note("Read the notes at the top of the scenario before running it.")


def _text(file: str) -> tuple[str, str]:
    """The text, and its name in messages."""
    from simulator.scenario.read.files import MAX_SCENARIO_BYTES, decoded, read_text

    if file == "-":
        try:
            raw = sys.stdin.buffer.read(MAX_SCENARIO_BYTES + 1)
        except OSError as error:
            cause = f"cannot be read ({(error.strerror or str(error)).lower()})"
            raise refuse("stdin", cause, "pipe the text in, or give a file's path") from None
        return decoded(raw, "stdin"), "stdin"
    if " --" in file and not os.path.exists(file):
        return decoded(os.fsencode(file), "command line"), "command line"
    return read_text(Path(file)), file


def _variables(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise refuse("--var", f"{pair!r} is not NAME=VALUE", "write it like NNODES=4")
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
