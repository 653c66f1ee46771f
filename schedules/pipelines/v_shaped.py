"""Schedules in which each rank holds an early chunk, a, and a late one, b.

Orders are written as in the papers: `Fa` is chunk a's next forward, `Fa+Bb` a pair, and a bare `W`
the oldest weight gradient that is pending. Notation as in `looped`.
"""

from collections import Counter, deque

from schedules.pipelines.actions import (
    Action,
    CountError,
    Orders,
    Pair,
    ScheduleError,
    ScheduleItem,
)


def zb_v(p: int, m: int, v: int) -> Orders:
    """Zero bubble within 1F1B's memory, with the stages laid out as a V (Qi et al., 2024)."""
    orders = []
    for r in range(p):
        k, n = p - 1 - r, max(m, 2 * p - 1)
        words = (
            "Fa " * (2 * k + 1)
            + "Fb Fa " * r
            + "Fb Ib Wb " * (k + 1)
            + "Fa Ia Wa Fb Ib Wb " * (n - p - k)
            + "Ia Wa Fb Ib Wb " * k
            + "Ia Ib " * r
            + "Ia Wa " * (k + 1)
            + "Wb " * r
            + "Wa " * r
        )
        order = _spelled(words, a=(r, 0), b=(2 * p - 1 - r, 0))
        orders.append([step for step in order if step.actions[0].microbatch < m])
    return orders


def dualpipe(p: int, m: int, v: int) -> Orders:
    """Two copies of the model, fed from both ends, with paired passes (DeepSeek-AI, 2024)."""
    if p % 2:
        raise ScheduleError(f"dualpipe needs an even number of pipeline ranks, not {p}")
    if m % 2 or m < 2 * p:
        raise CountError(f"an even number, and at least {2 * p} (two for each pipeline rank)")
    orders = []
    for r in range(p):
        q = min(r, p - 1 - r)
        near, far = (0, m // 2) if r == q else (m // 2, 0)  # the first microbatch of each stream
        orders.append(_spelled(_dual(p // 2, q, m // 2), a=(q, near), b=(p - 1 - q, far)))
    return orders


def dualpipe_v(p: int, m: int, v: int) -> Orders:
    """DualPipe cut in half and folded into a V, with one copy of the model (Sea AI Lab, 2025)."""
    if m < 2 * p:
        raise CountError(f"at least {2 * p} (two for each pipeline rank)")
    return [_spelled(_dual(p, r, m), a=(r, 0), b=(2 * p - 1 - r, 0)) for r in range(p)]


def _dual(half: int, q: int, n: int) -> str:
    """DualPipe's eight phases, for the rank q places from an end, with n microbatches a chunk."""
    u = half - 1 - q
    steady = "Fa+Bb Fb+Ba " * (n - 2 * half + q + 1)
    tail = [f"{'B' if i <= q else 'I'}{'ba'[i % 2]} " for i in range(2 * (q + 1))]
    return (
        "Fa " * (2 * u)
        + "Fa Fb " * (q + 1)
        + "Ib W Fb " * u
        + (steady if u else steady.replace("+", " ", 1))  # the middle rank's first pair would wait
        + "Bb Fb+Ba " * u
        + "".join(tail)
        + "W Ia " * u
        + "W " * (q + 1)
    )


def _spelled(words: str, **chunks: tuple[int, int]) -> list[ScheduleItem]:
    """Number the microbatches. Each chunk is given as its stage and its first microbatch."""
    done: Counter[str] = Counter()
    pending: deque[Action] = deque()

    def action(word: str) -> Action:
        if word == "W":
            return pending.popleft()._replace(kind="W")
        kind, (stage, first) = word[0], chunks[word[1]]
        counter = word.replace("I", "B")
        done[counter] += 1
        spelled = Action(kind, stage, first + done[counter] - 1)
        if kind == "I":
            pending.append(spelled)
        return spelled

    return [
        Pair(*map(action, word.split("+"))) if "+" in word else action(word)
        for word in words.split()
    ]
