"""A traced run's kernels and collectives, as programs that the engine can replay."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedules.ops import MAIN, Compute, Instruction, Op, Program, Transfer, Workload
from simulator.engine.inputs import NS, Placed
from simulator.errors import refuse
from simulator.measured.traces.graph import Node, graph_of
from simulator.measured.traces.labels import KERNEL
from simulator.measured.traces.matching import Match
from simulator.measured.traces.rank_trace import RankTrace
from simulator.measured.traces.run import TracedRun
from simulator.scenario.resolve.clusters import hardware_of
from topologies.collectives.plans import KINDS
from topologies.routing.router import Router

MOST_OPS = 300_000  # of all ranks in the steps that are replayed or drawn
_HOST = "host"


class TimeFactors(NamedTuple):
    """What multiplies the recorded times of one rank."""

    host: float = 1.0
    kernels: float = 1.0
    transfers: float = 1.0


class TracedPrograms:
    """Writes the programs of some consecutive steps that all ranks have."""

    def __init__(self, run: TracedRun, step_names: Sequence[str]) -> None:
        self.run, self.graphs = run, [graph_of(trace, step_names) for trace in run.traces]
        self.match_of = {member: match for match in run.matches for member in match.members}
        starts_ns = [graph.start_ns + ns for graph, ns in zip(self.graphs, run.offsets_ns)]
        first_ns = min(starts_ns)
        self.starts_ns = [each - first_ns for each in starts_ns]
        self.free_links: Router = hardware_of({"preset": "ideal", "gpus": len(run.traces)}).router()
        self._streams = list(map(_stream_names, run.traces))
        self._groups: dict[str, set[tuple[int, ...]]] = {}

    def op(self, place: int, node: Node, factors: TimeFactors) -> Op:
        """The op of a node. Links are unlimited, so a transfer's whole time is its delay."""
        trace, entry = self.run.traces[place], node.entry
        label, stream = trace.labels[trace.label[entry]], self._streams[place][trace.stream[entry]]
        if not label.collective:
            time_ns = float(trace.end_ns[entry] - trace.start_ns[entry])
            time_ns *= factors.kernels if label.work == KERNEL else 1
            return Compute(name=label.name, stream=stream, time_s=(time_ns + node.gap_ns) / NS)
        match, each = self.match_of[place, entry], label.collective
        time_ns = match.shortest_ns + match.transfer_ns * (factors.transfers - 1) + node.gap_ns
        return Transfer(
            name=each.kind.replace("_", "-"),
            stream=stream,
            kind=each.kind if each.kind in KINDS and each.kind != "send_recv" else "broadcast",
            size_bytes=each.size_bytes or 0,
            role=self._role(match, stream),
            axis=each.axis,
            delay_s=time_ns / NS,
        )

    def _role(self, match: Match, stream: str) -> str:
        places = tuple(place for place, _ in match.members)
        role = f"{match.collective.group} {places}" if len(places) > 1 else f"alone on {stream}"
        self._groups.setdefault(role, set()).add(places)
        return role

    def with_host(self, place: int, factors: TimeFactors) -> Program:
        """A rank's program, in which ops on a stream of their own stand for the host."""
        graph, has_launches = self.graphs[place], self.run.traces[place].has_launches
        instructions: list[Instruction] = []

        def host(time_ns: float, needs: Sequence[int], stream: str = _HOST) -> None:
            op = Compute(name=_HOST, stream=stream, time_s=factors.host * time_ns / NS)
            instructions.append(Instruction(op, tuple(map(_instruction_of, needs))))

        host(self.starts_ns[place], ())
        for node in graph.nodes:
            op, needs = self.op(place, node, factors), map(_instruction_of, node.needs)
            if has_launches:
                host(node.host_ns, node.host_needs)
            else:  # all that is known is how long it was held up once it was ready
                host(node.host_ns, node.needs, op.stream)
            instructions.append(Instruction(op, (*needs, len(instructions) - 1)))
        host(graph.last_host_ns, graph.last_host_needs)
        return Program(tuple(instructions))

    def placed(self, programs: Sequence[Program]) -> Placed:
        groups = {role: np.array(sorted(rows)) for role, rows in self._groups.items()}
        ranks = np.arange(len(programs))
        return Placed(Workload(tuple(programs), ranks, groups), ranks)


def _instruction_of(node: int) -> int:
    """A program opens with one op of the host, and then has another before each node's own."""
    return 2 * node + 2


def _stream_names(trace: RankTrace) -> dict[int, str]:
    """The stream that computes most is the main one."""
    durations_ns = trace.end_ns - trace.start_ns
    main = int(np.bincount(trace.stream, durations_ns * (trace.work == KERNEL)).argmax())
    others = [each for each in np.unique(trace.stream).tolist() if each != main]
    return {main: MAIN} | {each: f"stream {n}" for n, each in enumerate(others, 2)}


def common_steps(run: TracedRun) -> list[tuple[str, int]]:
    """The steps that all ranks have, each with its number of ops."""
    counts = [
        dict(
            zip((s.name for s in t.steps), np.bincount(t.step + 1, minlength=len(t.steps) + 1)[1:])
        )
        for t in run.traces
    ]
    names = [name for name in counts[0] if all(name in each for each in counts)]
    steps = [(name, sum(int(each[name]) for each in counts)) for name in names]
    if not steps or steps[0][1] > MOST_OPS:
        cause = (
            f"no step that all ranks have is under the limit of {MOST_OPS:,} ops to replay or draw"
        )
        raise refuse("", cause, "give fewer ranks, or leave out --what-if and --out")
    return steps
