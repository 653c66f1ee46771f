"""What `validate` and `calibrate` print."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from simulator.errors import printable
from simulator.views.words import counted

# A heading, a key of the scores, and its format.
COLUMNS = (
    ("runs", "runs", "d"),
    ("median", "median_error", ".1%"),
    ("mean", "mean_error", ".1%"),
    ("p90", "p90_error", ".1%"),
    ("bias", "bias", "+.1%"),
    ("memory", "memory_error", ".1%"),
    ("fits", "fits_right", ".0%"),
    ("rank", "rank_correlation", ".2f"),
    ("pick", "pick_slowdown", ".1%"),
)
LEGEND = (
    "median, mean, p90: the size of the error in step time. bias: its median, negative if we are"
    " too fast. memory: the median error in peak memory, allocated or reserved as it was measured."
    " fits: out-of-memory called right."
    " Within groups, rank: the rank correlation; pick: how much slower our choice is than the best."
)
_POOR_FIT = 0.1  # a median error that is no better than the published runs' without calibration
_LISTED = 10


def cells(scores: dict[str, Any]) -> list[str]:
    """Format one family's scores, in the order of COLUMNS."""
    return ["–" if scores[key] is None else format(scores[key], style) for _, key, style in COLUMNS]


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def validation_view(report: dict[str, Any]) -> RenderableType:
    """Lay out the errors by family, and the runs that could not be simulated."""
    table = _table("family", *(heading for heading, _, _ in COLUMNS))
    for family, scores in report["families"].items():
        table.add_row(Text(printable(family)), *cells(scores))
    tables = report["tables"] if len(report["tables"]) > 1 else {}
    for name, scores in tables.items():
        table.add_row(Text(printable(name.removesuffix(".csv"))), *cells(scores), style="bold")
    scope = " (without RL)" * (report["overall"]["runs"] < len(report["runs"]))
    table.add_row(f"all{scope}", *cells(report["overall"]), style="bold")
    parts: list[RenderableType] = [table, Text(LEGEND, "dim")]
    if (overall := report["overall"]["mean_of_family_medians"]) is not None:
        lines = [f"Mean of the families' median errors{scope}: {overall:.1%}"]
        for name, scores in tables.items():
            if (own := scores["mean_of_family_medians"]) is not None:
                lines.append(f"  in {printable(name)}: {own:.1%}")
        if report.get("left_out_error"):
            lines.append(
                "The constants were fitted to these runs."
                f" With each family left out of the fit: {report['left_out_error']:.1%}"
            )
        parts.insert(0, Text("\n".join(lines), "bold"))
    for family, phases in report["phase_bias"].items():
        if biases := [f"{name} {bias:+.0%}" for name, bias in phases.items()]:
            parts.append(Text(f"Bias by phase in {printable(family)}: {', '.join(biases)}"))
    if failed := [row for row in report["runs"] if row["failure"]]:
        parts.append(Text(f"\n{counted(len(failed), 'run')} could not be simulated:", "bold red"))
        parts += [Text(f"{printable(row['id'])}: {row['failure']}") for row in failed[:_LISTED]]
    return Group(*parts)


def calibration_view(report: dict[str, Any]) -> RenderableType:
    """Lay out the factors, where each came from, the errors, and what is still open."""
    sources = report.get("sources", {})
    is_mixed = bool(set(sources.values()) - {"step times"})
    factors = _table("time of", "factor", *["from"] * is_mixed)
    for name, factor in report["factors"].items():
        factors.add_row(name, f"{factor:.3f}", *[sources.get(name) or "not measured"] * is_mixed)
    parts: list[RenderableType] = [Text(_calibration_headline(report), "bold"), factors]
    if tests := report.get("collectives"):
        labels = [f"{test['kind']} among {counted(test['ranks'], 'GPU')}" for test in tests]
        parts.append(_errors("nccl-tests", labels, tests, ("before", "after")))
    if len(report["runs"]) > 1:
        worst = sorted(report["runs"], key=lambda row: -abs(row["error_left_out"]))[:_LISTED]
        names = [row["id"] for row in worst]
        parts.append(_errors("worst runs", names, worst, ("before", "after", "left_out")))
    return Group(*parts, *(Text(printable(line)) for line in _limits(report)))


def _calibration_headline(report: dict[str, Any]) -> str:
    runs = report["runs"]
    if not runs:
        return "Factors that were measured apart"
    if len(runs) == 1:
        return (
            f"Fitted to 1 run, whose error was {runs[0]['error_before']:+.1%}. With one run none"
            " can be left out, so the error on other runs is not known."
        )
    before, after, left_out = (report[f"median_error_{x}"] for x in ("before", "after", "left_out"))
    return (
        f"Median error on {counted(len(runs), 'run')}: {before:.1%} before, {left_out:.1%} with"
        f" each left out of the fit ({after:.1%} when in it)"
    )


def _limits(report: dict[str, Any]) -> Iterator[str]:
    """What the measurements leave open, and what to measure next."""
    if (report["median_error_after"] or 0) > _POOR_FIT:
        yield (
            "The factors do not explain these runs. Check that each scenario says what really ran:"
            " its framework, overlap, recomputation and network."
        )
    if len(names := report["not_told_apart"]) > 1:
        yield f"The measurements cannot tell these factors apart: {', '.join(names)}."
    elif names:
        yield f"The measurements give the {names[0]} factor only loosely."
    if names := report["not_exercised"]:
        yield f"They say next to nothing of: {', '.join(names)}."
    if (offer := report["next_run"]) and offer["kind"] == "run":
        settings = " ".join(f"--set {setting}" for setting in offer["settings"])
        run = f"the run {offer['like']!r} with {settings}"
        yield f"Measure next, mainly for {offer['measures']}: {run}"
    elif offer:
        where = f"on the job's {counted(offer['gpus'], 'GPU')}"
        yield f"Measure next, for the links: nccl-tests' `{offer['command']}` {where}."


def _errors(
    heading: str, labels: list[str], rows: list[dict[str, Any]], columns: tuple[str, ...]
) -> Table:
    table = _table(heading, *(column.replace("_", " ") for column in columns))
    for label, row in zip(labels, rows):
        table.add_row(Text(printable(label)), *(f"{row[f'error_{c}']:+.1%}" for c in columns))
    return table
