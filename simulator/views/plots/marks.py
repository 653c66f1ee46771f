"""Marks a run's faults on a plot whose x axis is time."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from simulator.engine.inputs import NS
from simulator.outcome.outcome import Outcome
from simulator.units import format_time
from simulator.views.data.spans import Window
from simulator.views.palette import FAULT, INK
from simulator.views.plots import style

_LABELS_SHOWN = 5


def fault_note(outcome: Outcome) -> str:
    """Return a sentence, with a space before it, on what the faults did."""
    if abort := outcome.abort:
        return f" The job stalls, and aborts at {format_time(abort.at_ns / NS)}."
    if not outcome.healthy_step_s:
        return ""
    if not outcome.struck:
        return " No fault strikes during the run."
    change = outcome.step_time_s / outcome.healthy_step_s - 1
    return f" Faults change the step by {change:+.1%}."


def mark_faults(ax: Axes, outcome: Outcome, window: Window) -> style.Entries:
    """Draw a bracket along the top for as long as each fault lasts, with lines from its ends."""
    labels: dict[str, None] = {}
    for fault, effect in outcome.struck:
        until_s = window[1] if fault.until is None else fault.until
        if fault.at >= window[1] or until_s <= window[0]:
            continue
        labels[effect.label] = None
        span = max(fault.at, window[0]), min(until_s, window[1])
        top = Line2D(span, (1, 1), color=FAULT, linewidth=3, solid_capstyle="butt", gid="fault")
        top.set(transform=ax.get_xaxis_transform(), clip_on=False, in_layout=False, zorder=5)
        ax.add_artist(top)
        for time_s in span:
            if window[0] < time_s < window[1]:
                ax.axvline(time_s, color=FAULT, linewidth=1, zorder=5)
    names = list(labels)
    if len(names) > _LABELS_SHOWN:
        names[_LABELS_SHOWN - 1 :] = [f"{len(names) - _LABELS_SHOWN + 1:,} more faults"]
    entries: style.Entries = [
        (Line2D([], [], color=FAULT, linewidth=3), _short(name)) for name in names
    ]
    if outcome.struck and outcome.healthy_step_s and not outcome.warmup_steps:
        end_s = outcome.classes[0].start_ns / NS + outcome.healthy_step_s * outcome.steps
        if window[0] < end_s < window[1]:
            line = ax.axvline(end_s, color=INK, linestyle=":", linewidth=1.3, zorder=5)
            entries.append((line, "end without faults"))
    return entries


def _short(label: str) -> str:
    """A label ends with what the fault does, so a long one loses its middle."""
    return label if len(label) <= 40 else f"{label[:22]}…{label[-17:]}"
