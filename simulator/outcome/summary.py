"""The mapping that `--json` prints. docs/results.md explains each key."""

import os
from math import isfinite
from typing import TYPE_CHECKING, Any

from schedules.build import counting
from schedules.build.batches import step_tokens
from schedules.ops import AXES
from simulator.engine.inputs import NS, to_ns
from simulator.engine.waits import Wait, waits_of
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.explanation import explain
from simulator.outcome.memory_verdict import reserved_bytes
from simulator.outcome.recorded import RecordedOutcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.trust.estimate import TIMES_GIVEN, why_no_range
from simulator.scenario.resolve.spelled_out import resolved_around, resolved_scenario
from simulator.units import format_time
from simulator.version import VERSION

if TYPE_CHECKING:
    from simulator.measured.recordings.setup import RecordedSetup

SUMMARY_VERSION = 1
_WAITS_LISTED = 200


def summary_of(outcome: SimulatedOutcome, explained: bool = True) -> dict[str, Any]:
    """A job's figures as plain data. Without `explained`, the critical path is not searched for."""
    step_s, fullest = outcome.step_time_s, outcome.fullest
    usable, host = fullest.usable_bytes, outcome.host_memory
    return {
        "version": SUMMARY_VERSION,
        "release": VERSION,
        "name": outcome.name,
        "status": "aborted" if outcome.abort else "ok",
        "gpus": outcome.gpus,
        "simulated_ranks": len(outcome.classes),
        "parameters": None,
        "step_time_s": step_s,
        "step_time_range_s": None,
        "evidence": TIMES_GIVEN,
        **dict.fromkeys(("tokens_per_s", "mfu", "hfu")),
        **dict.fromkeys(("tokens_per_s_per_gpu", "flops_per_s_per_gpu")),
        "breakdown_s": dict(outcome.mean_breakdown_s),
        **({"phases_s": dict(outcome.phases_s)} if outcome.phases_s else {}),
        **({"tail_s": outcome.mean_tail_s} if outcome.writings else {}),
        "bubble_fraction": outcome.mean_breakdown_s["bubble"] / step_s if step_s else 0.0,
        "sent_bytes": outcome.mean_sent_bytes,
        "overlap": {axis: dict(times) for axis, times in outcome.mean_overlap_s.items()},
        "critical_path_s": dict(outcome.critical_path_s) if explained else {},
        "explanation": explain(outcome) if explained else [],
        "peak_memory_bytes": sum(fullest.peak),
        "reserved_memory_bytes": reserved_bytes(fullest),
        "usable_memory_bytes": _limit(usable),
        "host_memory_bytes": host.held_bytes,
        "host_capacity_bytes": _limit(host.capacity_bytes),
        "fits": outcome.fits,
        "memory_verdict": outcome.memory_verdict,
        "memory_bytes": fullest.peak._asdict(),
        "busiest_link": _busiest_link(outcome),
        **_comparisons(outcome),
        "abort": _abort(outcome),
        "memory_advice": [],
        "warnings": [str(warning) for warning in outcome.warnings],
        "scenario": None,
    } | _of_source(outcome, explained)


def _of_source(outcome: SimulatedOutcome, explained: bool) -> dict[str, Any]:
    if isinstance(outcome, RecordedOutcome):
        return _of_recording(outcome)
    return _of_scenario(outcome, explained) if isinstance(outcome, DescribedOutcome) else {}


def _of_recording(outcome: RecordedOutcome) -> dict[str, Any]:
    """A recording has at most a peak of memory, and no count of FLOPs."""
    setup, header = outcome.setup, outcome.setup.recording.header
    finished = outcome.step_time_s and not outcome.abort
    rate = setup.step_tokens / outcome.step_time_s if finished and setup.step_tokens else None
    reserved = min(header.peak_reserved_bytes or 0, outcome.fullest.gpu.memory_bytes)
    unknown = ("peak_memory_bytes", "reserved_memory_bytes", "fits", "memory_verdict")
    return {
        "parameters": header.parameters and round(header.parameters),
        "step_time_range_s": outcome.range_s,
        "evidence": outcome.evidence,
        "tokens_per_s": rate,
        "tokens_per_s_per_gpu": rate and rate / outcome.gpus,
        "reserved_memory_bytes": max(round(reserved), sum(outcome.fullest.peak)),
        "memory_bytes": {},
        "scenario": recorded_scenario(setup),
    } | dict.fromkeys(() if outcome.knows_peak else unknown)


def recorded_scenario(setup: "RecordedSetup") -> dict[str, Any]:
    """The scenario that a recorded job's summary stores."""
    given: dict[str, Any] = {
        key: setup.source.data[key] for key in ("placement", "start") if key in setup.source.data
    }
    return resolved_around(setup, {"recording": os.path.abspath(setup.recording.file), **given})


def _limit(size_bytes: float) -> int | None:
    return round(size_bytes) if isfinite(size_bytes) else None


