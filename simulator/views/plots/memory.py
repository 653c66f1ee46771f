"""Draws a rank's memory over time, stacked by category."""

from math import isfinite

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from schedules.ops import Memory
from simulator.engine.inputs import NS
from simulator.outcome.memory_verdict import gpu_verdict
from simulator.outcome.ranks import RankFigures
from simulator.outcome.simulated import SimulatedOutcome
from simulator.units import format_bytes
from simulator.views.data.series import thinned
from simulator.views.data.spans import Window, whole_run
from simulator.views.palette import INK, LIMIT, MEMORY, RULE
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.plots.marks import fault_note, mark_faults

_VERDICTS = {"fits": "It fits", "marginal": "It is marginal", "over": "It does not fit"}
_SLOTS = 1200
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
            entries.insert(0, (area, category))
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
    ax.set_ylim(0, max(1.08 * ceiling, ax.get_ylim()[1] if shared else 1))
    ax.yaxis.set_major_formatter(EngFormatter("B", usetex=False, useMathText=False))
    if not peak:
        ax.set_yticks([0])
    ax.grid(axis="y", color=RULE, linewidth=0.6)
    style.legend(ax, entries + mark_faults(ax, outcome, window))
    return ax


def _verdict(rank: RankFigures) -> str:
    peak, usable = sum(rank.peak), rank.usable_bytes
    if not peak:
        return "It holds nothing: no parameters or saved activations were given."
    if not isfinite(usable):
        return f"It peaks at {format_bytes(peak)}. The GPU has no limit."
    margin = f"{format_bytes(abs(usable - peak))} {'under' if peak <= usable else 'over'}"
    verdict = _VERDICTS[gpu_verdict(rank)]
    return f"{verdict}: the peak is {margin} the {format_bytes(max(usable, 0))} that is usable."
