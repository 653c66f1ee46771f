"""Reads the names of GPUs and of presets, and checks a GPU's power limit.

Chips with nearly the same name can differ several times in speed, as the H20 and H200 do. So an
unknown chip is never taken for a misspelling of a known one.
"""

import re
from collections.abc import Iterator
from typing import Any

from simulator.errors import Problem, idle, refuse
from simulator.scenario.schema.fields import squashed
from simulator.units import shown
from topologies.hardware.gpus import GPUS, LOWEST_POWER_LIMIT, Gpu
from topologies.hardware.presets import CLUSTERS, OWN_LINKS

_FIGURES = "cluster.gpu.flops, memory and memory_bandwidth"


def gpu_name(value: Any, figures: str = _FIGURES) -> str:
    """Read a GPU's name. `figures` says where the figures of an unknown one can be given."""
    if name := {squashed(name): name for name in GPUS}.get(squashed(value)):
        return name
    fix = f"name the most similar GPU, and set {figures}; those known are {', '.join(GPUS)}"
    raise refuse("", f"{shown(value)} is not known", fix)


def preset_name(value: Any) -> str:
    """Read a preset's name."""
    if name := {squashed(name): name for name in CLUSTERS}.get(squashed(value)):
        return name
    raise refuse("", f"{shown(value)} is not known", _preset_fix(str(value)))


def _preset_fix(given: str) -> str:
    """Offer a preset only if it has the very chip that the name mentions."""
    words = re.findall(r"[a-z0-9]+", given.lower()[:100])
    runs = {"".join(words[i : i + n]) for i in range(len(words)) for n in (1, 2)}
    named = [gpu for gpu in GPUS if {squashed(gpu), gpu.removeprefix("tpu-")} & runs]
    if not named:
        return (
            f"use one of {', '.join(CLUSTERS)}; for another chip, take the most similar preset"
            f" and set {_FIGURES}"
        )
    gpu = max(named, key=len)
    if presets := [name for name, cluster in CLUSTERS.items() if cluster.gpu.name == gpu]:
        return f"did you mean {presets[0]}?"
    wiring = OWN_LINKS[gpu].wiring if gpu in OWN_LINKS else "switch"
    nearest = {"rubin": "gb300-nvl72", "mi350x": "mi355x", "a800": "dgx-a100"}
    preset = "pcie" if wiring == "pcie" else nearest.get(gpu, "dgx-h100")
    return f"{gpu} is a GPU without a preset: use {preset}, and set cluster.gpu to {gpu}"


def check_power_limit(gpu: Gpu, key: str) -> None:
    """Refuse a power limit at which the GPU cannot run."""
    lowest_w = LOWEST_POWER_LIMIT * (gpu.rated_power_w or 0)
    if gpu.power_limit_w and gpu.power_limit_w < lowest_w:
        cause = f"a power limit of {gpu.power_limit_w:g}W is too low for the {gpu.name} to run"
        raise refuse(key, cause, f"give one GPU's limit, {lowest_w:g}W to {gpu.rated_power_w:g}W")


def power_limit_warnings(gpu: Gpu, key: str) -> Iterator[Problem]:
    """Yield a warning if the GPU has a power limit that cannot slow it."""
    if not gpu.power_limit_w:
        return
    limit = f"a power limit of {gpu.power_limit_w:g}W"
    if not gpu.rated_power_w:
        yield idle(key, f": {gpu.name} has no published rating", "lower its flops instead", limit)
    elif gpu.power_limit_w > gpu.rated_power_w:
        yield idle(key, f": the {gpu.name} is rated at {gpu.rated_power_w:g}W", item=limit)
