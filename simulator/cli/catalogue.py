"""`clustersim list`, `show` and `schema`: what a scenario can say."""

from typing import Annotated

import typer

from simulator.cli.common import print_file, print_json, print_view
from simulator.cli.options import AsJson


def list_known(as_json: AsJson = False) -> None:
    """List the models, clusters, schedules and shipped scenarios."""
    from simulator.views.text.catalogue import catalogue, catalogue_view

    if as_json:
        print_json(catalogue())
    else:
        print_view(catalogue_view(catalogue()))


def show(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A shipped scenario.")],
) -> None:
    """Print a shipped scenario, to start your own from."""
    from simulator.scenario.read.files import read_text
    from simulator.scenario.read.source import find

    print_file(read_text(find(name)))


def schema() -> None:
    """Print the JSON Schema of scenario files."""
    from simulator.scenario.schema.sections import Scenario

    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print_json(dialect | Scenario.model_json_schema(by_alias=True))
