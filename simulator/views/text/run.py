"""The summary for a terminal: does it fit, how fast is it, and where does the time go."""

from collections.abc import Iterable
from dataclasses import dataclass
from io import StringIO

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from simulator.errors import printable
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.summary import summary_of
from simulator.views.data.facts import PHASE_MEMORY, Line, Share, facts_of
from simulator.views.text.network import jobs_view
from simulator.views.text.what_if import advice_view
from simulator.views.words import AXIS_NAMES, percent

WIDTH = 80
_BAR_CELLS = 24
_EIGHTHS = " ▏▎▍▌▋▊▉"
TONES = {"": "bold", "good": "bold green", "doubtful": "bold yellow", "bad": "bold red"}
_TIME_COLOURS = dict.fromkeys(AXIS_NAMES, "magenta") | {"bubble": "yellow", "waiting": "yellow"}
_TIME_COLOURS["tail"] = "red"


def summary_view(outcome: SimulatedOutcome) -> RenderableType:
    """Lay out a run's summary. Strings go in as `Text`, so that a user's are never markup."""
    if outcome.neighbours:
        title, jobs = Text(printable(outcome.title), "bold"), summary_of(outcome)["jobs"]
        return spaced(title, jobs_view(jobs), *map(summary_view, outcome.jobs))
    facts = facts_of(outcome)
    time = [_row(each, _TIME_COLOURS.get(each.key, "blue")) for each in facts.time]
    memory = [_row(each, "cyan") for each in facts.memory]
    return spaced(
        Text(facts.name, "bold"),
        _lines(facts.answers),
        _lines(facts.description),
        notes("Who waits on whom", facts.waits, "bold"),
        bars("Time by phase", facts.phases_note, [_row(each, "green") for each in facts.phases]),
        bars("Where the time goes", "the mean rank", time),
        notes("Why", facts.summary["explanation"], "bold"),
        notes("Assumed", facts.summary.get("assumptions", []), "bold"),
        bars("Memory at its peak", f"rank {facts.fullest_rank}, the fullest", memory),
        bars("Memory by phase", PHASE_MEMORY, [_row(each, "cyan") for each in facts.phase_memory]),
        advice_view(facts.advice_title, facts.summary["memory_advice"]),
        notes("Warnings", facts.summary["warnings"], "bold yellow"),
    )


def spaced(*sections: RenderableType | None) -> RenderableType:
    """Stack sections with a blank line between them, leaving out any that are None."""
    parts = [part for section in sections if section is not None for part in (Text(), section)]
    return Group(*parts[1:])


def as_text(renderable: RenderableType) -> str:
    """Render a view as plain text, without colour, at 80 columns."""
    page = StringIO()
    Console(
        file=page, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False
    ).print(renderable)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


@dataclass(frozen=True)
class Bar:
    """A horizontal bar that fills a share of its table cell."""

    share: float
    colour: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        whole, part = divmod(round(min(self.share, 1) * options.max_width * 8), 8)
        cells = "#" * whole if options.ascii_only else ("█" * whole + _EIGHTHS[part]).rstrip()
        yield Text(cells, self.colour)


def _lines(lines: list[Line]) -> Table:
    return labelled(
        (line.label, Text.assemble((line.lead, TONES[line.tone]), line.text)) for line in lines
    )


def _row(share: Share, colour: str) -> tuple[str, str, Bar, str]:
    return share.name, share.amount, Bar(share.share, colour), share.note


def labelled(rows: Iterable[tuple[str, Text]]) -> Table:
    """Lay out lines of text, each after a dim label."""
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows:
        table.add_row(Text(f"{label:6}"), text)
    return table


def bars(title: str, whose: str, rows: list[tuple[str, str, Bar, str]]) -> RenderableType | None:
    """Lay out a titled bar chart, or return None if it has no rows."""
    if not rows:
        return None
    words = Column(no_wrap=True), Column(no_wrap=True)
    remark = Column(style="dim", no_wrap=True)
    table = Table.grid(*words, Column(max_width=_BAR_CELLS), remark, padding=(0, 1))
    for name, amount, bar, note in rows:
        table.add_row(
            Text(f"  {name:18}"), Text(f"{amount:>9} {percent(bar.share):>7} "), bar, Text(note)
        )
    return Group(Text.assemble((title, "bold"), (f" ({whose})", "dim")), table)


def notes(title: str, items: list[str], style: str) -> RenderableType | None:
    """Lay out a titled list, or return None if it has no items."""
    if not items:
        return None
    table = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
    for note in items:
        lines = (printable(line.strip()) for line in note.splitlines())
        table.add_row(Text("-"), Text("\n".join(lines)))
    return Group(Text(title, style), Padding(table, (0, 0, 0, 2), expand=False))
