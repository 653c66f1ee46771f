"""`clustersim record`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from simulator.cli.common import note, print_json
from simulator.cli.options import AsJson, Force


def record(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- SCRIPT [ARGS]...", help="What each rank runs under torchrun."),
    ],
    gpus: Annotated[int, typer.Option(min=1, max=2**20, metavar="N", help="The job's GPUs.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the recording.")],
    rank: Annotated[int, typer.Option(min=0, metavar="R", help="The rank to play.")] = 0,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module.")] = False,
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The Python that has PyTorch, if it is not this one."),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=3, metavar="N", help="Steps to run. The last is recorded.")
    ] = 6,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Run a PyTorch script on one GPU as one rank of many, and record a step."""
    from simulator.cli.destination import claim_file
    from simulator.errors import escaped
    from simulator.recorder import launch, stored
    from simulator.units import format_bytes, format_time

    if command[0] == "-m" and command[1:]:
        module, command = True, command[1:]
    write = claim_file(out, command[:1], force)
    recording = launch.record(
        launch.Launch(command, module, python or sys.executable, gpus, rank, steps)
    )
    write(stored.packed(recording))
    facts = recording["clustersim"]
    if as_json:
        print_json(facts)
    else:
        calls = sum(
            event["cat"] == "user_annotation" and event["name"].startswith("standin {")
            for event in recording["traceEvents"]
        )
        print(f"Wrote {escaped(str(out))}: rank {rank} of {gpus}, on {facts['device']}")
        print(f"  step without traffic  {format_time(facts['step_s'])}")
        print(f"  collectives           {calls:,}")
        if facts["peak_allocated_bytes"]:
            print(f"  peak memory           {format_bytes(facts['peak_allocated_bytes'])}")
    if stored.has_sends(recording["traceEvents"]):
        note(
            "warning: the job has sends and receives, as a pipeline or ring attention has, so `run`"
            " and `calibrate` will refuse this recording; record the job without them"
        )
    if not facts["gpu_times"]:
        note("warning: no kernel ran on a GPU, so this recording has collectives but no GPU times")
