"""Follows the tqdm bars in a log, tells training's from the others, and times its steps."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from simulator.measured.log_lines import NUMBER, seconds
from simulator.measured.steady import Reading, Stretch, stretches

_DRAWN = re.compile(
    r"%\|[^|]{0,400}\|\s*(\d{1,15})/(\d{1,15})\s+\[((?:\d{1,4}:){1,2}\d\d)<"
    rf"[^,]{{1,20}},\s*(?:({NUMBER})|\?)(s/it|it/s)"
)
_LABEL = re.compile(r"([A-Za-z][\w ()=,.-]{0,80}):\s*\d{1,3}$")
_OTHER_WORK = re.compile(r"load|fetch|shard|\bmap|token|dataset|sav|writ|val|predict|generat", re.I)
_SMOOTHING = 0.3  # tqdm's weight for the latest update
_MOST_OPEN = 8  # bars that may still be drawn again
_AGREES_WITHIN = 0.05


@dataclass
class Bar:
    """One bar, from its first drawing to its last."""

    label: str
    total: int
    readings: list[Reading] = field(default_factory=list)
    smoothed_s: dict[int, float] = field(default_factory=dict)  # by step
    has_loss: bool = False  # the Trainer draws its bar again below each line of metrics


def follow(bars: list[Bar], line: str, now: Reading, after_loss: bool) -> None:
    """Add a line's drawings to the bars that they continue. The last drawn ends the list."""
    start = 0
    for drawn in _DRAWN.finditer(line):
        named = _LABEL.search(line[max(start, drawn.start() - 100) : drawn.start()])
        label, start = named[1] if named else "", drawn.end()
        if _OTHER_WORK.search(label):
            continue
        new = now._replace(step=int(drawn[1]), time_s=seconds(drawn[3]), rounding_s=1)
        for place in range(-1, -min(len(bars), _MOST_OPEN) - 1, -1):
            bar, last = bars[place], bars[place].readings[-1]
            is_later = new.step >= last.step and new.time_s >= last.time_s
            if is_later and (bar.label, bar.total) == (label, int(drawn[2])):
                bar.has_loss |= after_loss and place == -1 and new.step == last.step
                del bars[place]
                break
        else:
            bar = Bar(label, int(drawn[2]))
        bars.append(bar)
        bar.readings.append(new)
        if rate := float(drawn[4] or 0):
            bar.smoothed_s.setdefault(new.step, rate if drawn[5] == "s/it" else 1 / rate)


def training_bar(bars: list[Bar], total: int | None) -> Bar | None:
    """Choose the last bar with losses under it, or else the longest, without a label if any is."""
    possible = [bar for bar in bars if total in (None, bar.total)]
    if with_loss := [bar for bar in possible if bar.has_loss]:
        return with_loss[-1]
    return max(possible, key=lambda bar: (not bar.label, bar.readings[-1].time_s), default=None)


def bar_stretches(bar: Bar) -> list[Stretch]:
    """Time a bar's steps by its rate, or by its clock of whole seconds if drawings are missing.

    The rate is a moving average, in which a slow first step or an evaluation lingers for some
    twenty steps. Undoing the average gives each step's own time.
    """
    first = {each.step: each for each in reversed(bar.readings)}
    drawn = [first[step] for step in bar.smoothed_s if step]
    exact, steps, time_s, clock_s = [], 0.0, 0.0, 0.0
    for before, now in pairwise([Reading(0, 0), *drawn]):
        steps = (1 - _SMOOTHING) * steps + now.step - before.step
        earlier_s, time_s = time_s, steps * bar.smoothed_s[now.step]
        clock_s += time_s - (1 - _SMOOTHING) * earlier_s
        exact.append(now._replace(time_s=clock_s, rounding_s=0))
    agrees = all(
        abs(ours.time_s - its.time_s) <= 1 + _AGREES_WITHIN * its.time_s
        for ours, its in zip(exact, drawn)
    )
    is_constant = len(set(bar.smoothed_s.values())) == 1
    if is_constant:  # no evaluation has touched it
        exact = [each._replace(evaluated_s=0) for each in exact]
    return stretches(exact if agrees or is_constant else bar.readings)
