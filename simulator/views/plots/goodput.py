"""Draws a whole run: its progress, and its goodput at other intervals and sizes."""

from collections.abc import Sequence
from math import inf

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from simulator.units import format_count, format_time
from simulator.views.data.goodput import Curve, RunSettings, TrialProgress
from simulator.views.palette import INK, KINDS, LIMIT, MUTED, RULE
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.words import counted
from topologies.network import Floats

_LINE, _PALE = KINDS["compute"], "#b5d5e8"
_UNITS = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))
_ROUND_TIMES = {"1 ms": 1e-3, "10 ms": 0.01, "0.1 s": 0.1, "1 s": 1, "10 s": 10, "1 min": 60}
_ROUND_TIMES |= {"3 min": 180, "10 min": 600, "30 min": 1800, "1 h": 3600, "3 h": 10800}
_ROUND_TIMES |= {"8 h": 28800, "1 day": 86400, "7 days": 604800, "30 days": 2592000}
_CROWDED = 30  # interruptions


@legible
def plot_progress(run: RunSettings, trials: Sequence[TrialProgress], ax: Axes | None) -> Axes:
    """Plot the training that is kept against wall time, with the first trial stressed."""
    first, curves = trials[0], [np.array(trial.curve) for trial in trials]
    end_s = max(curve[-1, 0] for curve in curves) or 1.0
    unit, unit_s = next((each for each in _UNITS if end_s >= 3 * each[1]), _UNITS[-1])
    scale = np.array([1 / unit_s, run.step_tokens / run.step_s or 1 / unit_s])
    stops = counted(first.interruptions, "interruption")
    note = (
        f"The first trial has {stops} and a goodput of {first.goodput:.1%}. A drop is a rollback."
    )
    ax = _axes(ax, f"{run.name}: progress", note, (0, end_s / unit_s))

    ideal = np.array([(0, 0), (min(end_s, run.work_s),) * 2]) * scale
    others = [ax.plot(*(curve * scale).T, color=_PALE, linewidth=0.8)[0] for curve in curves[1:]]
    entries: style.Entries = [
        (ax.plot(*ideal.T, color=MUTED, linestyle="--", linewidth=1)[0], "nothing lost"),
        (ax.plot(*(curves[0] * scale).T, color=_LINE, linewidth=1.3)[0], "the first trial"),
        *((line, counted(len(others), "other trial")) for line in others[:1]),
    ]
    if 0 < first.interruptions <= _CROWDED:  # in a long run, a drop is too small to see
        drops = curves[0][:-1][np.diff(curves[0][:, 1]) < 0] * scale
        marks = ax.plot(*drops.T, "v", color=LIMIT, markersize=4)
        entries += [(marks[0], "a rollback")] * bool(len(drops))
    ax.set_ylim(0, 1.03 * ideal[1, 1])
    ax.xaxis.set_major_formatter(lambda x, _: f"{x:,g} {unit}" if x else "0")
    if run.step_tokens:
        ax.yaxis.set_major_formatter(lambda tokens, _: format_count(tokens))
    _name_axes(ax, "wall time", "tokens" if run.step_tokens else f"training kept, {unit}")
    style.legend(ax, entries)

    if first.interruptions > _CROWDED:
        _close_up(ax, curves[0])
    return ax


def _close_up(ax: Axes, curve: Floats) -> None:
    """Hundreds of rollbacks look like a straight line, so show one from close by."""
    time_s, work_s = curve.T
    drop = int(np.argmin(np.diff(work_s[:_CROWDED])))
    regained = np.flatnonzero(work_s[drop:] > work_s[drop])
    if not len(regained):
        return
    outage_s = time_s[drop + regained[0] - 1] - time_s[drop] + work_s[drop] - work_s[drop + 1]
    span_s = np.clip(time_s[drop] + outage_s * np.array([-2, 3]), 0, time_s[-1])
    if span_s[0] < span_s[1]:
        inset = ax.inset_axes((0.04, 0.58, 0.3, 0.34), xticks=[], yticks=[], xlim=tuple(span_s))
        inset.plot(time_s, work_s, color=_LINE, linewidth=1.3)
        low_s, high_s = np.interp(span_s, time_s, work_s)
        inset.set_ylim(min(low_s, work_s[drop + 1]), max(high_s, work_s[drop]) + 0.1 * outage_s)
        title = f"{format_time(span_s[1] - span_s[0])} from close by"
        inset.set_title(title, fontsize=style.SMALL_PT, color=MUTED, pad=3)
        inset.spines[:].set_color(RULE)


@legible
def plot_interval(run: RunSettings, curve: Curve, ax: Axes | None) -> Axes:
    """Plot goodput against the checkpoint interval, and mark the run's own."""
    note = "Short intervals lose time to saving, and long ones to rollbacks."
    used_s = run.interval_s
    if used_s == inf:
        note += " This run takes no checkpoints."
    ax = _goodput_axes(ax, f"{run.name}: goodput by checkpoint interval", note, curve)
    ticks = {name: s for name, s in _ROUND_TIMES.items() if curve[0][0] <= s <= curve[-1][0]}
    if len(ticks) < 3 or curve[-1][0] > 10 * max(ticks.values()):
        ticks = {format_time(s): s for s, _ in curve[::3]}
    ax.set_xticks(list(ticks.values()), list(ticks))
    _name_axes(ax, "training time between checkpoints", "goodput")
    _draw(ax, curve, used_s, f"every {format_time(used_s)}")
    return ax


@legible
def plot_size(run: RunSettings, curve: Curve, ax: Axes | None) -> Axes:
    """Plot goodput against the number of GPUs, and mark the run's own."""
    note = "With fewer or more replicas: failures and spares in proportion, and the same step time."
    if run.interval_is_auto:
        note += " Each size has its own best interval."
    ax = _goodput_axes(ax, f"{run.name}: goodput by cluster size", note, curve)
    ax.set_xticks([gpus for gpus, _ in curve], [f"{gpus:,}" for gpus, _ in curve])
    _name_axes(ax, "GPUs", "goodput")
    _draw(ax, curve, run.gpus, counted(run.gpus, "GPU"))
    return ax


def _axes(ax: Axes | None, title: str, note: str, span: tuple[float, float]) -> Axes:
    ax = ax or style.new_axes(10, 4.5)
    style.time_frame(ax, title, note, span)
    ax.grid(axis="y", color=RULE, linewidth=0.6)
    return ax


def _goodput_axes(ax: Axes | None, title: str, note: str, curve: Curve) -> Axes:
    ax = _axes(ax, title, note, (curve[0][0] / 1.2, curve[-1][0] * 1.2))
    ax.set_xscale("log")
    ax.xaxis.set_minor_locator(NullLocator())
    least = min(goodput for _, goodput in curve)
    floor = max(0.0, least - max(0.1 * (1 - least), 1e-3))
    ax.set_ylim(floor, 1 + 0.02 * (1 - floor))
    ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return ax


def _name_axes(ax: Axes, across: str, up: str) -> None:
    ax.set_xlabel(across, color=INK, fontsize=style.TEXT_PT)
    ax.set_ylabel(up, color=INK, fontsize=style.TEXT_PT)


def _draw(ax: Axes, curve: Curve, own: float, label: str) -> None:
    (line,) = ax.plot(*zip(*curve), color=_LINE, marker="o", markersize=3.5)
    entries: style.Entries = [(line, "simulated")]
    if (goodput := dict(curve).get(own)) is not None:
        (dot,) = ax.plot(own, goodput, "o", color=LIMIT, markersize=7)
        entries.append((dot, f"this run: {label}"))
    style.legend(ax, entries)
