"""What a summary says, as plain text and shares. The terminal and the HTML pages both show it."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple

from simulator.errors import printable
from simulator.faults.injection import named
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.memory import phase_peaks
from simulator.outcome.phases import phase_name
from simulator.outcome.ranks import RankFigures
from simulator.outcome.recorded import RecordedOutcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.summary import summary_of
from simulator.units import format_bytes, format_time
from simulator.views import ranges
from simulator.views.data.description import Summary, job_rows, recording_rows
from simulator.views.data.phases import pool_of
from simulator.views.text.network import link_words
from simulator.views.words import (
    AXIS_NAMES,
    Tone,
    counted,
    memory_needs,
    mfu_basis,
    verdict_words,
)

PHASE_MEMORY = "its peak, as a share of the GPU's"
_LINES_SHOWN = 8
_HEADLINE = 0.01  # of the step
_IDLE = {
    "bubble": "pipeline bubble",
    "waiting": "waiting for host/peers",
    "tail": "idle in the tail",
}


class Line(NamedTuple):
    """Reads as `label  lead text`, with the lead stressed."""

    label: str
    text: str
    lead: str = ""
    tone: Tone = ""


class Share(NamedTuple):
    """One category's part of the step's time or of the peak memory."""

    key: str  # its category in the summary
    name: str
    amount: str
    share: float
    note: str = ""


@dataclass(frozen=True)
class Facts:
    """What the terminal and the report say about one job."""

    name: str
    summary: Summary
    answers: list[Line]  # does it fit, and how fast is it
    description: list[Line]
    time: list[Share]  # empty after an abort
    waits: list[str]  # only after an abort
    memory: list[Share]
    advice_title: str
    mfu_basis: str  # which peak the MFU is a share of
    fullest_rank: int
    steps: int
    faults: str  # those that strike, by name
    phases: list[Share]  # of the step; empty unless it has named phases
    phases_note: str
    phase_memory: list[Share]  # of the GPU's memory, or of the highest peak if that has no limit

    @property
    def losses(self) -> list[Share]:
        """The two largest parts of the step other than compute, if they are worth a headline."""
        lost = [part for part in self.time if part.key != "compute" and part.share >= _HEADLINE]
        return sorted(lost, key=lambda part: -part.share)[:2]


def _recorded_memory(outcome: RecordedOutcome, summary: Summary) -> Line:
    if not outcome.knows_peak and outcome.setup.recording.header.peak_allocated_bytes:
        return Line(
            "Memory", f": shards are smaller than recorded; record {outcome.gpus:,} GPUs", "unknown"
        )
    line = memory_line(summary)
    is_bound = outcome.knows_peak and outcome.peak_is_bound
    return line._replace(
        text=line.text + ", or less, as shards are smaller than recorded" * is_bound
    )


def facts_of(outcome: SimulatedOutcome) -> Facts:
    """Put a job's summary into words and shares."""
    summary = summary_of(outcome)
    setup = outcome.setup if isinstance(outcome, DescribedOutcome) else None
    abort, basis = summary["abort"], mfu_basis(setup.job) if setup else ""
    memory, rows = ([memory_line(summary)], job_rows(setup, summary)) if setup else ([], {})
    if isinstance(outcome, RecordedOutcome):
        memory, rows = [_recorded_memory(outcome, summary)], recording_rows(outcome)
    peak, post = summary["peak_memory_bytes"], setup.job.post_training if setup else None
    names = {"activations": _activations_name(outcome.fullest)}
    return Facts(
        printable(outcome.name),
        summary,
        [*memory, *_speed(outcome, summary, basis)],
        list(_description(outcome, summary, rows)),
        [] if abort else list(_time(summary)),
        _waits(abort) if abort else [],
        [
            Share(category, names.get(category, category), format_bytes(size), size / peak)
            for category, size in summary["memory_bytes"].items()
            if size
        ],
        verdict_words(summary).advice_title,
        basis,
        outcome.fullest.rank,
        outcome.steps,
        printable(named(outcome.struck)) or "none strikes",
        [] if abort else list(_phases(outcome)),
        "the two pools work at once" if post and post.staleness else "one after another",
        list(_phase_memory(outcome)),
    )


def _phases(outcome: SimulatedOutcome) -> Iterator[Share]:
    pools: dict[str, set[str]] = {name: set() for name in outcome.phases_s}
    for rank, *_ in outcome.pools:
        for phase in rank.program.phases:
            pools.get(phase.name, set()).add(pool_of(outcome, rank.rank))
    for name, time_s in outcome.phases_s.items():
        pool = pools[name].pop() if len(pools[name]) == 1 else "both pools"
        share = time_s / (outcome.step_time_s or 1)
        yield Share(name, phase_name(name), format_time(time_s), share, pool)


def _phase_memory(outcome: SimulatedOutcome) -> Iterator[Share]:
    """Each phase's peak, on the fullest rank of the pool and in the step where it is highest."""
    if not outcome.phases:
        return
    found = []
    for replay in dict.fromkeys((outcome, outcome.worst or outcome)):
        for pool in replay.pools:
            rank = max(pool, key=lambda each: sum(each.peak))
            whole = rank.gpu.memory_bytes
            whole = whole if isfinite(whole) else max(sum(outcome.fullest.peak), 1)
            found += [
                Share(name, phase_name(name), format_bytes(size), size / whole, note)
                for note in [pool_of(outcome, rank.rank)]
                for name, size in phase_peaks(rank.timeline(), rank.program).items()
            ]
    highest = {share.key: share for share in sorted(found, key=lambda each: each.share)}
    yield from (highest[name] for name in outcome.phases_s if name in highest)


