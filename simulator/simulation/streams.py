"""A job's programs as flat lists of `simulator.ops`, which replay to the same nanosecond.

Blocks are written out: what a block's start and end implied becomes `after`, and the host's
synchronisation at a block becomes an op. A list is made when it is first read, and alike ranks
share it until one is changed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from functools import cache, partial
from typing import Any

from schedules import ops as plain
from schedules.ops import MAIN, Block, Compute, Instruction, Memory, Program, Transfer
from schedules.pipelines.actions import ScheduleItem
from simulator.cost.model import CostModel
from simulator.engine.host import NO_SYNC
from simulator.engine.inputs import NS, to_ns
from simulator.engine.lower import Lowered, Lowering
from simulator.errors import Problem
from simulator.interpreter import gc_paused
from simulator.ops import STEP_END, WARMUP_END, Groups, Op
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.choice import with_searched_schedules
from simulator.simulation.placed import placed
from simulator.simulation.size import size_of
from simulator.simulation.sources import AnySetup

Ops = tuple[Op, ...]
_SHOWN = 40  # ops, when a program is printed


class SharedProgram(MutableSequence[Op]):
    """One rank's list of ops. It holds no copy of its own until it is changed."""

    def __init__(self, shared: Callable[[], Ops]) -> None:
        self.shared = shared
        self._own: list[Op] | None = None

    @property
    def is_changed(self) -> bool:
        return self._own is not None

    def _read(self) -> Sequence[Op]:
        return self.shared() if self._own is None else self._own

    def _written(self) -> list[Op]:
        if self._own is None:
            self._own = list(self.shared())
        return self._own

    def __len__(self) -> int:
        return len(self._read())

    def __iter__(self) -> Iterator[Op]:
        return iter(self._read())

    def __getitem__(self, index: Any) -> Any:
        found = self._read()[index]
        return list(found) if isinstance(index, slice) else found

    def __setitem__(self, index: Any, value: Any) -> None:
        self._written()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._written()[index]

    def insert(self, index: int, value: Op) -> None:
        self._written().insert(index, value)

    def __add__(self, other: Iterable[Op]) -> list[Op]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Op]) -> list[Op]:
        return [*other, *self]

    def __repr__(self) -> str:
        lines = [f"{number:>3} {op!r}" for number, op in enumerate(self[:_SHOWN])]
        return "\n".join(lines + [f"... {len(self):,} ops in all"] * (len(self) > _SHOWN))


class JobPrograms(list[SharedProgram]):
    """A program for each GPU, up to the job's last, with the `cluster` that they are for."""

    def __init__(
        self,
        programs: Iterable[SharedProgram],
        cluster: Hardware,
        groups: Sequence[Groups],
        op_count: int,
        warnings: Sequence[Problem] = (),
    ) -> None:
        super().__init__(programs)
        self.cluster, self.groups = cluster, groups
        self.op_count = op_count  # of all the ranks as they were made, known without making them
        self.warnings = warnings  # what the scenario has, and its ops cannot say

    def map(self, change: Callable[[list[Op]], Iterable[Op]]) -> "JobPrograms":
        """Programs that `change` has rewritten. It is called once for ranks that are alike."""

        def changed(ops: Iterable[Op]) -> Callable[[], Ops]:
            return partial(tuple, tuple(change(list(ops))))

        once = cache(lambda shared: changed(shared()))
        made = [changed(each) if each.is_changed else once(each.shared) for each in self]
        return JobPrograms(map(SharedProgram, made), self.cluster, self.groups, self.op_count)

    def __repr__(self) -> str:
        kinds = len({id(each) if each.is_changed else each.shared for each in self})
        return f"<the programs of {len(self):,} ranks, {kinds:,} of them distinct>"


def programs_of(setup: AnySetup) -> JobPrograms:
    """The first job's ops, priced for its GPUs. A rank takes the number of its GPU."""
    with gc_paused(), setup.source.locating():
        if isinstance(setup, Setup):
            setup = with_searched_schedules(setup)  # which may add a warm-up step
            job, steps = placed(setup), setup.steps
        else:
            job, steps = setup.placed(), setup.steps
    workload, gpus = job.workload, job.gpus.tolist()
    groups = {
        role: Groups(role, job.gpus[rows], job.cost_model) for role, rows in workload.groups.items()
    }
    lowering = cache(lambda kind: Lowering(job.cost_model.on(kind)))

    def flat(program: Program, kind: Any) -> Ops:
        with gc_paused():
            writer = _Writer(groups, job.cost_model.on(kind))
            return writer.write(program, lowering(kind).of(program), setup.warmup_steps, steps)

    shared = cache(lambda *key: cache(partial(flat, *key)))
    own = [workload.programs[number] for number in workload.program_of.tolist()]
    made = {gpu: shared(program, setup.hardware.gpu(gpu)) for gpu, program in zip(gpus, own)}
    programs = (SharedProgram(made.get(gpu, tuple)) for gpu in range(max(gpus) + 1))
    warnings = [
        setup.source.locate(Problem(key, cause))
        for key, cause, is_there in (
            ("faults", "are not part of the ops, which are a healthy run's", setup.scenario.faults),
            ("jobs", "these are the first job's ops", setup.neighbours),
        )
        if is_there
    ]
    return JobPrograms(programs, setup.hardware, list(groups.values()), size_of(own).ops, warnings)


