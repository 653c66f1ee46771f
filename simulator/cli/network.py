"""`clustersim collective` and `clustersim topology`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from simulator.cli.common import note, picture, print_json, print_view, warn
from simulator.cli.options import AsJson, Force, OverridesOption, parse_overrides
from simulator.cli.progress import shown_progress
from simulator.errors import Problem, refuse, refuse_file

SWEEP_BYTES = [2**power for power in range(10, 35, 2)]

Kind = Annotated[
    str,
    typer.Argument(
        metavar="KIND",
        help="all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce or send_recv.",
    ),
]
Cluster = Annotated[
    str, typer.Option("--cluster", metavar="PRESET", help="A preset, or a graph file.")
]
Gpus = Annotated[
    int | None, typer.Option("--gpus", metavar="N", help="The cluster's size. A graph has its own.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="S",
        help="The whole buffer, as in 25MB or 8G; may be repeated. By default 1KiB to 16GiB.",
    ),
]
PerNode = Annotated[
    int | None,
    typer.Option("--ranks-per-node", metavar="K", help="Use only the first K GPUs of each node."),
]
Algorithm = Annotated[
    str | None,
    typer.Option(
        "--algorithm",
        metavar="A",
        help="ring, tree, in-switch, pat or hierarchical. By default the quickest, as in NCCL.",
    ),
]
ClusterOverridesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change the seed or a cluster key, as in cluster.fabric.routing=ecmp.",
    ),
]
MeasuredFile = Annotated[
    Path | None,
    typer.Option(
        "--measured",
        metavar="FILE",
        help="Output of nccl-tests to set beside the prediction. It gives the sizes and the GPUs.",
    ),
]
Subject = Annotated[
    str,
    typer.Argument(metavar="SCENARIO", help="A scenario's file or name, a preset or a graph file."),
]
OutFile = Annotated[
    Path | None,
    typer.Option(
        "--out", metavar="FILE", help="Draw it (.png), or save its graph (.graphml or .json)."
    ),
]


def collective(
    kind: Kind,
    cluster: Cluster,
    gpus: Gpus = None,
    sizes: Sizes = None,
    per_node: PerNode = None,
    algorithm: Algorithm = None,
    measured: MeasuredFile = None,
    overrides: ClusterOverridesOption = None,
    as_json: AsJson = False,
) -> None:
    """Time a collective on an empty cluster, as nccl-tests would."""
    if measured:
        if sizes or per_node is not None:
            option = "--size" if sizes else "--ranks-per-node"
            raise refuse(option, "is given by the file of --measured", "leave it out")
        _beside_measured(kind, cluster, gpus, algorithm, measured, overrides, as_json)
        return
    with shown_progress() as progress:
        from simulator.scenario.resolve.clusters import cluster_overrides, hardware_of
        from simulator.simulation.collectives import first_of_each_node, time_collective

        warnings: list[Problem] = []
        sized = cluster_overrides(parse_overrides(overrides, gpus))
        hardware = hardware_of(cluster, sized, warnings)
        ranks = None if per_node is None else first_of_each_node(hardware, per_node)
        timings = []
        for number, size in enumerate(sweep := sizes or SWEEP_BYTES):
            progress("timing", number / len(sweep))
            timings.append(time_collective(kind, size, hardware, ranks, algorithm))

    if as_json:
        print_json([asdict(timing) for timing in timings])
    else:
        from simulator.views.text.network import timings_view

        print_view(timings_view(timings, cluster))
    warn(warnings)


def _beside_measured(
    kind: str,
    cluster: str,
    gpus: int | None,
    algorithm: str | None,
    path: Path,
    overrides: list[str] | None,
    as_json: bool,
) -> None:
    with shown_progress() as progress:
        from simulator.scenario.resolve.clusters import cluster_overrides, hardware_of
        from simulator.scenario.resolve.hardware import Hardware
        from simulator.studies.accuracy import measured_collectives as measured
        from simulator.views.text.network import measured_view

        keys = cluster_overrides(parse_overrides(overrides, gpus))
        warnings: list[Problem] = []
        is_graph = Path(cluster).is_file() or "." in cluster
        is_sized = is_graph or "cluster.gpus" in keys

        def sized(count: int) -> Hardware:
            return hardware_of(cluster, keys | {"cluster.gpus": count}, warnings)

        hardware = hardware_of(cluster, keys, warnings) if is_sized else sized(1)
        tables = []
        for name, test in measured.tests_of(kind, path, warnings):
            placed = measured.place(name, test, hardware, None if is_sized else sized, path)
            if problem := measured.check_hardware(placed, path, warnings):
                warnings.append(problem)
            tables.append(measured.compared(placed, algorithm, progress))

    if as_json:
        print_json([row for rows in tables for row in rows])
    else:
        for rows in tables:
            print_view(measured_view(rows, cluster, measured.SHORT_BEYOND))
    warn(dict.fromkeys(warnings))


def topology(
    scenario: Subject,
    gpus: Gpus = None,
    overrides: OverridesOption = None,
    out: OutFile = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Count a cluster's parts, power and cost, draw its network, or save it to edit."""
    with shown_progress() as progress:
        from simulator.cli.destination import claim_file, scenario_files
        from simulator.scenario.resolve.clusters import hardware_in
        from simulator.studies.parts import bill_of
        from simulator.views.text.network import bill_view, network_counts, network_view

        if out and out.suffix.lower() not in (".png", ".graphml", ".json"):
            fix = "end its name in .png, .graphml or .json"
            raise refuse_file(out, "is not a kind of file that is written", fix)
        warnings: list[Problem] = []
        hardware = hardware_in(scenario, keys := parse_overrides(overrides, gpus), warnings)
        write = out and claim_file(out, scenario_files([scenario], keys), force)
        progress("building the network", None)
        network = hardware.network(hosts=True)
        bill = bill_of(hardware, network)
        if out and write:
            progress(f"writing {out.name}", None)
            if out.suffix.lower() == ".png":
                from simulator.views.plots.topology import plot_topology

                write(picture(plot_topology(network, None)))
            else:
                from simulator.scenario.read.graph_files import write_graph

                write(lambda path: write_graph(hardware.portable_graph(), path))

    if as_json:
        print_json(network_counts(network) | bill)
    else:
        print_view(network_view(network))
        print_view(bill_view(bill))
    warn(warnings)
    if out and not as_json:
        note(f"\nWrote {out}")
