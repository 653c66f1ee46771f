"""The figures of each simulated rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from schedules.ops import AXES, Compute, Memory, Transfer
from simulator.engine.replay import Record
from simulator.engine.system import Actor
from simulator.engine.tracks import Track
from simulator.outcome.breakdown import Breakdowns, Totals
from simulator.outcome.memory import memory_curve
from simulator.outcome.overlap import Overlap, overlap_of
from simulator.outcome.timeline import timeline_of


@dataclass(frozen=True)
class RankFigures:
    """Over the measured steps, which leave out a warm-up step if there is one."""

    actor: Actor
    track: Track
    start_ns: int
    end_ns: int
    time_ns: Totals  # by category, from its start to its end
    sent_bytes: dict[str, float]
    overlap: dict[str, Overlap]
    recompute_flops: float
    peak: Memory


def rank_figures(record: Record, job: int, warmup_steps: int) -> Iterator[RankFigures]:
    breakdowns = Breakdowns(record.end_ns)
    finished = not any(track.left for track in record.tracks if track.rank.actor.job == job)
    for actor, track in zip(record.system.actors, record.tracks):
        if actor.job != job:
            continue
        first, start_ns = 0, actor.start_ns
        end_ns = max(record.end_ns, start_ns) if track.left else max(track.end, default=start_ns)
        if warmup_steps and finished:
            first = actor.program.step_ends[warmup_steps - 1]
            start_ns, end_ns = track.end[first - 1], track.end[-1]

        timeline = timeline_of(track, record.end_ns)
        counts = np.bincount(timeline.op[timeline.outer >= first], minlength=len(timeline.ops))
        sent_bytes, recompute_flops = dict.fromkeys(AXES, 0.0), 0.0
        for op, count in zip(timeline.ops, counts.tolist()):
            if isinstance(op, Transfer):
                sent_bytes[op.axis] += (
                    count * actor.channels[op.role, op.receives].course(op).sent_bytes
                )
            elif isinstance(op, Compute) and op.purpose == "recompute":
                recompute_flops += count * sum(kernel.flops for kernel in op.kernels)
        time_ns = breakdowns.of(track, start_ns, first, drains=not first)
        peak = memory_curve(timeline, actor.program.resident).peak
        overlap = overlap_of(timeline, first)
        yield RankFigures(
            actor, track, start_ns, end_ns, time_ns, sent_bytes, overlap, recompute_flops, peak
        )