class _Writer:
    """Writes out one program."""

    def __init__(self, groups: Mapping[str, Groups], costs: CostModel) -> None:
        self._groups, self._ops = groups, list[Op]()
        self._launch_s = cache(lambda op: to_ns(costs.launch_s(op)) / NS)
        self._fields = cache(self._fields_of)
        self._last: dict[str, Op] = {}  # on each stream
        self._draining: Ops = ()  # the main stream waits for these, with which a block ended

    def write(self, program: Program, lowered: Lowered, warmup_steps: int, steps: int) -> Ops:
        self._add({"kind": "memory", "name": "resident", "takes": program.resident})
        in_blocks = {op.stream for block in lowered.blocks for op in block.ops} - {MAIN}
        kinds = [WARMUP_END] * warmup_steps + [STEP_END] * steps
        # A trace that we wrote holds all its steps in one, so they share its end.
        marks = [*program.step_ends, *program.step_ends[-1:] * len(kinds)]
        ends: list[Ops] = []
        for index, (op, after, action, *_) in enumerate(program.instructions):
            needs = [need for each in after for need in ends[each]]
            if isinstance(op, Block):
                sync_ns = NO_SYNC if lowered.sync_ns is None else int(lowered.sync_ns[index])
                block = lowered.blocks[lowered.block[index]]
                ends.append(self._block(program.instructions[index], block, needs, sync_ns))
            else:
                fields = self._fields(op, int(lowered.duration_ns[index]))
                # A block's streams are its own, whatever their names.
                stream = f"{op.stream} (between passes)" if op.stream in in_blocks else op.stream
                launch_s = program.launch_s[index] if program.launch_s else None
                more = {"stream": stream, "launch_s": launch_s}
                more["syncs_host"] = op.syncs_host and bool(program.launch_s)
                ends.append((self._add(fields | more, needs, action),))
            if index + 1 in program.step_ends and len(kinds) > 1:
                for kind in (kind for kind, end in zip(kinds, marks) if end == index + 1):
                    self._add({"kind": kind, "name": kind.replace("_", " ")})
        return tuple(self._ops)

    def _block(self, use: Instruction, block: Lowered, needs: list[Op], sync_ns: int) -> Ops:
        """Write a block's ops, and return the last on each of its streams."""
        if sync_ns != NO_SYNC:
            sync = {"kind": "host", "name": "the host waits for the GPU", "syncs_host": True}
            self._add(sync, needs, use.step)
            needs = []
            if sync_ns:
                handover = {
                    "kind": "host",
                    "name": "the host prepares a pass",
                    "launch_s": sync_ns / NS,
                }
                self._add(handover, action=use.step)
        start = [*needs, *self._draining, self._last[MAIN]]
        made: list[Op] = []
        last: dict[str, Op] = {}
        for each, time_ns in zip(block.instructions, block.duration_ns.tolist()):
            op, after = each.op, [made[index] for index in each.after]
            launch_s = self._launch_s(op) if block.launches else None
            layer = None if use.layer is None or each.layer is None else use.layer + each.layer
            if op.stream not in last and (op.stream == MAIN or not after):
                after += start
            fields = self._fields(op, time_ns) | {"launch_s": launch_s, "layer": layer}
            last[op.stream] = self._add(fields, after, use.step)
            made.append(last[op.stream])
        self._draining = (*self._draining, *(op for op in last.values() if op.stream != MAIN))
        return tuple(last.values())

    def _add(
        self, fields: dict[str, Any], needs: Iterable[Op] = (), action: ScheduleItem | None = None
    ) -> Op:
        stream = fields.get("stream", MAIN)
        if stream == MAIN:
            needs, self._draining = (*needs, *self._draining), ()
        before = self._last.get(stream)
        after = tuple(need for need in dict.fromkeys(needs) if need is not before)
        self._last[stream] = op = Op(**fields, after=after, action=action, is_from_job=True)
        self._ops.append(op)
        return op

    def _fields_of(self, op: plain.Op, time_ns: int) -> dict[str, Any]:
        fields = {name: getattr(op, name) for name in ("name", "stream", "syncs_host")}
        workspace = Memory(buffers=op.workspace_bytes if isinstance(op, Compute) else 0)
        fields |= {"takes": op.takes.plus(workspace), "frees": op.frees.plus(workspace)}
        if isinstance(op, Compute):
            return fields | {"kind": "compute", "time_s": time_ns / NS, "purpose": op.purpose}
        if not isinstance(op, Transfer):
            return fields | {"kind": "memory" if any(op.takes + op.frees) else "host"}
        groups = self._groups[op.role]
        fields |= {"ranks": groups, "transfer": op}
        if op.activity == "compute":  # a recording's kernel on a side stream
            return fields | {"kind": "compute", "time_s": op.delay_s}
        kind = ("send", "recv")[op.receives] if op.kind == "send_recv" else op.kind
        return fields | {"kind": kind, "size_bytes": op.size_bytes, "axis": op.axis}
