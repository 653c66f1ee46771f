"""Why a measured step is longer than the simulated one."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from simulator.errors import Problem, ScenarioError
from simulator.measured.kinds import kind_of
from simulator.measured.traces.parts import WAITS
from simulator.measured.traces.run import TracedRun, read_run
from simulator.measured.training_log import read_log_of
from simulator.outcome.memory_verdict import reserved_bytes
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import Progress, simulate
from simulator.simulation.traced import measured_outcome
from simulator.studies.diff.pairing import Pairing, checked_against, paired
from simulator.views.words import part_name

_RANKS_NAMED = 4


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
        raise ScenarioError(Problem("", "is nccl-tests output, which has no step", fix, str(path)))
    is_trace = kind == "trace"
    run = checked_against(read_run(path, progress), setup) if is_trace else None
    log = None if is_trace else read_log_of(path, setup)
    outcome = simulate(setup, progress=progress)
    found: dict[str, Any] = {"causes": [], "memory": []}
    if run:
        progress("comparing", None)
        measured_s, notes = run.step_time_s, run.notes
        found["causes"] = _causes(paired(run, outcome))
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
        return [simulated]
    measured = measured_outcome(found.measured)
    return [replace(measured, name=f"measured: {measured.name}"), simulated]


def _causes(pairing: Pairing) -> list[dict[str, Any]]:
    """The extra times add up to the gap. Waits that a straggler explains are charged to it."""
    times_s = pairing.typical_s(lambda figures: figures.parts_s)
    rows = []
    if slow := pairing.stragglers:
        excess = pairing.excess_s[slow[0]]
        explained_s = left_s = sum(excess)
        for part in sorted(WAITS, key=lambda part: times_s[part][1] - times_s[part][0]):
            real_s, ours_s = times_s[part]
            taken_s = min(max(real_s - ours_s, 0), left_s)
            times_s[part], left_s = (real_s - taken_s, ours_s), left_s - taken_s
        ranks = [str(pairing.measured.ranks[place]) for place in slow]
        named = ", ".join(ranks[:_RANKS_NAMED]) + ", …" * (len(ranks) > _RANKS_NAMED)
        named = f"rank{'s' * (len(ranks) > 1)} {named}"
        if excess.host_s > excess.compute_s:  # the others' hosts may be nearly as slow
            real_s, ours_s = times_s.pop("host")
            rows.append((f"host delays, most on {named}", real_s + explained_s - left_s, ours_s))
        else:
            rows.append((f"straggler: late {named}", explained_s - left_s, 0.0))
    rows += [(part_name(part), *pair) for part, pair in times_s.items()]
    return [
        {"cause": name, "extra_s": real_s - ours_s, "measured_s": real_s, "simulated_s": ours_s}
        for name, real_s, ours_s in sorted(rows, key=lambda row: row[2] - row[1])
        if real_s or ours_s
    ]
