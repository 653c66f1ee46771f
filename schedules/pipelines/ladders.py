"""Schedules in which chunk c of rank r is stage c·p + r.

Notation: p ranks, m microbatches, v chunks a rank; rank r has k = p − 1 − r ranks after it.
"""

from schedules.pipelines.actions import Action, CountError, Orders, Step


def ladder(p: int, m: int, v: int, r: int, group: int, warmup: int) -> list[Step]:
    """Run `warmup` forwards, then a forward and a backward in turn, then the last backwards.

    Microbatches go through all chunks `group` at a time.
    """
    groups = [range(first, min(first + group, m)) for first in range(0, m, group)]
    stages = range(r, p * v, p)
    forwards = [Action("F", s, i) for g in groups for s in stages for i in g]
    backwards = [Action("B", s, i) for g in groups for s in reversed(stages) for i in g]
    order: list[Step] = list(forwards[:warmup])
    for forward, backward in zip(forwards[warmup:], backwards):
        order += [forward, backward]
    return [*order, *backwards[max(0, m * v - warmup) :]]


def naive(p: int, m: int, v: int) -> Orders:
    """One microbatch at a time, all the way down and back."""
    return [ladder(p, m, 1, r, m, warmup=0) for r in range(p)]


def gpipe(p: int, m: int, v: int) -> Orders:
    """All forwards, then all backwards (Huang et al., 2019)."""
    return [ladder(p, m, 1, r, m, warmup=m) for r in range(p)]


def one_f_one_b(p: int, m: int, v: int) -> Orders:
    """A backward as early as it can run, to hold few microbatches (Narayanan et al., 2021)."""
    return [ladder(p, m, 1, r, m, warmup=p - 1 - r) for r in range(p)]


def interleaved(p: int, m: int, v: int, group: int) -> Orders:
    """1F1B over several chunks a rank, for a smaller bubble (Narayanan et al., 2021)."""
    return [ladder(p, m, v, r, group, (v - 1) * group + 2 * (p - 1 - r)) for r in range(p)]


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
