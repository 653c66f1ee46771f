"""V-shaped schedules that need less memory than 1F1B (Qi et al., 2024, arXiv:2405.15362).

A *building block* gives each pass of one microbatch a time slot, and is repeated every six slots.
The shorter the block, the fewer microbatches are alive at once.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, count
from math import inf

from schedules.pipelines.actions import Orders
from schedules.pipelines.search.problem import Cost, PassOrders, as_actions, problem_of
from schedules.pipelines.search.timing import moved_up, timed

_PERIOD = 6  # a rank runs two forwards, two input gradients and two weight gradients a microbatch


def v_half(p: int, m: int, v: int) -> Orders:
    """About half of 1F1B's activations and half of its bubble (Qi et al., 2024)."""
    return _repeated(p, m, down=2, turn=4 if p % 2 == 0 else 1)


def v_min(p: int, m: int, v: int) -> Orders:
    """About a third of 1F1B's activations, for two thirds of its bubble (Qi et al., 2024)."""
    return _repeated(p, m, down=1, turn=3 if p % 3 == 0 else 1)


@lru_cache(4)
def _repeated(p: int, m: int, down: int, turn: int) -> Orders:
    """Passes are `down` slots apart on the way down the ranks, and one apart on the way up.

    The backward begins `turn` slots after the last forward, so that no passes of a rank collide.
    """
    ranks = [*range(p), *reversed(range(p))]
    gaps = [down] * (p - 1) + [1] * p
    slots = list(accumulate([0, *gaps, turn, *gaps]))
    slot = {3 * s: slots[s] for s in range(2 * p)} | {
        3 * s + 1: slots[-1 - s] for s in range(2 * p)
    }
    for stage in reversed(range(2 * p)):  # each weight gradient takes the next free slot
        taken = {at % _PERIOD for n, at in slot.items() if ranks[n // 3] == ranks[stage]}
        later = count(slot[3 * stage + 1] + 1)
        slot[3 * stage + 2] = next(at for at in later if at % _PERIOD not in taken)

    problem = problem_of(ranks, [Cost(1, 1), Cost(1), Cost(1, -1)] * 2 * p, m, [inf] * p)
    orders = [
        [n for _, n in sorted((slot[n] + _PERIOD * i, n) for n in own for i in range(m))]
        for own in problem.passes_of
    ]
    problem = replace(problem, room_bytes=[max(map(problem.peak_of, orders))] * p)

    def gaps_filled(orders: PassOrders) -> PassOrders:
        squeezed = timed(problem, orders)
        assert squeezed, "passes in the order of their slots cannot deadlock"
        return moved_up(problem, squeezed).orders

    # The warm-up and the cool-down have gaps, which other passes can fill within the same memory.
    return as_actions(gaps_filled([_weights_last(order) for order in gaps_filled(orders)]))


def _weights_last(order: list[int]) -> list[int]:
    """After a rank's last forward, no weight gradient is needed to free memory."""
    end = 1 + max(position for position, n in enumerate(order) if n % 3 == 0)
    return order[:end] + sorted(order[end:], key=lambda n: n % 3)
