"""What each piece of a traced rank's work waited for, after Lumos (arXiv:2504.09307).

A trace does not say which stream waited for which. So work is taken to follow, on each other
stream, the latest work that was launched before it and had ended when it started.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simulator.measured.traces.rank_trace import TOLERANCE_NS, RankTrace

_QUEUED_NS = 5000  # a launch takes longer, so a shorter gap is the GPU's own
_EARLY_NS = 100_000  # a launch call this long before its turn is not what the work waited for


class Node(NamedTuple):
    """A piece of GPU work. Needs are places of earlier nodes."""

    entry: int
    needs: tuple[int, ...]  # on other streams
    gap_ns: int  # that the GPU leaves before queued work
    host_ns: int  # the host's own time since its last launch; or, with no launch calls, the delay
    host_needs: tuple[int, ...]  # work for which the host waited before this launch


class Graph(NamedTuple):
    """A rank's nodes in the order of their launches."""

    nodes: list[Node]
    start_ns: int
    last_host_ns: int  # after the last launch
    last_host_needs: tuple[int, ...]


class _Streams:
    """The work launched so far on each stream."""

    def __init__(self) -> None:
        self.ends_ns: dict[int, list[int]] = defaultdict(list)
        self.places: dict[int, list[int]] = defaultdict(list)

    def add(self, stream: int, place: int, end_ns: int) -> None:
        self.places[stream].append(place)
        self.ends_ns[stream].append(end_ns)

    def ended_by(self, time_ns: int) -> dict[int, tuple[int, int]]:
        """The place and the end of each stream's latest work that had ended by then."""
        counts = {s: bisect_right(ends, time_ns + TOLERANCE_NS) for s, ends in self.ends_ns.items()}
        return {s: (self.places[s][n - 1], self.ends_ns[s][n - 1]) for s, n in counts.items() if n}


def graph_of(trace: RankTrace, step_names: Sequence[str]) -> Graph:
    """The work of these consecutive steps, with its dependencies and the host's time."""
    numbers = [n for n, step in enumerate(trace.steps) if step.name in step_names]
    entries = trace.launched(np.flatnonzero(np.isin(trace.step, numbers)))
    first_ns, has_launches = trace.steps[numbers[0]].start_ns, trace.has_launches
    columns = (trace.stream, trace.start_ns, trace.end_ns, trace.launch_ns)
    rows = list(zip(entries.tolist(), *(column[entries].tolist() for column in columns)))
    streams, nodes, releases_ns = _Streams(), [], []
    followed: dict[tuple[int, int], int] = {}
    for place, (entry, stream, start_ns, end_ns, launch_ns) in enumerate(rows):
        ended = streams.ended_by(start_ns)
        ready_ns = max([first_ns, *(each for _, each in ended.values())])
        needs = []
        for other, (need, _) in ended.items():
            if other != stream and followed.get((stream, other), -1) < need:
                followed[stream, other] = need
                needs.append(need)
        delay_ns = max(start_ns - ready_ns, 0)
        is_queued = has_launches and (delay_ns < _QUEUED_NS or launch_ns < ready_ns - _EARLY_NS)
        gap_ns, host_ns = (delay_ns, 0) if is_queued else (0, delay_ns)
        nodes.append(Node(entry, tuple(needs), gap_ns, host_ns, ()))
        releases_ns.append(min(launch_ns, start_ns) if is_queued else start_ns)
        streams.add(stream, place, end_ns)
    if not has_launches:
        return Graph(nodes, first_ns, 0, ())

    # Work that waited for the host would have left the usual gap, had it been queued.
    usual_ns = int(np.median([node.gap_ns for node in nodes if not node.host_ns] or [0]))
    host_end_ns = trace.steps[numbers[-1]].host_end_ns
    nodes = [node._replace(gap_ns=usual_ns) if node.host_ns else node for node in nodes]
    # The host's clock runs forwards, and reaches each launch in time for its work.
    gaps_ns = [node.gap_ns for node in nodes]
    latest_ns = np.minimum.accumulate((trace.start_ns[entries] - gaps_ns)[::-1])[::-1]
    times_ns = np.minimum(np.maximum.accumulate(np.subtract(releases_ns, gaps_ns)), latest_ns)
    times_ns = np.maximum.accumulate(np.append(times_ns, host_end_ns).clip(first_ns))
    own_ns = np.diff(times_ns, prepend=first_ns).tolist()
    host_needs = _synchronised(trace, rows, own_ns, times_ns.tolist())
    nodes = [
        node._replace(host_ns=own_ns[place], host_needs=host_needs.get(place, ()))
        for place, node in enumerate(nodes)
    ]
    return Graph(nodes, first_ns, own_ns[-1], host_needs.get(len(nodes), ()))


def _synchronised(
    trace: RankTrace, rows: list[tuple[int, ...]], own_ns: list[int], times_ns: list[int]
) -> dict[int, tuple[int, ...]]:
    """The work for which the host waited before each launch. Takes the waits out of `own_ns`."""
    launches_ns, streams, taken = [row[4] for row in rows], _Streams(), 0
    found: dict[int, tuple[int, ...]] = {}
    for start_ns, end_ns in trace.syncs_ns.tolist():
        place = bisect_right(launches_ns, start_ns)
        for earlier in range(taken, place):
            _, stream, _, work_end_ns, _ = rows[earlier]
            streams.add(stream, earlier, work_end_ns)
        taken = max(taken, place)
        if start_ns < times_ns[place] and (ended := streams.ended_by(end_ns).values()):
            found[place] = tuple(need for need, _ in ended)
            done_ns = max(each for _, each in ended)
            own_ns[place] = max(min(own_ns[place], times_ns[place] - done_ns), 0)
    return found
