"""The summary for a terminal: does it fit, how fast is it, and where does the time go."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import StringIO
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from simulator.outcome.outcome import Outcome
from simulator.outcome.summary import summary_of
from simulator.scenario.units import format_bytes, format_count, format_time
from simulator.views.network_text import jobs_view, link_words
from simulator.views.words import AXIS_NAMES, counted, layout_of, printable, title_of

Summary = dict[str, Any]

WIDTH = 80
_BAR_CELLS = 24
_LINES_SHOWN = 8
_EIGHTHS = " ▏▎▍▌▋▊▉"
_WORK = ("compute", "recompute", "optimizer")
_IDLE = {"bubble": "pipeline bubble", "waiting": "waiting for peers"}


def summary_view(outcome: Outcome) -> RenderableType:
    """Every string goes in as `Text`, so that none of a user's is read as markup."""
    summary = summary_of(outcome)
    if outcome.neighbours:
        title = Text(printable(title_of(outcome)), "bold")
        return spaced(title, jobs_view(summary["jobs"]), *map(summary_view, outcome.jobs))
    return spaced(
        Text(printable(outcome.name), "bold"),
        labelled(_answers(outcome, summary)),
        labelled(_description(outcome, summary)),
        _waits(summary["abort"]) if summary["abort"] else _breakdown(summary),
        notes("Why", summary["explanation"], "bold"),
        _memory(outcome, summary),
        notes("To make it fit", summary["memory_advice"], "bold"),
        notes("Warnings", summary["warnings"], "bold yellow"),
    )


def spaced(*sections: RenderableType | None) -> RenderableType:
    parts = [part for section in sections if section is not None for part in (Text(), section)]
    return Group(*parts[1:])


def as_text(renderable: RenderableType) -> str:
    """Without colour, at 80 columns."""
    page = StringIO()
    Console(
        file=page, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False
    ).print(renderable)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


@dataclass(frozen=True)
class Bar:
    share: float
    colour: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        whole, part = divmod(round(min(self.share, 1) * options.max_width * 8), 8)
        cells = "#" * whole if options.ascii_only else ("█" * whole + _EIGHTHS[part]).rstrip()
        yield Text(cells, self.colour)


def _answers(outcome: Outcome, summary: Summary) -> Iterator[tuple[str, Text]]:
    peak, usable = summary["peak_memory_bytes"], summary["usable_memory_bytes"]
    if summary["abort"] and summary["fits"]:
        yield "Memory", Text(f"peak {format_bytes(peak)} until the abort")
    elif usable is None:
        held = f"peak {format_bytes(peak)}; " if peak else ""
        yield "Memory", Text.assemble(("fits", "bold green"), f": {held}the GPU has no limit")
    else:
        verdict = ("fits", "bold green") if summary["fits"] else ("does not fit", "bold red")
        margin = f"{format_bytes(abs(usable - peak))} {'to spare' if summary['fits'] else 'over'}"
        sizes = f"peak {format_bytes(peak)} of {format_bytes(max(usable, 0))} usable"
        yield "Memory", Text.assemble(verdict, f": {margin} ({sizes})")
    if abort := summary["abort"]:
        when = f"at {format_time(abort['at_s'])}, stalled since {format_time(abort['began_s'])}"
        yield "Step", Text.assemble(("aborted", "bold red"), f" {when}")
        yield from _faults(summary)
        yield "Cause", Text(printable(abort["reason"]))
        return
    rates = []
    if summary["tokens_per_s"]:
        rates.append(f"{format_count(summary['tokens_per_s'])} tokens/s")
    if summary["mfu"]:
        rates.append(f"MFU {summary['mfu']:.1%}")
        if summary["hfu"] - summary["mfu"] >= 0.001:
            rates.append(f"HFU {summary['hfu']:.1%}")
    if outcome.steps > 1:
        rates.append(f"mean of {outcome.steps:,} steps")
    step = format_time(summary["step_time_s"])
    yield "Step", Text.assemble((step, "bold"), *(f" · {rate}" for rate in rates))
    yield from _faults(summary)