def memory_line(summary: Summary) -> Line:
    """Say whether the job fits, with what it needs and what there is."""
    if summary["fits"] is None:
        return Line("Memory", ": a profiler's trace has no peak", "unknown")
    if summary.get("abort") and summary["fits"]:
        return Line("Memory", f"peak {format_bytes(summary['peak_memory_bytes'])} until the abort")
    words, text = verdict_words(summary), memory_needs(summary)
    if summary["memory_verdict"] == "marginal":
        text = f"probably {'fits' if summary['fits'] else 'does not fit'}; {text}"
    return Line("Memory", f": {text}", words.name, words.tone)


def _speed(outcome: SimulatedOutcome, summary: Summary, basis: str) -> Iterator[Line]:
    if abort := summary["abort"]:
        when = f" at {format_time(abort['at_s'])}, stalled since {format_time(abort['began_s'])}"
        yield Line("Step", when, "aborted", "bad")
        yield from _faults(summary)
        yield Line("Cause", printable(abort["reason"]))
        return
    rates = []
    if summary["tokens_per_s"]:
        rates.append(f"{ranges.tokens_per_s(summary)} tokens/s")
    if summary["mfu"]:
        rates.append(f"MFU {summary['mfu']:.1%} {basis}")
        if summary["hfu"] - summary["mfu"] >= 0.001:
            rates.append(f"HFU {summary['hfu']:.1%}")
    sync = isinstance(outcome, DescribedOutcome) and outcome.setup.job.diloco
    if (steps := sync.every if sync else outcome.steps) > 1:
        rates.append(f"mean of {steps:,} steps")
    yield Line("Step", "".join(f" · {rate}" for rate in rates), format_time(summary["step_time_s"]))
    yield from _faults(summary)
    if summary["step_time_range_s"]:
        yield Line("Range", range_words(summary))
        yield Line("Basis", printable(summary["evidence"]))


def range_words(row: ranges.Row) -> str:
    """Give the range of the step time and of the throughput, and say what it means."""
    tokens = ranges.tokens_span(row)
    return f"{ranges.step_span(row)}{f' · {tokens} tokens/s' * bool(tokens)}, {ranges.ODDS}"


def _faults(summary: Summary) -> Iterator[Line]:
    if "faults" not in summary:
        return
    healthy = f"{format_time(summary['healthy_step_time_s'])} without faults"
    slowdown = summary["slowdown_vs_healthy"]
    yield Line("", f"{slowdown:.3f}× the {healthy}" if slowdown else f"a step takes {healthy}")
    lines = [
        printable(fault["what"])
        + (f" from {format_time(fault['at_s'])}" if fault["at_s"] else "")
        + (f" until {format_time(fault['until_s'])}" if fault["until_s"] else "")
        for fault in summary["faults"]
    ]
    yield Line("Faults", "\n".join(_first_few(lines)))


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES_SHOWN
    return [*lines[:_LINES_SHOWN], f"and {more:,} more; see --json"] if more > 1 else lines


def _waits(abort: Summary) -> list[str]:
    lines: dict[int, str] = {}
    for wait in abort["waits"]:
        lines.setdefault(wait["rank"], f"{wait['text']}, since {format_time(wait['since_s'])}")
    return _first_few(list(lines.values()))


def _description(
    outcome: SimulatedOutcome, summary: Summary, own: dict[str, list[str]]
) -> Iterator[Line]:
    names = dict.fromkeys(rank.gpu.name for rank in outcome.classes)
    cluster = [f"{outcome.gpus:,} × {', '.join(names)}"]
    if summary["simulated_ranks"] < outcome.gpus:
        cluster.append(f"folded to {counted(summary['simulated_ranks'], 'distinct rank')}")
    rows = {"GPUs": cluster, **own}
    if kinds := outcome.transfer_kinds:
        rows["Sends"] = [f"{axis}: {', '.join(names)}" for axis, names in kinds.items()]
    if summary["busiest_link"]:
        rows["Links"] = link_words(summary["busiest_link"])
    return (Line(label, printable(" · ".join(parts))) for label, parts in rows.items())


def time_name(category: str) -> str:
    """What users read for a category of the step's time."""
    return (
        f"exposed {category} traffic" if category in AXIS_NAMES else _IDLE.get(category, category)
    )


def _time(summary: Summary) -> Iterator[Share]:
    times_s = dict(summary["breakdown_s"])
    # The tail is part of the waiting, or of the bubble where a pipeline waits for it.
    times_s["tail"] = 0
    for idle in ("waiting", "bubble"):
        part_s = min(summary.get("tail_s", 0) - times_s["tail"], times_s[idle])
        times_s |= {"tail": times_s["tail"] + part_s, idle: times_s[idle] - part_s}
    for category, time_s in times_s.items():
        sent_bytes = summary["sent_bytes"].get(category)
        if time_s or sent_bytes:
            note = ""
            if sent_bytes:
                overlap, note = summary["overlap"][category], f"{format_bytes(sent_bytes)} sent"
                if overlap["traffic_s"]:
                    note += f", {overlap['hidden_s'] / overlap['traffic_s']:.0%} hidden"
            yield Share(
                category,
                time_name(category),
                format_time(time_s),
                time_s / (summary["step_time_s"] or 1),
                note,
            )


def _activations_name(rank: RankFigures) -> str:
    """A generator's cache counts as activations, and one that never sleeps keeps it."""
    if rank.peaks_in_generation:
        return "key-value cache"
    return "activations, KV cache" if rank.program.resident.activations else "activations"
