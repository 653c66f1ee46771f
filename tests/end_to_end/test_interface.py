"""What programs may rely on stays. Run this file as a script to record what is new."""

import inspect
from pathlib import Path

import typer

import simulator
from simulator.cli import app_of
from simulator.scenario.schema.fields import all_keys
from simulator.scenario.schema.sections import Scenario

RECORD = Path(__file__).parents[1] / "data" / "interface.txt"


def members(name, value, names=None):
    """A line for each name and argument. One that can be passed by position has its place."""
    for member in names or [each for each in dir(value) if not each.startswith("_")]:
        if member in dir(tuple):
            continue
        yield f"{name}.{member}"
        if inspect.isroutine(function := getattr(value, member)):
            for place, each in enumerate(inspect.signature(function).parameters.values()):
                by = "keyword" if each.kind is each.KEYWORD_ONLY else place
                default = "" if each.default is each.empty else f" = {each.default!r}"
                yield f"{name}.{member}({by}: {each.name}{default})"


def interface():
    for module in (simulator, simulator.ops, simulator.actions):
        yield from members(module.__name__, module, module.__all__)
    yield from (f"key {key}" for key in all_keys(Scenario) if not key.startswith("jobs."))
    for name, command in typer.main.get_command(app_of()).commands.items():
        yield from (f"clustersim {name} {flag}" for each in command.params for flag in each.opts)

    result = simulator.run("classroom-ddp")
    runs = simulator.compare(["classroom-gpipe", "classroom-1f1b"])
    whole = simulator.goodput("classroom-ddp", {"reliability.failures": "none"})
    timing = simulator.collective("all_reduce", 1, {"preset": "dgx-h100", "gpus": 2})
    for value in (result, runs, whole, timing):
        yield from members(type(value).__name__, value)
    for name, table in {
        "Result.summary()": result.summary(),
        "Result.ranks": result.ranks,
        "Result.links": result.links,
        "Result.ops()": result.ops(),
        "Result.critical_path": result.critical_path,
        "Comparison.table": runs.table,
        "Goodput.summary()": whole.summary(),
        "sweep()": simulator.sweep("classroom-gpipe", {"batch.global": [4]}, workers=1),
        "plan()": simulator.plan("classroom-gpipe", workers=1),
    }.items():
        yield from (f"{name}[{column}]" for column in table)


def test_nothing_recorded_is_gone_and_nothing_new_is_unrecorded():
    recorded, current = set(RECORD.read_text().splitlines()), set(interface())
    assert sorted(recorded - current) == [], "these were promised to users"
    assert sorted(current - recorded) == [], "if they are meant to be public, record them"


if __name__ == "__main__":
    lines = {*RECORD.read_text().splitlines(), *interface()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
