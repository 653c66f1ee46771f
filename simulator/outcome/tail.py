"""The long tail of generation: who has finished writing, and waits for the longest response."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schedules.generation.generator import role_of
from schedules.ops import AXES, Op, Passes, Transfer
from simulator.engine.record import Record
from simulator.outcome.ranks import RankFigures
from topologies.network import Ints

GENERATION = "generation"  # the name of its phase
_ROLES = tuple(map(role_of, AXES))


class Writing(NamedTuple):
    """How one rank generates in one step. The times and counts start where it does."""

    step: int
    times_ns: Ints  # at which each stretch of passes ends
    tokens: Ints  # that it has written by then
    done_ns: int  # when its replica has written all its responses
    idle_until_ns: int  # when the last replica has, unless this rank goes on to other work first


def generates(rank: RankFigures) -> bool:
    """Whether the rank is one of the generator's, even if it is dealt no responses."""
    names = {phase.name for phase in rank.program.phases}
    return GENERATION in names or (bool(names) and "update" not in names)


def writings(record: Record, ranks: list[RankFigures]) -> dict[int, list[Writing]]:
    """Each generating class's part in every step, by its rank. A stalled job has no tail."""
    if not all(rank.finished for rank in ranks):
        return {}
    found = {r.rank: {w.step: w for w in _alone(record, r)} for r in ranks if generates(r)}
    result: dict[int, list[Writing]] = {rank: [] for rank in found}
    for step in sorted({step for own in found.values() for step in own}):
        busy = [own[step] for own in found.values() if step in own]
        start_ns, end_ns = min(int(w.times_ns[0]) for w in busy), max(w.done_ns for w in busy)
        no_responses = Writing(step, np.array([start_ns]), np.array([0]), start_ns, end_ns)
        for rank, own in found.items():
            each = own.get(step, no_responses)
            result[rank].append(each._replace(idle_until_ns=min(each.idle_until_ns, end_ns)))
    return {rank: own for rank, own in result.items() if own}


def _alone(record: Record, rank: RankFigures) -> Iterator[Writing]:
    """A rank's writing, as if it idled until its next op that takes time."""
    posted_ns, starts_ns, ends_ns = record.program_times(rank.record)
    instructions = rank.program.instructions
    for name, step, _, ops in rank.program.phases:
        if name != GENERATION:
            continue
        own = [n for n in range(ops.start, ops.stop) if is_writing(instructions[n].op)]
        if not own:
            continue
        drawn = [op.tokens if isinstance(op := instructions[n].op, Passes) else 0 for n in own]
        # A stretch's collectives follow it as one op, and it ends with them.
        lasts = np.flatnonzero(np.append(drawn, 1)[1:])
        times_ns = np.append(posted_ns[own[0]], ends_ns[own][lasts])
        tokens = np.append(0, np.cumsum(drawn)[lasts])
        later = slice(own[-1] + 1, None)
        works = (ends_ns[later] > starts_ns[later]) & (starts_ns[later] >= times_ns[-1])
        next_ns = int(starts_ns[later][works].min(initial=record.end_ns))
        yield Writing(step, times_ns, tokens, int(times_ns[-1]), next_ns)


def is_writing(op: Op) -> bool:
    """Whether the op is a stretch of a generator's passes, or stands for their collectives."""
    return isinstance(op, Passes) or (isinstance(op, Transfer) and op.role.startswith(_ROLES))
