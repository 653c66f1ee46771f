"""A rank's record with its blocks unpacked, as arrays in program order."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from schedules.ops import Instruction, Op
from schedules.pipelines.actions import Action, Pair
from simulator.engine.clock import NEVER
from simulator.engine.scripts import Script
from simulator.engine.tracks import Track
from topologies.network import Ints


class Timeline(NamedTuple):
    """An entry for each op that was reached. An abort, or the GPU's death, cuts the last short."""

    ops: list[Op]  # the distinct ones
    op: Ints  # an index into them
    outer: Ints  # the issue in the program
    inner: Ints  # the issue in its block, or -1
    posted_ns: Ints
    start_ns: Ints
    end_ns: Ints


class Label(NamedTuple):
    stage: int | None
    microbatch: int | None
    phase: str
    layer: int | None


def timeline_of(track: Track, end_ns: int) -> Timeline:
    numbers: dict[Op, int] = {}

    @cache
    def ops_in(script: Script) -> Ints:
        ops = [instruction.op for instruction in script.instructions]
        for op in dict.fromkeys(ops):
            numbers.setdefault(op, len(numbers))
        return np.fromiter(map(numbers.__getitem__, ops), int)

    # One table holds the track and each distinct block in it. An issue is a run of its rows.
    instructions, blocks = len(track.posted), list(track.inner)
    inners, block_shifts_ns = zip(*track.inner.values()) if blocks else ((), ())
    parts = list(dict.fromkeys([track, *inners]))
    number = {part: place for place, part in enumerate(parts)}
    part_sizes = np.array([len(part.posted) for part in parts])
    part_of = np.fromiter(map(number.__getitem__, inners), int)
    rows, sizes, shifts_ns = (
        np.arange(instructions),
        np.ones(instructions, int),
        np.zeros(instructions, np.int64),
    )
    rows[blocks] = (part_sizes.cumsum() - part_sizes)[part_of]
    sizes[blocks], shifts_ns[blocks] = part_sizes[part_of], block_shifts_ns
    outer = np.repeat(np.arange(len(sizes)), sizes)
    row = (rows - sizes.cumsum() + sizes)[outer] + np.arange(len(outer))

    op = np.concatenate([ops_in(part.script) for part in parts])[row]
    place = np.where(row < instructions, -1, row - rows[outer])
    table = [list(chain(*each)) for each in zip(*((t.posted, t.start, t.end) for t in parts))]
    times = np.array(table, np.int64).take(row, axis=1) + shifts_ns[outer]
    if track.left:
        died_ns, reached = track.rank.died_ns, times[0] != NEVER
        cut_ns = end_ns if died_ns is None else times.max(axis=0, initial=died_ns)
        times = np.where(times == NEVER, cut_ns, times)[:, reached]
        op, outer, place = op[reached], outer[reached], place[reached]
    return Timeline(list(numbers), op, outer, place, *times)


def labels_of(track: Track, timeline: Timeline) -> Iterator[Label]:
    for outer, inner in zip(timeline.outer.tolist(), timeline.inner.tolist()):
        instruction = track.script.instructions[outer]
        yield label_of(
            instruction, track.inner[outer][0].script.instructions[inner] if inner >= 0 else None
        )


def label_of(instruction: Instruction, inner: Instruction | None) -> Label:
    """Of an issue of a program, or of one inside the block that it issues."""
    action: Action | None
    if isinstance(instruction.step, Pair):
        action = (
            instruction.step.forward if inner and inner.phase == "F" else instruction.step.backward
        )
    else:
        action = instruction.step
    if action is None:
        return Label(None, None, "", None)
    if inner is None or inner.layer is None:
        return Label(action.stage, action.microbatch, action.kind, None)
    return Label(
        action.stage, action.microbatch, inner.phase, (instruction.layer or 0) + inner.layer
    )
