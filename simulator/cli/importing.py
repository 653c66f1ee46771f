"""`clustersim import`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from simulator.cli.common import note, print_file, print_json, print_view
from simulator.cli.options import AsJson, Force, OverridesOption, parse_overrides
from simulator.errors import escaped, refuse, refuse_file

if TYPE_CHECKING:
    from simulator.scenario.read.source import Overrides

Variables = Annotated[
    list[str] | None,
    typer.Option(
        "--var",
        metavar="NAME=VALUE",
        help="A variable that the script expects, or an argument as in 1=8. May be repeated.",
    ),
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="GRAPH", help="Save a cluster's graph (.graphml or .json)."),
]
Hosts = Annotated[
    str | None,
    typer.Option("--hosts", metavar="LIST", help="The cluster's hosts to keep, as in node[01-16]."),
]


def import_file(
    kind: Annotated[
        str,
        typer.Argument(
            metavar="trainer|megatron|torchtitan|deepspeed|cluster",
            help="What the file describes.",
        ),
    ],
    file: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="A script, flags or config; - for standard input. For a trainer, its config and"
            " any of accelerate's, DeepSpeed's and peft's. For a cluster, any of Slurm's"
            " topology and the output of ibnetdiscover and nvidia-smi topo -m.",
        ),
    ],
    overrides: OverridesOption = None,
    variables: Variables = None,
    out: Out = None,
    hosts: Hosts = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Print the scenario of a launch script or a config, or save a cluster's graph."""
    from simulator.importers import printing
    from simulator.importers.registry import IMPORTERS, MAX_BYTES, import_launch
    from simulator.importers.trainer.job import import_trainer
    from simulator.scenario.schema.fields import argument, choose

    kind = argument("import", lambda name: choose(name, ("trainer", *IMPORTERS, "cluster")), kind)
    keys = parse_overrides(overrides)
    if kind == "cluster":
        if variables:
            raise refuse("--var", "a cluster's files have no variables", "use --set KEY=VALUE")
        _import_cluster(file, keys, hosts, out, force, as_json)
        return
    if out or hosts:
        fix = "redirect the scenario with > FILE" if out else "remove it"
        raise refuse("--out" if out else "--hosts", "is only for import cluster", fix)
    if kind == "trainer":
        imported = import_trainer([_text(each) for each in file], keys, _variables(variables or []))
    elif len(file) > 1:
        raise refuse("import", f"{kind} takes one file", "put a command line in quotes")
    else:
        text = _text(file[0], MAX_BYTES.get(kind))
        imported = import_launch(kind, *text, keys, _variables(variables or []))

    if as_json:
        print_json(printing.document(imported))
        return
    print_file(printing.yaml_text(imported))
    for setting in imported.not_modelled:
        note(f"warning: not modelled: {escaped(setting)}")
    if imported.gaps:
        note(f"Still to fill in, with --set KEY=VALUE: {', '.join(imported.gaps)}")
    elif imported.problems or imported.unresolved:
        note("Read the notes at the top of the scenario before running it.")


def _import_cluster(
    files: list[str],
    overrides: "Overrides",
    hosts: str | None,
    out: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    from simulator.cli.destination import claim_file
    from simulator.importers.cluster.importer import MAX_FILE_BYTES, import_cluster
    from simulator.scenario.read.graph_files import write_graph
    from simulator.scenario.resolve.clusters import hardware_of
    from simulator.views.text.imported_cluster import imported_cluster_view

    if out and out.suffix.lower() not in (".graphml", ".json"):
        fix = "end its name in .graphml or .json"
        raise refuse_file(out, "is not a kind of file that is written", fix)
    write = out and claim_file(out, files, force)
    imported = import_cluster([_text(file, MAX_FILE_BYTES) for file in files], overrides, hosts)
    network = hardware_of(imported.graph).network()  # checked as `run` will check it
    if write:
        write(lambda path: write_graph(imported.graph, path))
    if as_json:
        print_json(imported.summary())
        return
    print_view(imported_cluster_view(imported.summary(), network))
    note(f"\nWrote {out}" if out else "\nTo save the graph, add --out cluster.graphml")


def _text(file: str, limit_bytes: int | None = None) -> tuple[str, str]:
    """The text, and its name in messages."""
    from simulator.scenario.read.files import MAX_SCENARIO_BYTES, decoded, read_text

    limit_bytes = limit_bytes or MAX_SCENARIO_BYTES
    if file == "-":
        try:
            raw = sys.stdin.buffer.read(limit_bytes + 1)
        except OSError as error:
            cause = f"cannot be read ({(error.strerror or str(error)).lower()})"
            raise refuse("stdin", cause, "pipe the text in, or give a file's path") from None
        return decoded(raw, "stdin", limit_bytes), "stdin"
    if " --" in file and not os.path.exists(file):
        return decoded(os.fsencode(file), "command line"), "command line"
    return read_text(Path(file), limit_bytes), file


def _variables(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise refuse("--var", f"{pair!r} is not NAME=VALUE", "write it like NNODES=4")
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs)}