def _of_scenario(outcome: DescribedOutcome, explained: bool) -> dict[str, Any]:
    """The figures that only a scenario's job has."""
    setup, search = outcome.setup, outcome.setup.pipeline.search
    chosen = {"chosen": setup.pipeline.name}
    return {
        "parameters": counting.parameters(setup.job.model),
        **_range(outcome),
        **_throughput(outcome),
        **({"assumptions": list(notes)} if (notes := outcome.placed.workload.notes) else {}),
        **({"schedule_search": chosen | search._asdict()} if search else {}),
        "memory_advice": list(outcome.memory_advice) if explained else [],
        "scenario": None if outcome.job else resolved_scenario(setup),
    }


def _range(outcome: DescribedOutcome) -> dict[str, Any]:
    trust, step_s = outcome.trust, outcome.step_time_s
    if trust is None:
        return {"evidence": why_no_range(outcome.setup) or "The run did not finish a step."}
    range_s = [trust.low * step_s, trust.high * step_s]
    return {"step_time_range_s": range_s, "evidence": trust.evidence}


def _busiest_link(outcome: SimulatedOutcome) -> dict[str, Any] | None:
    links, network = outcome.links, outcome.record.system.network
    if (link := links.busiest) is None:
        return None
    by_axis = links.bytes_by_axis[links.link_class[link]]
    return {
        "source": network.names[network.source[link]],
        "target": network.names[network.target[link]],
        "tier": network.tier_names[network.tier[link]],
        "bytes": float(by_axis.sum()),
        "utilization": float(links.utilization_of([link])[0]),
        "axis": AXES[int(by_axis.argmax())],
    }


def _comparisons(outcome: SimulatedOutcome) -> dict[str, Any]:
    """The step set against the run without faults, and against each job alone."""
    figures: dict[str, Any] = {}
    for name, other_s in (("healthy", outcome.healthy_step_s), ("alone", outcome.alone_step_s)):
        if other_s is not None:
            comparable = other_s and not outcome.abort
            figures[f"{name}_step_time_s"] = other_s
            figures[f"slowdown_vs_{name}"] = outcome.step_time_s / other_s if comparable else None
    if outcome.injections:
        figures["faults"] = [
            {"what": effect.label, "at_s": fault.at, "until_s": fault.until}
            for fault, effect in outcome.injections
        ]
    if outcome.neighbours:
        figures["jobs"] = [summary_of(each) | {"scenario": None} for each in outcome.jobs]
    return figures


def _abort(outcome: SimulatedOutcome) -> dict[str, Any] | None:
    abort, system = outcome.abort, outcome.record.system
    if abort is None:
        return None
    causes = [
        effect.label
        for fault, effect in outcome.injections
        if 0 in effect.link_capacity.values() or 0 in effect.gpu_speed.values()
        if to_ns(fault.at) <= abort.at_ns
        and (fault.until is None or to_ns(fault.until) > abort.at_ns)
    ]
    what = f"a transfer ({abort.role}) stalled" if abort.role else "a GPU was silent"
    timeout = format_time(system.conditions.timeout_ns / NS)
    return {
        "at_s": abort.at_ns / NS,
        "began_s": abort.began_ns / NS,
        "reason": f"{', '.join(dict.fromkeys(causes))}: {what} for the timeout of {timeout}",
        "waits": [
            {
                "rank": wait.rank,
                "ranks_alike": wait.alike,
                "op": wait.op,
                "since_s": wait.since_ns / NS,
                "waits_for": list(wait.missing),
                "text": str(wait),
            }
            for wait in _nearest_first(outcome, waits_of(outcome.record))[:_WAITS_LISTED]
        ],
    }


def _nearest_first(outcome: SimulatedOutcome, waits: list[Wait]) -> list[Wait]:
    """The job's waits, from those on the network or a dead rank to those that wait for them."""
    left = [wait for wait in waits if wait.job == outcome.job]
    stuck = {rank.rank for rank in outcome.classes if rank.died_ns is not None}
    ordered: list[Wait] = []
    while near := [w for w in left if not w.missing or stuck.intersection(w.missing)]:
        left = [w for w in left if w.missing and stuck.isdisjoint(w.missing)]
        # A rank's other waits say less than its first, so they go last.
        firsts = {w.rank: w for w in reversed(near) if w.rank not in stuck}
        ordered += reversed(firsts.values())
        stuck.update(firsts)
    listed = set(ordered)
    return ordered + [wait for wait in waits if wait.job == outcome.job and wait not in listed]


def _throughput(outcome: DescribedOutcome) -> dict[str, float | None]:
    job, step_s = outcome.setup.job, outcome.step_time_s
    if not step_s or outcome.abort:
        return {}
    figures = {"tokens_per_s": step_tokens(job) / step_s or None}
    figures["tokens_per_s_per_gpu"] = step_tokens(job) / step_s / outcome.gpus or None
    if flops := counting.step_flops(job):
        peak = sum(r.count * r.gpu.peak_flops(job.precision) for r in outcome.classes)
        redone = sum(r.count * outcome.recompute_flops(r) for r in outcome.classes)
        figures["flops_per_s_per_gpu"] = flops / step_s / outcome.gpus
        figures["mfu"] = flops / (peak * step_s)
        figures["hfu"] = (flops + redone) / (peak * step_s)
    return figures
