"""A rank's record with its blocks expanded, as arrays in program order."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedules.ops import Op
from schedules.pipelines.actions import Action, ScheduleItem
from simulator.engine.lower import BLOCK, PHASES, Lowered, MemoryChanges
from simulator.engine.record import NEVER, RankRecord, Record
from topologies.network import Ints


class Expansion:
    """A program with each block replaced by its ops. Ranks that share a program share this too."""

    def __init__(self, program: Lowered) -> None:
        self.program = program
        self._parts = program, *program.blocks
        numbers: dict[Op, int] = {}
        self._numbers = [
            np.array([numbers.setdefault(op, len(numbers)) for op in part.ops], np.int64)
            for part in self._parts
        ]
        self.ops = list(numbers)
        sizes = np.array([*map(len, program.blocks), 1])[program.block]
        firsts = sizes.cumsum() - sizes
        self.outer = np.arange(len(program)).repeat(sizes)
        self.own = np.flatnonzero(program.kind != BLOCK)
        # The entries of the program's own ops, then those of each block, with a row for each use.
        self.entries = [firsts[self.own]] + [
            firsts[uses, None] + np.arange(len(block))
            for block, uses in zip(program.blocks, program.block_uses)
        ]
        ops = [numbers[part.op] for part, numbers in zip(self._parts, self._numbers)]
        self.op = self.spread(ops[0][self.own], ops[1:])
        # These two have an item for each distinct op.
        self.kind, self.activity = np.empty((2, len(self.ops)), np.int64)
        for part, op in zip(self._parts, ops):
            self.kind[op], self.activity[op] = part.kind, part.activity

    def spread(self, own: Ints | int, of_blocks: list[Ints]) -> Ints:
        """A value for each entry, from those of the program's own ops and of each block's."""
        values = np.empty(len(self.outer), np.int64)
        for entries, each in zip(self.entries, (own, *of_blocks)):
            values[entries] = each
        return values

    @cached_property
    def memory(self) -> MemoryChanges:
        """The change in memory that each distinct op makes."""
        _, rows = np.unique(np.concatenate(self._numbers), return_index=True)
        columns = zip(*(part.memory for part in self._parts))
        return MemoryChanges(*(np.concatenate(column)[rows] for column in columns))


NO_LAYER = -2


class Timeline(NamedTuple):
    """An entry for each op that was reached. An abort, or the GPU's death, cuts the last short."""

    expansion: Expansion
    reached: Ints | slice  # these entries among the expansion's
    op: Ints  # an index into `ops`
    outer: Ints  # the instruction in the program
    posted_ns: Ints
    start_ns: Ints
    end_ns: Ints

    @property
    def ops(self) -> list[Op]:
        """The distinct ones."""
        return self.expansion.ops

    @property
    def kind(self) -> Ints:
        return self.expansion.kind[self.op]


class Labels(NamedTuple):
    """What each entry of a timeline belongs to, with -1 for nothing."""

    steps: list[ScheduleItem]
    actions: list[Action]
    step: Ints  # its pass, or pair of passes
    action: Ints  # its pass
    phase: Ints  # an index into PHASES
    layer: Ints  # −1 is the embedding


def timeline_of(record: Record, rank: RankRecord, expansion: Expansion) -> Timeline:
    """The times of all the rank's ops, given the expansion of its program."""
    program, own = expansion.program, record.program_times(rank)
    times = np.empty((3, len(expansion.outer)), np.int64)
    for column, values in zip(times, own):
        column[expansion.entries[0]] = values[expansion.own]
    for block, uses, entries in zip(program.blocks, program.block_uses, expansion.entries[1:]):
        rows, began_ns = rank.block_rows[uses], own.start_ns[uses, None]
        if block not in record.times:
            times[:, entries] = NEVER
        for column, table in zip(times, record.times.get(block, ())):
            inside = table[rows]
            if rank.finished:
                column[entries] = inside + began_ns
            else:
                happened = (inside != NEVER) & (rows >= 0)[:, None]
                column[entries] = np.where(happened, inside + began_ns, NEVER)
    reached: Ints | slice = slice(None)
    if not rank.finished:
        died_ns, reached = rank.died_ns, np.flatnonzero(times[0] != NEVER)
        cut_ns = record.end_ns if died_ns is None else times.max(axis=0, initial=died_ns)
        times = np.where(times == NEVER, cut_ns, times)[:, reached]
    return Timeline(expansion, reached, expansion.op[reached], expansion.outer[reached], *times)


def labels_of(timeline: Timeline) -> Labels:
    """The pass, phase and layer of each entry."""
    expansion, reached = timeline.expansion, timeline.reached
    blocks, (steps, step, _, base) = expansion.program.blocks, expansion.program.labels
    phase = expansion.spread(0, [block.labels.phase for block in blocks])[reached]
    layer = expansion.spread(-1, [block.labels.layer for block in blocks])[reached]
    step, base = step[timeline.outer], base[timeline.outer]
    actions: dict[Action, int] = {}
    halves = [[actions.setdefault(s.actions[n], len(actions)) for n in (0, -1)] for s in steps]
    both = np.array([*halves, [-1, -1]])[step]
    action: Ints = np.where(phase == PHASES.index("F"), both[:, 0], both[:, 1])
    of_action = np.array([*(PHASES.index(each.kind) for each in actions), 0])[action]
    in_layer = (phase > 0) & (action >= 0)  # a block's layers count from its first, up or down
    phase, layer = np.where(in_layer, phase, of_action), np.where(in_layer, base + layer, NO_LAYER)
    return Labels(steps, list(actions), step, action, phase, layer)
