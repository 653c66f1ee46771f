"""A program or a block, priced for one GPU and laid out for replay."""

from functools import cache

from schedules.ops import MAIN, Block, Instruction, Op, Program, Transfer
from simulator.cost.model import CostModel
from simulator.engine.inputs import to_ns
from simulator.engine.system import Seat


class Script:
    """Each issue's task is a time in ns, the seat in which it transfers, or a block's script."""

    def __init__(
        self, instructions: tuple[Instruction, ...], tasks: "list[int | Seat | Script]"
    ) -> None:
        self.instructions, self.tasks = instructions, tasks
        self.needs: list[tuple[int, ...]] = []
        self.frees: list[list[int]] = [[] for _ in instructions]
        self.seats = frozenset(task for task in tasks if isinstance(task, tuple))
        last: dict[object, int] = {}
        needs, frees = self.needs, self.frees
        for index, (instruction, task) in enumerate(zip(instructions, tasks)):
            need = instruction.after
            # Transfers of one communicator run in turn, whichever streams they are on.
            for queue in (
                (instruction.op.stream, task) if type(task) is tuple else (instruction.op.stream,)
            ):
                before = last.get(queue)
                if before is not None and before not in need:
                    need += (before,)
                last[queue] = index
            needs.append(need)
            for before in need:
                frees[before].append(index)
        self.waiting = list(map(len, needs))
        self.roots = [index for index, count in enumerate(self.waiting) if not count]

    def collective_gates(self) -> list[int]:
        """For each collective off the main stream, the last main issue that it follows. Sorted."""
        side = [
            i
            for i, (instruction, task) in enumerate(zip(self.instructions, self.tasks))
            if type(task) is tuple and instruction.op.stream != MAIN
        ]
        ops = {op for op in {self.instructions[i].op for i in side} if is_collective(op)}
        collectives = [i for i in side if self.instructions[i].op in ops] if ops else []
        gates: dict[int, int] = {}
        for index in side if collectives else ():
            gates[index] = max((gates.get(need, need) for need in self.needs[index]), default=-1)
        return sorted(gates[index] for index in collectives)


def is_collective(op: Op) -> bool:
    return isinstance(op, Transfer) and op.is_collective


class Scripts:
    """Prices each distinct op, block and program once."""

    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._task = cache(self._price)
        self.of = cache(self._script)

    def _script(self, program: Program) -> Script:
        task = self._task
        return Script(
            program.instructions, [task(instruction.op) for instruction in program.instructions]
        )

    def _price(self, op: Op) -> int | Seat | Script:
        if not isinstance(op, Block):
            return _task(op, self._cost_model.op_s(op))
        times_s = self._cost_model.block_s(op)
        return Script(
            op.instructions,
            [_task(instruction.op, t) for instruction, t in zip(op.instructions, times_s)],
        )


def _task(op: Op, time_s: float) -> int | Seat:
    return (op.role, op.receives) if isinstance(op, Transfer) else to_ns(time_s)