def _faults(summary: Summary) -> Iterator[tuple[str, Text]]:
    if "faults" not in summary:
        return
    healthy = f"{format_time(summary['healthy_step_time_s'])} without faults"
    if slowdown := summary["slowdown_vs_healthy"]:
        healthy = f"{slowdown:.3f}× the {healthy}"
    yield "", Text(healthy if slowdown else f"a step takes {healthy}")
    lines = [
        printable(fault["what"])
        + (f" from {format_time(fault['at_s'])}" if fault["at_s"] else "")
        + (f" until {format_time(fault['until_s'])}" if fault["until_s"] else "")
        for fault in summary["faults"]
    ]
    yield "Faults", Text("\n".join(_first_few(lines)))


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES_SHOWN
    return [*lines[:_LINES_SHOWN], f"and {more:,} more; see --json"] if more > 1 else lines


def _waits(abort: Summary) -> RenderableType | None:
    lines: dict[int, str] = {}
    for wait in abort["waits"]:
        lines.setdefault(wait["rank"], f"{wait['text']}, since {format_time(wait['since_s'])}")
    return notes("Who waits on whom", _first_few(list(lines.values())), "bold")


def _description(outcome: Outcome, summary: Summary) -> Iterator[tuple[str, Text]]:
    names = dict.fromkeys(rank.actor.gpu.name for rank in outcome.classes)
    cluster = [f"{outcome.gpus:,} × {', '.join(names)}"]
    if summary["simulated_ranks"] < outcome.gpus:
        cluster.append(f"folded to {counted(summary['simulated_ranks'], 'distinct rank')}")
    rows = {"GPUs": cluster}
    if outcome.setup:
        job = outcome.setup.job
        rows["Model"] = [counted(job.model.layers, "layer")]
        if summary["parameters"]:
            rows["Model"].insert(0, f"{format_count(summary['parameters'])} parameters")
        sequences = counted(job.micro * job.microbatches * job.mesh.dp, "sequence")
        rows["Batch"] = [
            sequences + (f" of {job.seq_len:,} tokens" if job.seq_len else ""),
            f"{counted(job.microbatches, 'microbatch')} of {job.micro:,}",
        ]
        rows["Layout"] = layout_of(outcome.setup)
    if summary["busiest_link"]:
        rows["Links"] = link_words(summary["busiest_link"])
    return ((label, Text(printable(" · ".join(parts)))) for label, parts in rows.items())


def labelled(rows: Iterable[tuple[str, Text]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(f"{label:6}"), text)
    return table


def _breakdown(summary: Summary) -> RenderableType | None:
    rows = []
    for category, time_s in summary["breakdown_s"].items():
        sent_bytes = summary["sent_bytes"].get(category)
        if not (time_s or sent_bytes):
            continue
        if category in AXIS_NAMES:
            name, colour = f"exposed {category} traffic", "magenta"
        else:
            name, colour = _IDLE.get(category, category), "blue" if category in _WORK else "yellow"
        bar = Bar(time_s / (summary["step_time_s"] or 1), colour)
        note = f"{format_bytes(sent_bytes)} sent" if sent_bytes else ""
        rows.append((name, format_time(time_s), bar, note))
    return bars("Where the time goes", "the mean rank", rows)


def _memory(outcome: Outcome, summary: Summary) -> RenderableType | None:
    rows = [
        (category, format_bytes(size), Bar(size / summary["peak_memory_bytes"], "cyan"), "")
        for category, size in summary["memory_bytes"].items()
        if size
    ]
    return bars("Memory at its peak", f"rank {outcome.fullest.actor.rank}, the fullest", rows)


def bars(title: str, whose: str, rows: list[tuple[str, str, Bar, str]]) -> RenderableType | None:
    if not rows:
        return None
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(max_width=_BAR_CELLS)
    table.add_column(style="dim", no_wrap=True)
    for name, amount, bar, note in rows:
        share = "<0.1%" if 0 < bar.share < 0.0005 else f"{bar.share:.1%}"
        table.add_row(Text(f"  {name:18}"), Text(f"{amount:>9} {share:>7} "), bar, Text(note))
    return Group(Text.assemble((title, "bold"), (f" ({whose})", "dim")), table)


def notes(title: str, items: list[str], style: str) -> RenderableType | None:
    if not items:
        return None
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(overflow="fold")
    for note in items:
        lines = (printable(line.strip()) for line in note.splitlines())
        table.add_row(Text("-"), Text("\n".join(lines)))
    return Group(Text(title, style), Padding(table, (0, 0, 0, 2), expand=False))
