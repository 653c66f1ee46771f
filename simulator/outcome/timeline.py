"""A rank's record with its blocks unpacked, as arrays in program order."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from schedules.ops import Issue, Op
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
        return np.array(
            [numbers.setdefault(issue.op, len(numbers)) for issue in script.issues], int
        )

    # Uses of one block are unpacked together.
    uses = defaultdict(list)
    for index, (inner, shift_ns) in track.inner.items():
        uses[inner.script].append((index, shift_ns, inner))
    sizes = np.ones(len(track.posted), np.int64)
    for script, used in uses.items():
        sizes[[index for index, _, _ in used]] = len(script.issues)
    outer = np.repeat(np.arange(len(sizes)), sizes)
    first = sizes.cumsum() - sizes
    op = ops_in(track.script)[outer]
    times = np.array([track.posted, track.start, track.end], np.int64).reshape(3, -1)[:, outer]
    place = np.full(len(outer), -1)
    for script, used in uses.items():
        indices, shifts_ns, inners = zip(*used)
        distinct = {inner: row for row, inner in enumerate(dict.fromkeys(inners))}
        table = np.array([[t.posted, t.start, t.end] for t in distinct], np.int64)
        rows = table[[distinct[inner] for inner in inners]] + np.array(shifts_ns)[:, None, None]
        spots = first[list(indices)][:, None] + np.arange(len(script.issues))
        times[:, spots] = rows.transpose(1, 0, 2)
        op[spots] = ops_in(script)
        place[spots] = np.arange(len(script.issues))
    reached = times[0] != NEVER
    cut_ns = end_ns if track.rank.died_ns is None else times.max(axis=0, initial=track.rank.died_ns)
    times = np.where(times == NEVER, cut_ns, times)[:, reached]
    return Timeline(list(numbers), op[reached], outer[reached], place[reached], *times)


def labels_of(track: Track, timeline: Timeline) -> Iterator[Label]:
    for outer, inner in zip(timeline.outer.tolist(), timeline.inner.tolist()):
        issue = track.script.issues[outer]
        yield label_of(issue, track.inner[outer][0].script.issues[inner] if inner >= 0 else None)


def label_of(issue: Issue, inner: Issue | None) -> Label:
    """Of an issue of a program, or of one inside the block that it issues."""
    action: Action | None
    if isinstance(issue.step, Pair):
        action = issue.step.forward if inner and inner.phase == "F" else issue.step.backward
    else:
        action = issue.step
    if action is None:
        return Label(None, None, "", None)
    if inner is None or inner.layer is None:
        return Label(action.stage, action.microbatch, action.kind, None)
    return Label(action.stage, action.microbatch, inner.phase, (issue.layer or 0) + inner.layer)
