"""Schedules in which chunk c of rank r is stage c·p + r.

Notation: p ranks, m microbatches, v chunks a rank; rank r has k = p − 1 − r ranks after it.
"""

from collections import deque
from collections.abc import Sequence

from schedules.pipelines.actions import Action, CountError, Orders, Pair, ScheduleItem


def ladder(
    p: int, m: int, v: int, r: int, group: int, warmup: int, paired: bool = False
) -> list[ScheduleItem]:
    """Run `warmup` forwards, then a forward and a backward in turn, then the last backwards.

    Microbatches go through all chunks `group` at a time.
    """
    groups = [range(first, min(first + group, m)) for first in range(0, m, group)]
    stages = range(r, p * v, p)
    forwards = [Action("F", s, i) for g in groups for s in stages for i in g]
    backwards = [Action("B", s, i) for g in groups for s in reversed(stages) for i in g]
    order: list[ScheduleItem] = list(forwards[:warmup])
    for forward, backward in zip(forwards[warmup:], backwards):
        order += [Pair(forward, backward)] if paired else [forward, backward]
    return [*order, *backwards[max(0, m * v - warmup) :]]


def lagged(order: list[ScheduleItem], lag: int) -> list[ScheduleItem]:
    """Split every backward, and run each weight gradient `lag` input gradients later."""
    split: list[ScheduleItem] = []
    pending: deque[Action] = deque()
    for step in order:
        if isinstance(step, Action) and step.kind == "B":
            split.append(step._replace(kind="I"))
            pending.append(step._replace(kind="W"))
            if len(pending) > lag:
                split.append(pending.popleft())
        else:
            split.append(step)
    return [*split, *pending]


def one_at_a_time(ranks: Sequence[int], backwards: Sequence[str]) -> Orders:
    """The naive order for stages on these ranks. Each microbatch's backward is `B` or `IW`."""
    orders: list[list[ScheduleItem]] = [[] for _ in set(ranks)]
    for i, kinds in enumerate(backwards):
        for s, r in enumerate(ranks):
            orders[r].append(Action("F", s, i))
        for s, r in reversed(list(enumerate(ranks))):
            orders[r] += (Action(kind, s, i) for kind in kinds)
    return orders


def naive(p: int, m: int, v: int) -> Orders:
    """One microbatch at a time, all the way down and back."""
    return one_at_a_time(range(p), ["B"] * m)


def gpipe(p: int, m: int, v: int) -> Orders:
    """All forwards, then all backwards (Huang et al., 2019)."""
    return [ladder(p, m, 1, r, m, warmup=m) for r in range(p)]


def one_f_one_b(p: int, m: int, v: int) -> Orders:
    """A backward as early as it can run, to hold few microbatches (Narayanan et al., 2021)."""
    return [ladder(p, m, 1, r, m, warmup=p - 1 - r) for r in range(p)]


def one_f_one_b_pairs(p: int, m: int, v: int) -> Orders:
    """Megatron's overlap of expert traffic without a pipeline: each forward joins a backward."""
    return [ladder(1, m, 1, 0, m, warmup=1, paired=True)] if p == 1 else one_f_one_b(p, m, v)


def interleaved(p: int, m: int, v: int, group: int) -> Orders:
    """1F1B over several chunks a rank, for a smaller bubble (Narayanan et al., 2021)."""
    return [ladder(p, m, v, r, group, (v - 1) * group + 2 * (p - 1 - r)) for r in range(p)]


def interleaved_pairs(p: int, m: int, v: int, group: int) -> Orders:
    """Megatron's overlap of expert traffic: one more forward first, then passes in pairs."""
    warmups = [(v - 1) * group + 2 * (p - 1 - r) + 1 for r in range(p)]
    return [ladder(p, m, v, r, group, warmups[r], paired=True) for r in range(p)]


def looped_bfs(p: int, m: int, v: int) -> Orders:
    """GPipe over several chunks a rank, breadth first (Lamy-Poirier, 2023)."""
    forwards = [[Action("F", s, i) for s in range(r, p * v, p) for i in range(m)] for r in range(p)]
    return [order + [a._replace(kind="B") for a in reversed(order)] for order in forwards]


def zb_h1(p: int, m: int, v: int, group: int) -> Orders:
    """Weight gradients fill the bubble, within 1F1B's memory (Qi et al., 2024)."""
    return [lagged(ladder(p, m, v, r, group, (v - 1) * group + p - 1 - r), r) for r in range(p)]


def zb_h2(p: int, m: int, v: int) -> Orders:
    """No bubble once steps overlap, for twice the activations (Qi et al., 2024)."""
    return [lagged(ladder(p, m, 1, r, m, warmup=2 * (p - 1 - r)), 2 * r) for r in range(p)]


def megatron_group(p: int, m: int, group: int | None) -> int:
    """The interleaving group as Megatron takes it: a setting, by default p."""
    group = group or p
    if not p <= group <= m or 0 < m % group < p:
        raise CountError(
            f"microbatches that fill groups of {group}, each of at least one a pipeline rank ({p})"
        )
    return group


def pytorch_group(p: int, m: int) -> int:
    """The interleaving group as PyTorch derives it: equal rounds of at least p."""
    rounds = max(1, m // p)
    if m % rounds:
        raise CountError(f"microbatches that divide into equal rounds of {p} to {2 * p - 1}")
    return m // rounds
