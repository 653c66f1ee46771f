"""The arguments and options that several commands take."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from simulator.errors import refuse
from simulator.units import shown

if TYPE_CHECKING:
    from simulator.scenario.read.source import Overrides

ScenarioName = Annotated[
    str,
    typer.Argument(metavar="SCENARIO", help="A YAML or JSON file, or a shipped scenario's name."),
]
OverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a key, as in parallel.tp=8. May be repeated."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Force = Annotated[
    bool, typer.Option("--force", help="Let --out replace files that clustersim did not write.")
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Write report.html, plots and data to this folder."),
]


def parse_overrides(arguments: Iterable[str] | None, gpus: int | None = None) -> "Overrides":
    """Parse the `KEY=VALUE` arguments of `--set`, whose values are YAML, and any `--gpus`."""
    from simulator.scenario.read import yaml_text
    from simulator.scenario.read.files import as_unicode

    overrides: Overrides = {} if gpus is None else {"cluster.gpus": gpus}
    for argument in arguments or ():
        key, equals, text = as_unicode(argument).partition("=")
        if not equals or not key.strip():
            raise refuse("", f"{shown(argument)} is not KEY=VALUE", "write it like parallel.tp=8")
        overrides[key] = yaml_text.parse(text, f"--set {key}")[0]
    return overrides
