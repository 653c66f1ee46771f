"""The constants of the collective-time model, as read from constants.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class CollectiveFit:
    """What collectives cost on one GPU architecture. `topologies.collectives.phases` uses it."""

    launch_s: float  # the fixed cost of the quickest protocol
    step_scale: float  # multiplies NCCL's latency for a step inside a scale-up domain
    low_latency_rate: float  # the most that the LL protocol moves, bytes/s
    in_switch: float  # share of the scale-up rate that in-switch reduction reaches; 0 if absent
    in_switch_s: float  # the fixed cost of in-switch reduction
    in_switch_sms: float  # the SMs that it borrows within one domain
    in_switch_sms_across: float  # and where it joins several
    tree_step_scale: float  # the latency of a tree's network step, divided by a ring's
    chain_efficiency: float  # share of the scale-up rate that a tree reaches within a domain
    posting_s: float  # the time for the CPU to hand a message to a NIC
    local_copy: float  # the time to copy a member's own piece, as a share of one step
    pipeline_fill: float  # multiplies the geometric mean of latency and transfer time
    scale_up_efficiency: float  # payload over line rate, on NVLink or its equivalent


class Entry(NamedTuple):
    """One constant of the file. Those with a prior are fitted to published timings."""

    value: float
    source: str
    prior: float | None = None


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
ENTRIES: Mapping[str, Entry] = {
    f"{table}.{name}": Entry(**entry)
    for table, entries in _TABLES.items()
    for name, entry in entries.items()
}


def collective_fit(architecture: str, trial: Mapping[str, float] | None = None) -> CollectiveFit:
    """Return an architecture's constants. `trial` replaces some, by dotted name, for a fit to try.

    >>> collective_fit("hopper", {"hopper.launch_s": 1e-6}).launch_s
    1e-06
    """
    values = {name: entry.value for name, entry in ENTRIES.items()} | dict(trial or {})
    own = {name: values[f"{t}.{name}"] for t in ("common", architecture) for name in _TABLES[t]}
    return CollectiveFit(**own)
