"""Which few ranks a timeline shows, and what it calls them."""

from functools import partial

import numpy as np

from simulator.outcome.outcome import Outcome
from simulator.views.data import phases

MOST_RANKS = 16
_MOST_FAULTY = 4
_MOST_REPLICAS = 5


def faulty_ranks(outcome: Outcome) -> list[int]:
    """The ranks whose GPU or own cable a fault strikes, or a trace's late rank."""
    if outcome.late_rank is not None:
        return [outcome.late_rank]
    hit = {gpu for _, effect in outcome.struck for gpu in effect.gpus}
    return [rank for rank, gpu in enumerate(outcome.placed.gpus.tolist()) if gpu in hit]


def representatives(outcome: Outcome) -> tuple[list[int], str]:
    """At most MOST_RANKS ranks and a few faulty ones, and a sentence on how they were chosen."""
    ranks, which = _typical(outcome)
    faulty = faulty_ranks(outcome)[:_MOST_FAULTY]
    if set(faulty) <= set(ranks):
        return ranks, which
    ranks = sorted({*ranks, *faulty}, key=lambda rank: (pp_rank(outcome, rank), rank))
    odd = "faulty ones" if outcome.late_rank is None else "the late one"
    return ranks, f"{len(ranks)} of {outcome.gpus:,} ranks: {odd}, and others that differ."


def _typical(outcome: Outcome) -> tuple[list[int], str]:
    gpus, stages = outcome.gpus, outcome.stages
    pp = len(stages)
    if gpus <= 8 or (gpus <= MOST_RANKS and (pp == gpus or not outcome.coordinates)):
        return sorted(range(gpus), key=lambda rank: phases.pool_of(outcome, rank)), ""
    if len(outcome.writings) > 1 or len(outcome.pools) > 1:
        return _replicas_and_trainers(outcome)
    if pp > 1:
        if outcome.even_step_s and outcome.coordinates["dp"].any() and 2 * pp <= MOST_RANKS:
            work = [sum(map(partial(_compute_ns, outcome), each)) for each in stages.T.tolist()]
            ranks = stages.T[[np.argmax(work), np.argmin(work)]].ravel().tolist()
            which = "the pipeline with the most work, then the one with the least"
            return list(dict.fromkeys(ranks)), f"{len(set(ranks))} of {gpus:,} ranks: {which}."
        # The whole pipeline of a faulty rank shows how the fault spreads.
        own = np.argwhere(np.isin(stages, faulty_ranks(outcome)[:1]))[:, 1]
        stages = stages[:, own] if len(own) else stages
        ranks = [_busiest(outcome, stage.tolist()) for stage in _spread(stages)]
        some = "" if len(ranks) == pp else f"{len(ranks)} of "
        which = f"one each from {some}the {pp} pipeline (pp) ranks"
        return ranks, f"{len(ranks)} of {gpus:,} ranks: {which}."
    # Classes differ in their place in the network, which need not show in their timelines.
    looks: dict[tuple[object, ...], int] = {}
    for each in outcome.classes:
        looks.setdefault((each.end_ns, *sorted(each.time_ns.items())), each.rank)
    distinct = list(looks.values())
    if len(distinct) == 1:
        return distinct, f"Rank {distinct[0]} of {gpus:,}; the others spend their time alike."
    ranks = _spread(np.array(distinct)).tolist()
    if (busiest := _busiest(outcome, distinct)) not in ranks:
        ranks = sorted([*ranks[:-1], busiest])
    return ranks, f"{len(ranks)} of {gpus:,} ranks, chosen among those that differ."


def _replicas_and_trainers(outcome: Outcome) -> tuple[list[int], str]:
    """Generating ranks from the first to finish to the last, then one of each trainer's stage."""
    by_tail = {outcome.tail_s(rank): rank.rank for rank in reversed(outcome.pools[0])}
    in_order = np.array([by_tail[tail_s] for tail_s in sorted(by_tail, reverse=True)])
    ranks = _spread(in_order, _MOST_REPLICAS).tolist()
    which = "replicas from the first to finish generating to the last" if ranks[1:] else "a replica"
    stages = [s for s in _spread(outcome.stages, MOST_RANKS // 2) if not np.isin(ranks, s).any()]
    ranks += [_busiest(outcome, stage.tolist()) for stage in stages]
    if stages:
        which += ", then the trainer" if outcome.pools[1:] else ", then other stages"
    return ranks, f"{len(ranks)} of {outcome.gpus:,} ranks: {which}."


def _spread(items: np.ndarray, most: int = MOST_RANKS) -> np.ndarray:
    places = np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)
    return np.asarray(items[places])


def _busiest(outcome: Outcome, ranks: list[int]) -> int:
    """The rank that computes longest, so that a straggler is the one shown."""
    return max(ranks, key=partial(_compute_ns, outcome))


def _compute_ns(outcome: Outcome, rank: int) -> int:
    return outcome.figures(rank).time_ns.get("compute", 0)


def rank_title(outcome: Outcome, rank: int) -> str:
    """The title of a rank's row, with its rank in the pipeline if that differs from its number."""
    title = f"rank {outcome.rank_numbers[rank]}" + " (late)" * (rank == outcome.late_rank)
    if len(outcome.stages) in (1, outcome.gpus) or rank not in outcome.stages:
        return title
    return f"{title} · pp rank {pp_rank(outcome, rank)}"


def pp_rank(outcome: Outcome, rank: int) -> int:
    """A rank that only generates is in no stage, and comes before them all."""
    return int(np.argwhere(outcome.stages == rank)[:, 0].max(initial=-1))
