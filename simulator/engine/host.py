"""The host, which launches a block's ops in order and runs ahead of its GPU.

Each rank has a host clock, which carries from block to block, so cutting a pass changes nothing.
An op is not posted before the host has launched it. The host *synchronises*, and so loses its lead,
at each forward, at each pass that follows a pipeline transfer, and after an op with `syncs_host`.
Ops outside blocks cost the host nothing, unless their program states its own `launch_s`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schedules.ops import Program
from simulator.engine.inputs import to_ns
from topologies.network import Ints

ENTRY = -1  # the anchor that is the host's clock on entering the block
NO_SYNC = -1


class Launches(NamedTuple):
    """Op i of a block is not posted before the time of `anchor[i]` plus `offset_ns[i]`.

    An anchor is ENTRY, or an earlier op that synchronises the host, whose end is then its time.
    One more entry, the last, gives the host's clock on leaving the block.
    """

    anchor: Ints
    offset_ns: Ints


def launches_of(launch_ns: Ints, duration_ns: Ints, syncs: NDArray[np.bool_]) -> Launches:
    """Work out a block's launches from its ops' host and GPU times, and the host's waits."""
    anchor = np.maximum.accumulate(np.append(ENTRY, np.where(syncs, np.arange(len(syncs)), ENTRY)))
    before_ns = np.append(0, launch_ns.cumsum())
    # A compute runs while its later kernels are launched, but cannot end before the last is.
    own_ns = np.append(np.maximum(launch_ns - duration_ns, 0), 0)
    return Launches(anchor, before_ns - before_ns[anchor + 1] + own_ns)


def stated_launches(program: Program, duration_ns: Ints) -> Launches:
    """Work out the launches of a program that states the host's time for each instruction."""
    launch_ns = np.array([to_ns(each or 0) for each in program.launch_s], np.int64)
    syncs = np.array([each.op.syncs_host for each in program.instructions])
    anchor, offset_ns = launches_of(launch_ns, duration_ns, syncs)
    waits = np.array([each is not None for each in (*program.launch_s, 0)])
    return Launches(np.where(waits, anchor, ENTRY), offset_ns * waits)


def syncs_of(program: Program, block: Ints, handovers_ns: list[int], step_ns: int) -> Ints:
    """Return the host's work after it synchronises at each instruction, or NO_SYNC.

    `block` says which block each instruction runs, and `handovers_ns` has each block's own value.
    A step's first pass follows `step_ns` of other work, unless it waits for an earlier stage.
    """
    sync_ns: Ints = np.array([*handovers_ns, NO_SYNC])[block]
    uses = np.flatnonzero(block >= 0)
    passes = [program.instructions[use].step for use in uses.tolist()]
    for use, step, before in zip(uses.tolist(), passes, [None, *passes]):
        if step != before and step and step.actions[0].kind == "F" and sync_ns[use] == NO_SYNC:
            sync_ns[use] = 0
    firsts = uses.searchsorted([0, *program.step_ends[:-1]])
    for use in uses[firsts[firsts < len(uses)]].tolist():
        if handovers_ns[block[use]] == NO_SYNC:
            sync_ns[use] = step_ns
    return sync_ns
