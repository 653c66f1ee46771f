"""A traced run in the engine: replayed with one thing changed, or as a record for the views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from schedules.ops import MAIN, Compute, Instruction, Op, Program, Transfer, Workload
from simulator.engine.fold.classes import build_system
from simulator.engine.inputs import NS, Conditions, Placed
from simulator.engine.record import RankRecord, Record, Times
from simulator.errors import refuse
from simulator.measured.traces.graph import Graph, Node, graph_of
from simulator.measured.traces.labels import KERNEL
from simulator.measured.traces.matching import Match
from simulator.measured.traces.rank_trace import RankTrace
from simulator.measured.traces.run import TracedRun
from simulator.ops import KINDS
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.clusters import hardware_of
from simulator.simulation.jobs import Progress
from simulator.simulation.placed import gc_paused, run_jobs
from topologies.routing.router import Router

AS_RECORDED = "as recorded"
MOST_OPS = 300_000  # of all ranks in the steps that are replayed or drawn
_HOST = "host"


class TimeFactors(NamedTuple):
    """What multiplies the recorded times of one rank."""

    host: float = 1.0
    kernels: float = 1.0
    transfers: float = 1.0


class _Programs:
    """Writes the programs of some consecutive steps that all ranks have."""

    def __init__(self, run: TracedRun, step_names: Sequence[str]) -> None:
        self.run, self.graphs = run, [graph_of(trace, step_names) for trace in run.traces]
        self.match_of = {member: match for match in run.matches for member in match.members}
        starts_ns = [graph.start_ns + ns for graph, ns in zip(self.graphs, run.offsets_ns)]
        first_ns = min(starts_ns)
        self.starts_ns = [each - first_ns for each in starts_ns]
        self.router: Router = hardware_of({"preset": "ideal", "gpus": len(run.traces)}).router()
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
            kind=each.kind if each.kind in KINDS else "broadcast",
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


def _common_steps(run: TracedRun) -> list[tuple[str, int]]:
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


def trace_what_ifs(run: TracedRun, progress: Progress) -> list[dict[str, Any]]:
    """A row for the replay as recorded, then one for each change, the quickest first."""
    steps = _common_steps(run)
    count = int(np.cumsum([ops for _, ops in steps]).searchsorted(MOST_OPS, "right"))
    progress("finding the dependencies", None)
    programs, times_s = _Programs(run, [name for name, _ in steps[:count]]), {}
    count *= max(run.traces[0].step_count // len(run.traces[0].steps), 1)
    for change, factors in _changes(run, programs.graphs):
        progress(f"what if: {change}", None)
        with gc_paused():
            job = programs.placed([programs.with_host(*each) for each in enumerate(factors)])
            record = run_jobs(programs.router, [job], Conditions(), False, False, engine="simpy")
        ends_ns = [record.program_times(rank).end_ns for rank in record.ranks]
        # A simulated step lasts until its last rank has finished; a real one is each rank's own.
        over_ranks = np.mean if run.traces[0].has_launches else np.max
        times_s[change] = float(over_ranks([x.max() - x[0] for x in ends_ns])) / NS / count
    recorded_s = times_s[AS_RECORDED]
    return [
        {"change": change, "step_time_s": time_s, "saving": 1 - time_s / (recorded_s or 1)}
        for change, time_s in sorted(times_s.items(), key=lambda x: (x[0] != AS_RECORDED, x[1]))
    ]


def _changes(run: TracedRun, graphs: Sequence[Graph]) -> Iterator[tuple[str, list[TimeFactors]]]:
    """Each what-if, with what multiplies each rank's times in it."""
    ranks = len(run.traces)
    yield AS_RECORDED, [TimeFactors()] * ranks
    yield "no host delays", [TimeFactors(host=0)] * ranks
    yield "kernels twice as fast", [TimeFactors(kernels=0.5)] * ranks
    if run.matches:
        yield "links twice as fast", [TimeFactors(transfers=0.5)] * ranks
    if (late := run.late) is not None and (peers := _same_stage(run, late)):

        def evened(times: Sequence[float]) -> float:
            others = [times[place] for place in peers]
            return min(float(np.median(others)) / times[late], 1) if times[late] else 1

        host = evened([sum(node.host_ns for node in graph.nodes) for graph in graphs])
        kernels = evened([each.compute_s for each in run.figures])
        factors = [TimeFactors()] * ranks
        factors[late] = TimeFactors(host, kernels)
        yield "no late rank", factors


def _same_stage(run: TracedRun, place: int) -> set[int]:
    """The other ranks that share a collective with this one, apart from the pipeline's."""
    found: set[int] = set()
    for match in run.matches:
        places = {each for each, _ in match.members}
        if place in places and match.collective.axis != "pp":
            found |= places
    return found - {place}


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedOutcome(Outcome):
    """A real step, as a profiler timed it. It knows neither links nor memory."""

    numbers: Sequence[int]  # of the ranks that were traced

    @property
    def rank_numbers(self) -> Sequence[int]:
        return self.numbers


def measured_outcome(run: TracedRun) -> TracedOutcome:
    """The step of median length, with its recorded times on one clock. Nothing is replayed."""
    names = [name for name, ops in _common_steps(run) if ops <= MOST_OPS]
    lengths_ns = {step.name: step.end_ns - step.start_ns for step in run.traces[0].steps}
    name = sorted(names, key=lengths_ns.__getitem__)[len(names) // 2]
    programs = _Programs(run, [name])
    job = programs.placed(
        [
            Program(
                tuple(Instruction(programs.op(n, x, TimeFactors()), x.needs) for x in graph.nodes)
            )
            for n, graph in enumerate(programs.graphs)
        ]
    )
    system = build_system(programs.router, [job], Conditions(), False)
    shifts_ns = [ns - graph.start_ns for ns, graph in zip(programs.starts_ns, programs.graphs)]
    times = {}
    for place, (trace, rank) in enumerate(zip(run.traces, system.ranks)):
        entries = [node.entry for node in programs.graphs[place].nodes]
        posted_ns = trace.start_ns[entries] + shifts_ns[place]
        start_ns = posted_ns.copy()
        for index, entry in enumerate(entries):
            if match := programs.match_of.get((place, entry)):
                last_ns = max(run.traces[p].start_ns[e] + shifts_ns[p] for p, e in match.members)
                start_ns[index] = last_ns + match.shortest_ns - match.transfer_ns
        end_ns = np.maximum(trace.end_ns[entries] + shifts_ns[place], start_ns)
        times[rank.lowered] = Times(
            *(np.maximum(x, 0)[None] for x in (posted_ns, start_ns, end_ns))
        )
    ranks = [RankRecord(each, 0, np.full(len(each.lowered), -1), True) for each in system.ranks]
    last_ns = max(int(each.end_ns.max()) for each in times.values())
    title = run.name if name == "all" else f"{run.name}, step {name}"
    return TracedOutcome(title, Record(system, ranks, times, [], last_ns), job, numbers=run.ranks)
