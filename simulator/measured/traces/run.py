"""A traced run: the files of its ranks, checked to belong together, and what they show."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from simulator.measured.traces.events import Events
from simulator.measured.traces.file import (
    ARCHIVES,
    SUFFIXES,
    is_trace_name,
    read_events,
    refusal,
    traces_in,
)
from simulator.measured.traces.matching import Match, clock_offsets_ns, matches_of
from simulator.measured.traces.parts import WAITS, Figures, figures_of
from simulator.measured.traces.rank_trace import RankTrace
from topologies.network import Ints

_MOST_APART_US = 60e6  # far more than hosts' clocks differ
_NOTABLE = 0.01  # of a step: the least wait for which a rank is named
_ONE_RUN = "put only one run's ranks in the folder, or name one file"


@dataclass(frozen=True, eq=False)
class TracedRun:
    """The traces of one run. Each list has an item for each traced rank, in order of rank."""

    name: str
    traces: Sequence[RankTrace]

    @property
    def ranks(self) -> list[int]:
        return [trace.rank or 0 for trace in self.traces]

    @property
    def world_size(self) -> int | None:
        return self.traces[0].world_size

    @property
    def step_time_s(self) -> float:
        return float(np.mean([trace.step_time_s for trace in self.traces]))

    @cached_property
    def _matched(self) -> tuple[list[Match], int]:
        return matches_of(self.traces)

    @property
    def matches(self) -> list[Match]:
        return self._matched[0]

    @cached_property
    def offsets_ns(self) -> list[int]:
        return clock_offsets_ns(self.traces, self.matches)

    @cached_property
    def transfers_ns(self) -> list[Ints]:
        """How much of each entry's duration is not a wait for peers."""
        found = [trace.end_ns - trace.start_ns for trace in self.traces]
        for match in self.matches:
            for place, entry in match.members:
                found[place][entry] = match.transfer_ns
        return found

    @cached_property
    def figures(self) -> list[Figures]:
        return list(map(figures_of, self.traces, self.transfers_ns))

    @cached_property
    def late(self) -> int | None:
        """The place of the rank for which the others wait most, if any wait for another."""
        caused_ns = np.zeros(len(self.traces))
        shared = [match for match in self.matches if len(match.members) > 1]
        for match in shared:
            durations_ns = [
                self.traces[place].end_ns[entry] - self.traces[place].start_ns[entry]
                for place, entry in match.members
            ]
            last = match.members[int(np.argmin(durations_ns))][0]
            caused_ns[last] += sum(durations_ns) - len(durations_ns) * match.shortest_ns
        if self.traces[0].per_step_s(caused_ns.max()) < _NOTABLE * self.step_time_s:
            return None
        if any(match.collective.kind == "send_recv" for match in shared):
            # A pipeline passes waits on from stage to stage. They start where there are fewest.
            return int(np.argmin([sum(x.parts_s[name] for name in WAITS) for x in self.figures]))
        return int(caused_ns.argmax())

    @property
    def notes(self) -> list[str]:
        """What missing ranks and fields keep us from knowing."""
        notes = list(dict.fromkeys(note for trace in self.traces for note in trace.notes))
        count, unmatched = len(self.traces), self._matched[1]
        kinds = {match.collective.kind for match in self.matches if not match.is_exact}
        if not all(trace.step_count for trace in self.traces):
            notes.append("It holds only a part of a simulated run, which counts as one step.")
        if self.matches and count < (size := self.world_size or 0):
            bound = " Waits for them count as transfers, which are upper bounds." * bool(kinds)
            missing = f"{size - count:,} of {size:,}"
            notes.append(
                f"{missing} ranks are missing, and the late rank may be among them.{bound}"
            )
        elif self.matches and self.world_size is None:
            notes.append("It does not say how many ranks ran, so transfers may include waiting.")
        if unmatched:
            notes.append(
                f"{unmatched:,} collectives differ between ranks in number, kind or size."
                " They are not matched, so their waiting counts as transfer."
            )
        if kinds & {"send_recv", "broadcast", "other"}:
            notes.append(
                "Sends, receives and broadcasts are not matched: waiting counts as transfer."
            )
        if any(match.collective.group == ("", "") for match in self.matches):
            notes.append(
                "Its collectives name no group, so their axes are guessed from their kinds."
            )
        if any(trace.has_launches for trace in self.traces):
            notes.append("The profiler slows the host, so an unprofiled step may be shorter.")
        return notes


def read_run(path: Path, progress: Callable[[str, float | None], None], *more: Path) -> TracedRun:
    """Read one trace, or a folder or archive with a trace for each of some ranks, and `more`."""
    files = [*files_of(path), *more]
    traces: list[RankTrace] = []
    for number, file in enumerate(files):
        doing = f"reading {file.name}"

        def report(done: float, number: int = number, doing: str = doing) -> None:
            progress(doing, (number + done) / len(files))

        for each in traces_in(file, report):
            events = Events(str(each.path))
            trace = events.trace(read_events(each, events.take))
            if trace.rank is None and (named := re.search(r"rank[-_]?(\d{1,7})", each.path.name)):
                trace = replace(trace, rank=int(named[1]))
            for other in traces:
                _check_one_run(other, trace)
            traces.append(trace)
    return TracedRun(path.resolve().name, sorted(traces, key=lambda trace: trace.rank or 0))


def files_of(path: Path) -> list[Path]:
    """List the files that are read for a path."""
    return _files_in(path) if path.is_dir() else [path]


def _files_in(folder: Path) -> list[Path]:
    if (folder / "summary.json").is_file() and (folder / "traces").is_dir():
        folder = folder / "traces"  # as `run --out` leaves them
    try:
        files = sorted(filter(Path.is_file, folder.iterdir()))
    except OSError as error:
        raise refusal(folder, f"cannot be read ({error.strerror})", "check the path") from None
    for suffixes in (SUFFIXES, ARCHIVES):
        if found := [each for each in files if is_trace_name(each, suffixes)]:
            return found
    raise refusal(folder, "has no .json or .json.gz file", "name the folder that holds the traces")


def _check_one_run(first: RankTrace, second: RankTrace) -> None:
    a, b = first.origin_us, second.origin_us
    apart_us = max(a - b - second.end_ns.max() / 1000, b - a - first.end_ns.max() / 1000)
    reason, longer_s = "", first.step_time_s - second.step_time_s
    if first.rank is None or second.rank is None:
        reason = "one of them does not say which rank it is"
    elif first.rank == second.rank:
        reason = f"both are rank {first.rank}"
    elif first.world_size != second.world_size:
        reason = f"their world sizes are {second.world_size} and {first.world_size}"
    elif not {step.name for step in first.steps} & {step.name for step in second.steps}:
        reason = "they have no step in common"
    elif first.is_simulated and second.is_simulated and abs(longer_s) > 1e-5:
        reason = "their steps differ in length"
    elif apart_us > _MOST_APART_US:
        reason = f"they were recorded {apart_us / 1e6:,.0f} s apart"
    if reason:
        cause = f"is from a different run than {Path(first.file).name}: {reason}"
        raise refusal(second.file, cause, _ONE_RUN)
