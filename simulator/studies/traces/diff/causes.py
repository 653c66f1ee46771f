"""Why a measured step is longer than the simulated one."""

from dataclasses import replace
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from simulator.errors import refuse_file
from simulator.measured.kinds import kind_of
from simulator.measured.traces.parts import TRANSFERS, WAITS
from simulator.measured.traces.run import TracedRun, read_run
from simulator.measured.training_log import read_log_of
from simulator.outcome.memory_verdict import reserved_bytes
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.traces.diff.pairing import Pairing, checked_against, paired
from simulator.studies.traces.outcome import measured_outcome
from simulator.views.words import part_name

_NOTABLE = 0.03  # of a step


class Diff(NamedTuple):
    """The mapping that `clustersim diff --json` prints, and the two runs."""

    summary: dict[str, Any]
    simulated: Outcome
    measured: TracedRun | None  # None for a log


def diff_of(setup: Setup, path: Path, progress: Progress) -> Diff:
    """Set a trace, a folder of traces or a training log against the scenario's simulation."""
    kind = kind_of(path)
    if kind == "nccl-tests":
        fix = "set it beside the prediction with `clustersim collective`"
        raise refuse_file(path, "is nccl-tests output, which has no step", fix)
    is_trace = kind == "trace"
    run = checked_against(read_run(path, progress), setup) if is_trace else None
    log = None if is_trace else read_log_of(path, setup)
    outcome = simulate(setup, progress=progress)
    found: dict[str, Any] = {"causes": [], "memory": []}
    if run:
        progress("comparing", None)
        pairing = paired(run, outcome)
        measured_s, notes = run.step_time_s, pairing.notes + run.notes
        found["causes"] = _causes(pairing)
        if len(run.ranks) == 1 < len(setup.gpus):
            notes.append("With one rank, a straggler looks like slow kernels or slow transfers.")
    elif log:
        measured_s = log.step_time_s
        notes = [*log.notes, "A log shows no causes. Profile a few steps, and give the traces."]
        found["memory"] = [
            {"peak": peak, "measured_bytes": measured, "simulated_bytes": ours}
            for peak, measured, ours in (
                ("allocated", log.peak_memory_bytes, sum(outcome.fullest.peak)),
                ("reserved", log.reserved_memory_bytes, reserved_bytes(outcome.fullest)),
            )
            if measured
        ]
    summary = {
        "version": 1,
        "name": outcome.name,
        "measured_step_time_s": measured_s,
        "step_time_s": outcome.step_time_s,
        **found,
        "warnings": [*map(str, outcome.warnings), *notes],
    }
    return Diff(summary, outcome, run)


def timelines_of(found: Diff) -> list[Outcome]:
    """The measured step, where a trace gives it, and the simulated one."""
    simulated = replace(found.simulated, name="simulated", neighbours=())
    if found.measured is None:
        return [replace(simulated, name="simulated, not measured: a log holds no timeline")]
    measured = measured_outcome(found.measured)
    return [replace(measured, name=f"measured: {measured.name}"), simulated]


def _causes(pairing: Pairing) -> list[dict[str, Any]]:
    """The parts of the rank whose own work has grown most, which the others wait for.

    Its further waits are an effect. They are shared among what grew, up to as much again; more than
    that has its cause on a rank that was not traced. The extra times add up to the gap.
    """
    own = [_own_extra_s(pairing, place) for place in range(len(pairing.excess_s))]
    worst = int(np.argmax([sum(each.values()) for each in own]))
    rank, grown = pairing.measured.ranks[worst], dict(own[worst])
    real, ours = (dict(run.figures[worst].parts_s) for run in (pairing.measured, pairing.simulated))
    names = {part: part_name(part) for part in real}
    for part in ("host", *TRANSFERS):
        usual_s = median_low(each[part] for each in own)
        if grown[part] - usual_s > _NOTABLE * pairing.measured.step_time_s:
            names[part] += f", most on rank {rank}"
    if worst in pairing.stragglers:
        excess_s = pairing.excess_s[worst]
        for kind, time_s in excess_s.items():
            real[kind], grown[kind] = real[kind] - time_s, grown[kind] - time_s
        names["straggler"], ours["straggler"] = f"straggler: late rank {rank}", 0.0
        real["straggler"] = grown["straggler"] = sum(excess_s.values())
    extra_s = {part: real[part] - ours[part] for part in real}
    effects_s = {part: max(extra_s[part] - grown.get(part, 0), 0) for part in real}
    grown = {part: max(grown.get(part, 0), 0) for part in real}
    if moved_s := min(sum(effects_s.values()), sum(grown.values())):
        for part in real:
            gained, lost = (each[part] / sum(each.values()) for each in (grown, effects_s))
            extra_s[part] += moved_s * (gained - lost)
    return [
        {"cause": names[p], "extra_s": extra_s[p], "measured_s": real[p], "simulated_s": ours[p]}
        for p in sorted(real, key=lambda part: -extra_s[part])
        if real[p] or ours[p]
    ]


def _own_extra_s(pairing: Pairing, place: int) -> dict[str, float]:
    """How much each part of a rank's own work has grown.

    A late peer also exposes traffic that compute would have hidden. So exposed transfers count only
    as far as the transfers themselves are longer.
    """
    real, ours = (run.figures[place] for run in (pairing.measured, pairing.simulated))
    extra_s = {p: real.parts_s[p] - ours.parts_s[p] for p in real.parts_s if p not in WAITS}
    for part in TRANSFERS:
        extra_s[part] = min(extra_s[part], max(real.transfers_s[part] - ours.transfers_s[part], 0))
    return extra_s
