"""Values of a scenario that may be written in several forms, each read into one."""

import os
import re
from typing import Any

from schedules.pipelines.registry import ALIASES, AUTO, SCHEDULES
from simulator import units
from simulator.cost.model import CostModel
from simulator.errors import refuse
from simulator.scenario.read.source import is_graph
from simulator.scenario.schema.fields import choose
from topologies.hardware.presets import HOP_LATENCY_S


def cost_model(value: Any) -> CostModel:
    """A user's cost model, given as a class or an instance."""
    if isinstance(value, type) and issubclass(value, CostModel):
        try:
            return value()
        except TypeError as error:
            raise refuse("", f"cannot be made: {error}", "give an instance of it") from None
    if not isinstance(value, CostModel):
        fix = "give a subclass of simulator.CostModel from Python, or remove the key"
        raise refuse("", f"{units.shown(value)} is not a CostModel", fix)
    return value


def hop_latency(value: Any) -> float:
    """The time of one hop, or the name of a kind of network."""
    if isinstance(value, str) and value[:1].isalpha():
        return HOP_LATENCY_S[choose(value, HOP_LATENCY_S)]
    if not 0 <= (hop_s := units.seconds(value)) < 1:
        raise refuse("", f"{units.shown(value)} is out of range", "write it like 2us")
    return hop_s


def schedule(value: Any) -> Any:
    """A schedule's name; or a function, rows of actions or a CSV file, as it is."""
    if (
        callable(value)
        or isinstance(value, os.PathLike | list)
        or str(value).lower().endswith(".csv")
    ):
        return value
    return choose(value, [*SCHEDULES, AUTO], ALIASES)


def counts(value: Any) -> int | list[int]:
    """A whole number of 0 or more, or a list of them."""
    found = [units.whole(item) for item in (value if isinstance(value, list) else [value])]
    if min(found, default=0) < 0:
        raise refuse("", f"{min(found)} is negative", "count from 0")
    return found if isinstance(value, list) else found[0]


def layer_split(value: Any) -> Any:
    """The name of a way to split layers, or the layers of each stage."""
    if isinstance(value, str) and value.strip("[ ")[:1].isdecimal():
        value = value.strip("[] ").replace(",", " ").split()
    if isinstance(value, list):
        return counts(value)
    return choose(value, ("even", "ends-lighter", "balanced"))


def axis_order(value: Any) -> str:
    """The four axes, innermost first, joined by hyphens."""
    axes = value if isinstance(value, list) else str(value).replace(",", "-").split("-")
    names = [name for axis in axes if (name := str(axis).strip().lower()) != "ep"]
    if sorted(names) != ["cp", "dp", "pp", "tp"]:
        raise refuse("", "should name tp, cp, dp and pp once each", "write it like tp-cp-pp-dp")
    return "-".join(names)


def torus_shape(value: Any) -> list[int]:
    """The lengths of a torus, from a list or from text such as 8x16x32."""
    lengths = (
        value
        if isinstance(value, list)
        else re.split(r"[x×*,\s]+", str(value).strip("[] ").lower())
    )
    shape = list(map(units.whole, lengths))
    if min(shape, default=0) < 1:
        raise refuse("", "should be lengths of 1 or more", "write it like 8x16x32")
    return shape


def nodes(value: Any) -> Any:
    """`packed`, `scattered`, or a list of node numbers."""
    if isinstance(value, str) and not value.strip()[:1].isdecimal():
        return choose(value, ("packed", "scattered"))
    return counts(value if isinstance(value, list) else str(value).replace(",", " ").split())


def graph(value: Any) -> Any:
    """A graph's file, its node-link data, or a networkx graph."""
    if not (isinstance(value, str | os.PathLike | dict) or is_graph(value)):
        raise refuse(
            "", f"{units.shown(value)} is not a graph", "give a file's path, or a networkx graph"
        )
    return value


def documents(value: Any) -> Any:
    """A list of lengths, or a file's name, stands for a table with only that."""
    return value if isinstance(value, dict) else {"lengths": value}


def lengths(value: Any) -> Any:
    """Document lengths as a list, or else the path of a file that has them."""
    if isinstance(value, os.PathLike) or (
        isinstance(value, str) and re.search(r"[^\d\s,;\[\]]", value)
    ):
        return value
    if isinstance(value, str):
        value = re.findall(r"\d+", value)
    found = [units.whole(each) for each in (value if isinstance(value, list) else [value])]
    if min(found, default=0) < 1:
        raise refuse("", "should be lengths of 1 or more", "write it like [512, 600, 8192]")
    return found


def recording(value: Any) -> Any:
    """The path of one recording."""
    if isinstance(value, list):
        fix = "give one path; describe a pipeline with model, batch and parallel"
        raise refuse("", "a pipeline, with a recording for each stage, cannot be replayed", fix)
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise refuse("", f"{units.shown(value)} is not a path", "write it like job.rec")
    return value
