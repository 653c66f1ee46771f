"""Matches each collective across ranks, which tells its transfer from its wait for peers."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from simulator.measured.traces.labels import COLLECTIVE, Collective
from simulator.measured.traces.rank_trace import UNKNOWN, RankTrace

# A real send or broadcast can end before its peers start, and DeepEP's kernels name no group.
_MEETING = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


class Match(NamedTuple):
    """One collective, on the traced ranks that take part in it."""

    collective: Collective
    members: tuple[tuple[int, int], ...]  # each trace's place in the run, and the entry in it
    shortest_ns: int  # its duration on the rank that came last
    transfer_ns: int
    is_exact: bool  # if not, some ranks are unknown, and `transfer_ns` is an upper bound


def matches_of(traces: Sequence[RankTrace]) -> tuple[list[Match], int]:
    """Every collective that the steps launch; and how many had to be left unmatched.

    The i-th collective that a step launches in a group is the same one on all its ranks.
    """
    queues: dict[object, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, trace in enumerate(traces):
        own = np.flatnonzero((trace.work == COLLECTIVE) & (trace.step != UNKNOWN))
        for entry in trace.launched(own).tolist():
            each = _collective(trace, entry)
            meets = each.kind in _MEETING or trace.transfer_ns[entry] != UNKNOWN
            alone = None if meets and each.group_size != 1 else place
            queues[trace.steps[trace.step[entry]].name, each.group, alone][place].append(entry)
    matches, unmatched = [], 0
    for by_trace in queues.values():
        forms = {
            tuple(_form(_collective(traces[place], entry)) for entry in entries)
            for place, entries in by_trace.items()
        }
        columns = [[(place, entry) for entry in entries] for place, entries in by_trace.items()]
        if len(forms) == 1:
            matches += [_match(traces, members) for members in zip(*columns)]
        else:
            matches += [_match(traces, (member,)) for column in columns for member in column]
            unmatched += sum(map(len, columns))
    return matches, unmatched


def _collective(trace: RankTrace, entry: int) -> Collective:
    found: Collective | None = trace.labels[trace.label[entry]].collective
    assert found
    return found


def _form(each: Collective) -> tuple[str, float | None]:
    return each.kind, None if each.kind == "all_to_all" else each.size_bytes


def _match(traces: Sequence[RankTrace], members: tuple[tuple[int, int], ...]) -> Match:
    shortest_ns = min(int(traces[p].end_ns[e] - traces[p].start_ns[e]) for p, e in members)
    trace, entry = traces[members[0][0]], members[0][1]
    each, stated_ns = _collective(trace, entry), int(trace.transfer_ns[entry])
    if stated_ns != UNKNOWN:
        return Match(each, members, shortest_ns, min(stated_ns, shortest_ns), True)
    is_whole = len(members) == (each.group_size or trace.world_size)
    return Match(each, members, shortest_ns, shortest_ns, is_whole)


def clock_offsets_ns(traces: Sequence[RankTrace], matches: Sequence[Match]) -> list[int]:
    """What to add to each rank's times to put them on one clock.

    A collective ends on all its ranks at nearly one instant. Ranks that share none are taken to
    start their first steps together.
    """
    gaps_ns: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for (first, first_entry), *others in (match.members for match in matches):
        for other, entry in others:
            gap_ns = int(traces[first].end_ns[first_entry] - traces[other].end_ns[entry])
            gaps_ns[first][other].append(gap_ns)
            gaps_ns[other][first].append(-gap_ns)
    offsets_ns: dict[int, int] = {}
    for root, trace in enumerate(traces):
        reached = [] if root in offsets_ns else [root]
        offsets_ns.setdefault(root, -trace.steps[0].start_ns)
        for known in reached:
            for other in sorted(gaps_ns[known].keys() - offsets_ns.keys()):
                offsets_ns[other] = offsets_ns[known] + round(median(gaps_ns[known][other]))
                reached.append(other)
    return [offsets_ns[place] for place in range(len(traces))]
