"""The time that computing loses to the SMs that collectives borrow beside it.

In a span that holds both a compute and a collective, the GPU must do all of the compute, and is
slowed for as long as the collective runs, wherever in the span that is.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from schedules.ops import Transfer
from simulator.engine.lower import COMPUTE, Lowered, split
from simulator.studies.plan.bounds.communication import Transfers, durations_ns
from topologies.network import Floats, Ints

_STREAM = "dp"  # whose collectives run in turn, so that their times add up


def block_times_ns(block: Lowered, transfers: Transfers) -> list[float]:
    """Each op's least time. A collective that starts with a compute stands for the two of them.

    That is safe because every later op of a pass also follows the compute.
    """
    times_ns: list[float] = durations_ns(block, transfers.time_ns).tolist()
    beside = np.flatnonzero(block.borrows_sms[:-1] & (block.kind[1:] == COMPUTE)).tolist()
    if beside:
        main, needs, needed_by = block.on_main, block.needs, block.needed_by
        awaited = np.where(main, 0, _first_waiting(block))
        held_up = set(needed_by[awaited[needs] > needed_by + 1].tolist())
        for index in set(beside) - held_up:
            op, own_ns = block.ops[block.op[index]], times_ns[index]
            assert isinstance(op, Transfer)
            times_ns[index] = max(own_ns, times_ns[index + 1] + transfers.sm_share(op) * own_ns)
    return times_ns


def _first_waiting(code: Lowered) -> Ints:
    """The first op of the main stream that needs each instruction, or the number of them."""
    first, by_main = np.full(len(code), len(code)), code.on_main[code.needed_by]
    np.minimum.at(first, code.needs[by_main], code.needed_by[by_main])
    return first


class Chains(NamedTuple):
    """A program as nodes of a longest path."""

    needs: list[list[int]]
    times_ns: list[float]
    node: Ints  # of each instruction


def with_borrowing(
    program: Lowered,
    times_ns: Floats,
    first: int,
    transfers: Transfers,
) -> Chains:
    """The nodes of a program whose instructions take these times, numbered from `first`.

    A second chain of nodes beside the main stream adds up the computing and what it loses to
    data-parallel collectives. A longest path may join that chain, or leave it, at any op.
    """
    of_ops = [
        transfers.sm_share(x) if isinstance(x, Transfer) and x.stream == _STREAM else 0
        for x in program.ops
    ]
    shares = np.array(of_ops)[program.op] * program.borrows_sms
    is_stop = program.on_main & (times_ns > 0) & shares.any()
    node = first + np.arange(len(program)) + 2 * is_stop.cumsum()
    counts, own_ns = np.zeros(node[-1] + 1 - first, int), np.zeros(node[-1] + 1 - first)
    counts[node - first], own_ns[node - first] = np.diff(program.need_starts), times_ns
    needs = split(node[program.needs], np.append(0, counts.cumsum()))
    if len(stops := np.flatnonzero(is_stop)):
        borrowers = np.flatnonzero(shares)
        begun_ns, ended_ns = _lost_by(program, stops, borrowers, (shares * times_ns)[borrowers])
        work_ns = _work_ns(program, transfers.time_ns, shares.max())[stops]
        # Before each stop comes a node that joins the chain, and then the chain's own.
        at = node[stops] - first
        own_ns[at[1:] - 2] = (ended_ns - begun_ns - work_ns)[:-1]
        own_ns[at - 1] = np.append(0, work_ns[:-1]) + np.diff(ended_ns, prepend=0)
        for last, stop in pairwise(node[stops].tolist()):
            needs[stop - first - 2].append(last)
            needs[stop - first - 1] += last - 1, stop - 2
            needs[stop - first].append(stop - 1)
    return Chains(needs, own_ns.tolist(), node)


def _lost_by(
    program: Lowered, stops: Ints, borrowers: Ints, lost_ns: Floats
) -> tuple[Floats, Floats]:
    """Sums the loss to collectives that may begin before each stop ends, and that precede it."""
    needs, needed_by, main = program.needs, program.needed_by, program.on_main
    follows = np.full(len(program), -1)
    np.maximum.at(follows, needed_by[main[needs]], needs[main[needs]])
    after = np.maximum.accumulate(follows[borrowers])
    before = np.minimum.accumulate(_first_waiting(program)[borrowers][::-1])[::-1]
    sums_ns = np.append(0, lost_ns.cumsum())
    return sums_ns[after.searchsorted(stops)], sums_ns[before.searchsorted(stops, "right")]


def _work_ns(code: Lowered, transfer_ns: Callable[[Transfer], int], share: float) -> Floats:
    """Each instruction's time on the main stream. Nothing is lost beside a blocking transfer."""
    inner_ns = np.array([*(_work_ns(block, transfer_ns, share).sum() for block in code.blocks), 0])
    own_ns = share * code.duration_ns + (1 - share) * durations_ns(code, transfer_ns)
    return np.asarray((own_ns + inner_ns[code.block]) * code.on_main)
