"""The keys of a whole training run. docs/failures.md gives the sources of the defaults."""

from collections.abc import Callable
from math import inf
from typing import Annotated, Any

from simulator import units
from simulator.errors import refuse, restating
from simulator.scenario.schema.faults import Fault
from simulator.scenario.schema.fields import (
    Bandwidth,
    Duration,
    Flag,
    Reads,
    Section,
    Time,
    key,
    one_of,
    ranged,
    shorthand,
)

Mtbf = Annotated[float, ranged(units.seconds, 1e-3, 1e15)]


def _word_or(parse: Callable[[Any], float], example: str, **words: float | None) -> Reads:
    def read(value: Any) -> float | None:
        if (word := str(value).strip().lower()) in words:
            return words[word]
        fix = f"write it like {example}, or {' or '.join(words)}"
        with restating(lambda problem: problem._replace(fix=fix)):
            amount = parse(value)
        if not 0 <= amount <= 1e9:
            raise refuse("", f"{units.shown(value)} is out of range", fix)
        return amount

    return Reads(read, type=["number", "string"])


class Rates(Section):
    job_mtbf: Mtbf | None = key(None, "their mean gap in the job (never)")
    gpu_mtbf: Mtbf | None = key(None, "their mean gap on one GPU (never)")


class Failures(Rates):
    preset: Annotated[str, one_of("llama3", "none")] | None = key(
        None, "a table of causes, to which any MTBFs add (llama3, unless an MTBF is given)"
    )
    node_mtbf: Mtbf | None = key(None, "mean time between failures of one node (never)")
    nic_mtbf: Mtbf | None = key(None, "the same for one NIC with its cable (never)")
    switch_mtbf: Mtbf | None = key(None, "the same for one leaf, which takes its nodes (never)")
    rack_mtbf: Mtbf | None = key(
        None, "the same for a whole NVLink domain of several nodes (with llama3, 176d for NVL72)"
    )
    weibull_shape: Annotated[float, ranged(units.number, 0.2, 10)] = key(
        1, "below 1, incidents come in bursts"
    )


class Slowdowns(Rates):
    fault: Fault | None = key(
        None, "what the step suffers, written as an item of `faults` (rank 0, 1.5 times slower)"
    )
    noticed_after: Time = key(72 * 60, "how long it lasts before its node is replaced")


class Corruption(Rates):
    noticed_after: Time = key(3600, "how long silent corruption goes unseen")


class Checkpoint(Section):
    interval: Annotated[float | None, _word_or(units.seconds, "30min", auto=None, never=inf)] = key(
        None, "training time between checkpoints, `auto` for the best, or `never` (auto)"
    )
    save: Time | None = key(None, "time to write one (from its size and published saves)")
    load: Time | None = key(None, "time to read one (likewise)")
    asynchronous: Flag = key(False, "train on while it is written; it protects nothing until then")
    stall: Time | None = key(
        None, "pause for an asynchronous one's copy to host memory (from its size)"
    )
    storage_bandwidth: Bandwidth = key(273e9, "a save's rate for the whole job")
    bandwidth_per_gpu: Bandwidth = key(4.25e9, "a save's rate for one GPU")


class Recovery(Section):
    policy: Annotated[str, one_of("restart", "elastic", "redundant")] = key(
        "restart", "roll back, also shed replicas, or copy a peer's state"
    )
    detect: Time | None = key(None, "from a failure until it is noticed (the scenario's `timeout`)")
    restart: Time = key(300, "to start the processes again, before loading")
    spares: Annotated[float, _word_or(units.whole, "8", unlimited=inf)] | None = key(
        None, "spare nodes outside the job's racks, or `unlimited` (unlimited)"
    )
    repair: Time = key(20 * 3600, "from a node's failure until it is a spare again")


class Reliability(Section):
    duration: Duration | None = key(None, "wall time to simulate (54d)")
    tokens: Annotated[float, ranged(units.amount, 1, 1e18)] | None = key(
        None, "work to finish, instead of a duration"
    )
    failures: Annotated[Failures, shorthand("preset")] = key(
        Failures, "what stops the job: `llama3`, `none`, or a table of rates"
    )
    slowdowns: Slowdowns = key(Slowdowns, "what slows the job until it is noticed")
    corruption: Corruption = key(Corruption, "what spoils the state until it is noticed")
    checkpoint: Checkpoint = key(Checkpoint, "how the state is saved")
    recovery: Annotated[Recovery, shorthand("policy")] = key(Recovery, "what follows a failure")
    trials: Annotated[int, ranged(units.whole, 1, 100_000, "integer")] = key(
        200, "random runs to simulate"
    )
