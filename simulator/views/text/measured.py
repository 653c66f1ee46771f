"""What `trace` and `diff` say, as a page of tables that the terminal and the report both show."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from simulator.errors import printable
from simulator.measured.traces.labels import KERNEL_KINDS
from simulator.measured.traces.parts import TRANSFERS, WAITS
from simulator.units import format_bytes, format_time
from simulator.views.text.run import notes, spaced
from simulator.views.words import counted, part_name, percent, shortened

Summary = Mapping[str, Any]

_RANKS_SHOWN = 16
_NAME_LETTERS = 50
# The columns of the ranks, as sums of the parts of "Where the time goes".
_RANK_PARTS = {
    "compute": KERNEL_KINDS,
    "copies": ("copies",),
    "host delays": ("host",),
    "network": TRANSFERS,
    "waiting": WAITS,
}
_HOST_BOUND = 0.1  # of a step
_NEGLIGIBLE = 0.0005  # of a step


class Section(NamedTuple):
    """A titled table. Its first column names the rows, and the others hold figures."""

    title: str
    note: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    cuts_names: bool = False  # they may be too long for a line


class Page(NamedTuple):
    """A title, the answer in a few sentences, tables and warnings."""

    title: str
    answers: list[str]
    sections: list[Section]
    warnings: list[str]


def trace_page(summary: Summary) -> Page:
    """The page of a traced run."""
    step_s, ranks, late = summary["step_time_s"], summary["ranks"], summary["late_rank"]
    size = f" of {summary['world_size']:,}" if (summary["world_size"] or 0) > len(ranks) else ""
    over = f"{counted(summary['steps'], 'step')} on {counted(len(ranks), 'rank')}{size}"
    answers = [f"A step takes {format_time(step_s)}: the mean of {over}."]
    answers += [] if late is None else [f"The others wait most for rank {late}."]
    savings = {row["change"]: row["saving"] for row in summary.get("what_if", ())}
    if savings and savings["kernels twice as fast"] < _HOST_BOUND < savings["no host delays"]:
        answers.append("The hosts set the pace in this trace, so faster parts alone gain little.")
    shown = sorted(ranks, key=lambda row: row["rank"] != late)[:_RANKS_SHOWN]
    sections = [
        Section(
            "Where the time goes",
            "the mean rank",
            (),
            [
                (part_name(part), format_time(time_s), percent(time_s / step_s))
                for part, time_s in summary["breakdown_s"].items()
                if time_s > _NEGLIGIBLE * step_s
            ],
        ),
        Section(
            "Ranks",
            "--json has all" if len(shown) < len(ranks) else "",
            ("rank", "step", *_RANK_PARTS),
            [
                (f"{row['rank']}{' (late)' * (row['rank'] == late)}", *_rank_times(row))
                for row in sorted(shown, key=lambda row: row["rank"])
            ],
        ),
        Section(
            "Collectives",
            "of the mean rank in a step, hidden or not",
            ("", "count", "size in all", "transfer", "waiting"),
            [
                (
                    f"{row['axis']} {row['kind'].replace('_', '-')}",
                    f"{row['count']:,.4g}",
                    "unknown" if row["size_bytes"] is None else format_bytes(row["size_bytes"]),
                    *_times(row, "transfer_s", "waiting_s"),
                )
                for row in summary["collectives"]
            ],
        ),
        Section(
            "Longest kernels",
            "in a step",
            (),
            [
                (
                    row["name"].removeprefix("void "),
                    row["kind"],
                    format_time(row["time_s"]),
                )
                for row in summary["kernels"]
            ],
            cuts_names=True,
        ),
        Section(
            "What if",
            "each one replayed",
            (),
            [
                (row["change"], format_time(row["step_time_s"]), _gain(row["saving"]))
                for row in summary.get("what_if", ())
            ],
        ),
    ]
    return Page(summary["name"], answers, sections, summary["warnings"])


def diff_page(summary: Summary) -> Page:
    """The page of a measured run against its simulation."""
    real_s, ours_s, causes = (summary[k] for k in ("measured_step_time_s", "step_time_s", "causes"))
    gap = _gain(1 - real_s / max(ours_s, 1e-9))
    against = f"{gap} than the simulated {format_time(ours_s)}" if gap else "as simulated"
    answers = [f"The measured step takes {format_time(real_s)}, {against}."]
    if causes and gap and real_s > ours_s:
        first = causes[0]
        answers.append(f"The largest cause adds {format_time(first['extra_s'])}: {first['cause']}.")
    sections = [
        Section(
            "Causes",
            "on the most delayed rank; extra includes the waits that a cause brings",
            ("", "measured", "simulated", "extra"),
            [
                (row["cause"], *_times(row, "measured_s", "simulated_s"), _signed(row["extra_s"]))
                for row in causes
                if max(row["measured_s"], row["simulated_s"]) > _NEGLIGIBLE * real_s
            ],
        ),
        Section(
            "Peak memory",
            "the rank that logged, against our fullest",
            ("", "measured", "simulated"),
            [
                (row["peak"], *(format_bytes(row[f"{k}_bytes"]) for k in ("measured", "simulated")))
                for row in summary["memory"]
            ],
        ),
    ]
    return Page(summary["name"], answers, sections, summary["warnings"])


def _times(row: Summary, *keys: str) -> list[str]:
    return [format_time(row[key]) for key in keys]


def _rank_times(row: Summary) -> list[str]:
    sums_s = (sum(row["breakdown_s"][part] for part in parts) for parts in _RANK_PARTS.values())
    return list(map(format_time, (row["step_time_s"], *sums_s)))


def _signed(time_s: float) -> str:
    return ("−" if time_s < 0 else "+") + format_time(abs(time_s))


def _gain(saving: float) -> str:
    if abs(saving) < _NEGLIGIBLE:
        return ""
    return f"{abs(saving):.1%} {'shorter' if saving > 0 else 'longer'}"


def page_view(page: Page) -> RenderableType:
    """Lay out a page for a terminal."""
    return spaced(
        Text(printable(page.title), "bold"),
        Text("\n".join(page.answers)),
        *(_section_view(each) for each in page.sections if each.rows),
        notes("What to bear in mind", page.warnings, "bold yellow"),
    )


def _section_view(section: Section) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for number in range(len(section.rows[0])):
        table.add_column(justify="right" if number else "left")
    if section.columns:
        table.add_row(*(Text(name, "dim") for name in section.columns))
    for name, *cells in section.rows:
        name = shortened(name, _NAME_LETTERS) if section.cuts_names else name
        table.add_row(*(Text(printable(cell)) for cell in (name, *cells)))
    note = section.note + "; --json and --out give their whole names" * section.cuts_names
    title = Text.assemble((section.title, "bold"), (note and f" ({note})", "dim"))
    return Group(title, Padding(table, (0, 0, 0, 2), expand=False))
