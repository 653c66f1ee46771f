"""Draws a rank's memory over time, stacked by category."""

from math import isfinite
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from schedules.ops import Memory
from simulator.engine.inputs import NS
from simulator.outcome.memory_verdict import gpu_verdict
from simulator.outcome.ranks import RankFigures
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.tail import generates
from simulator.units import format_bytes
from simulator.views.data.phases import phase_spans
from simulator.views.data.series import thinned
from simulator.views.data.spans import Window, whole_run
from simulator.views.palette import INK, LIMIT, MEMORY, MUTED, RULE
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.plots.marks import fault_note, mark_faults

_VERDICTS = {"fits": "It fits", "marginal": "It is marginal", "over": "It does not fit"}
_SLOTS = 1200
_LETTER_IN = 0.07
_FAR_LIMIT = 5  # a limit this many times the peak would flatten the curve, and is only named


@legible
def plot_memory(
    outcome: SimulatedOutcome, ax: Axes | None, rank: int, time_s: Window | None
) -> Axes:
    """Plot one rank's memory over time, stacked by category."""
    ax = ax or style.new_axes(11, 4)
    step = "" if outcome.at_worst is outcome else ", in a run's worst step"
    outcome = outcome.at_worst
    window = time_s or whole_run(outcome)
    curve, usable = outcome.memory(rank), outcome.figures(rank).usable_bytes
    peak, peak_s = sum(curve.peak), curve.time_ns[curve.peak_index] / NS
    note = (
        f"It peaks at {format_bytes(peak)}." if outcome.abort else _verdict(outcome.figures(rank))
    )
    style.time_frame(
        ax, f"{outcome.name}: memory of rank {rank}{step}", note + fault_note(outcome), window
    )

    times_s, held = thinned(curve, window, _SLOTS)
    entries: style.Entries = []
    for category, top, own in zip(Memory._fields, held.cumsum(axis=1).T, held.T):
        if own.any():
            area = ax.fill_between(
                times_s, top - own, top, step="post", facecolor=MEMORY[category], linewidth=0
            )
            is_cache = category == "activations" and generates(outcome.figures(rank))
            entries.insert(0, (area, category + " or cache" * is_cache))
    if peak and window[0] <= peak_s <= window[1]:
        (dot,) = ax.plot(peak_s, peak, "o", color=INK, markersize=5, clip_on=False, zorder=4)
        entries.insert(0, (dot, f"peak, {format_bytes(peak)}"))
    ceiling = float(peak)
    if 0 < usable <= _FAR_LIMIT * peak:
        line = ax.axhline(usable, color=LIMIT, linestyle="--", linewidth=1.3)
        entries.insert(0, (line, f"usable, {format_bytes(usable)}"))
        ceiling = max(ceiling, usable)

    shared = any(
        other.has_data() for other in ax.get_shared_y_axes().get_siblings(ax) if other != ax
    )
    headroom = 1.16 if _name_phases(ax, outcome, rank, window) else 1.08
    ax.set_ylim(0, max(headroom * ceiling, ax.get_ylim()[1] if shared else 1))
    ax.yaxis.set_major_formatter(EngFormatter("B", usetex=False, useMathText=False))
    if not peak:
        ax.set_yticks([0])
    ax.grid(axis="y", color=RULE, linewidth=0.6)
    style.legend(ax, entries + mark_faults(ax, outcome, window))
    return ax


def _name_phases(ax: Axes, outcome: SimulatedOutcome, rank: int, window: Window) -> bool:
    """Part the phases with lines, and name those that have room. Says if there are any."""
    spans = phase_spans(outcome, rank, window)
    letter_s = _LETTER_IN * (window[1] - window[0]) / style.width_in(ax)
    look: Any = {"ha": "center", "va": "top", "fontsize": 8, "transform": ax.get_xaxis_transform()}
    for op, start_s, end_s in zip(spans.op.tolist(), spans.start_s, spans.end_s):
        ax.axvline(end_s, color=MUTED, linewidth=0.5)
        if end_s - start_s >= len(name := spans.ops[op].name) * letter_s:
            ax.text((start_s + end_s) / 2, 0.99, name, color=INK, **look)
    return len(spans) > 0


def _verdict(rank: RankFigures) -> str:
    peak, usable = sum(rank.peak), rank.usable_bytes
    if not peak:
        return "It holds nothing: no parameters or saved activations were given."
    if not isfinite(usable):
        return f"It peaks at {format_bytes(peak)}. The GPU has no limit."
    margin = f"{format_bytes(abs(usable - peak))} {'under' if peak <= usable else 'over'}"
    verdict = _VERDICTS[gpu_verdict(rank)]
    return f"{verdict}: the peak is {margin} the {format_bytes(max(usable, 0))} that is usable."
