"""A plan in a terminal: the best layouts, why, and what less memory would cost."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from schedules.job import Job
from simulator.errors import printable
from simulator.outcome.explanation import routing_words
from simulator.units import format_bytes, format_time
from simulator.views import ranges
from simulator.views.data.facts import range_words
from simulator.views.text.compare import NamedRows, Row, close_call
from simulator.views.text.run import labelled, notes, spaced
from simulator.views.words import (
    counted,
    memory_needs,
    mfu_basis,
    value_words,
    verdict_words,
)

_RULE = "Rule of thumb (the least model parallelism that fits, EP and TP in a node)"
_FRONT = "Time against memory (each needs less memory than the one before)"
_LEAST_LAYOUT_CELLS = 60  # in a narrower column, a layout would take several lines
Numbered = Sequence[tuple[str, Row]]

_SWITCH_WORDS = {
    "training.dispatcher": "{}",
    "training.loss": "{} loss",
    "parallel.order": "order {}",
    "parallel.cp_style": "{} cp",
    "training.cuda_graphs": "CUDA graphs of {}",
    "training.fusions": "fused {}",
}


def layout_words(row: Row, known: Sequence[str] = ()) -> str:
    """Describe the layout of one row of a plan in a line, without the switches that are `known`."""
    degrees = [f"{a} {n}" for a in ("tp", "cp", "pp", "dp") if (n := row[f"parallel.{a}"]) > 1]
    parts = [" × ".join(degrees) or "one GPU"]
    if row["parallel.ep"] > 1:
        parts.append(f"ep {row['parallel.ep']}")
    if zero := row["parallel.zero"]:
        group = row["parallel.shard_group"]
        parts.append(f"ZeRO-{zero}" + f" in groups of {group}" * bool(group))
    if row["batch.micro"] > 1:
        parts.append(f"micro {row['batch.micro']}")
    if row["parallel.pp"] > 1:
        chunks, split = row["parallel.virtual_stages"] or 1, row["parallel.layer_split"]
        schedule = row["parallel.schedule"]
        name = schedule if isinstance(schedule, str) else "own schedule"
        parts.append(name + f" with {chunks} chunks" * (chunks > 1))
        parts += [f"{value_words(split)} split"] * (split != "even")
    how, layers, modules = (row[f"training.recompute{x}"] for x in ("", "_layers", "_modules"))
    if how == "full" and layers:
        parts.append(f"recompute {counted(layers, 'layer')}")
    elif how == "selective" and modules:
        parts.append(f"recompute {' + '.join(modules)}")
    elif how != "none":
        parts.append(f"{how} recompute")
    parts += [each for each in _switches(row) if each not in known]
    return ", ".join(parts) + _generator(row)


def _generator(row: Row) -> str:
    gpus, tp, ep = (row.get(f"post_training.generation.{name}") for name in ("gpus", "tp", "ep"))
    if not tp:
        return ""
    where = f"{counted(gpus, 'GPU')} of its own" if gpus else "the same GPUs"
    return f"; generator on {where}, tp {tp}" + f", ep {ep}" * (ep != 1)


def _switches(row: Row) -> list[str]:
    """A table that an older release made has none of these columns."""
    overlap = {axis: row.get(f"training.overlap.{axis}") for axis in ("tp", "ep", "dp", "cp", "pp")}
    parts = [f"{axis} overlap" for axis in ("tp", "ep") if overlap[axis]]
    parts += [f"no {axis} overlap" for axis in ("dp", "cp", "pp") if overlap[axis] is False]
    for key, words in _SWITCH_WORDS.items():
        if value := row.get(key):
            parts.append(words.format(" + ".join(value) if isinstance(value, list) else value))
    return parts


def plan_view(
    name: str,
    rows: Sequence[Row],
    fixed: Sequence[str],
    warnings: list[str],
    job: Job,
    runnable: str | None = None,
) -> RenderableType:
    """Lay out a plan: the best layout, how far the search got, and the alternatives.

    `runnable` is given under `any_layout`: the framework's own best, or empty if none was found.
    """
    best = rows[0]
    kept = [("Fixed", ", ".join(fixed))] * bool(fixed)
    title = Text(printable(name), "bold")
    warned = notes("Warnings", [*warnings, *filter(None, [best["warnings"]])], "bold yellow")
    if not best["among_best"]:
        facts = [("Leanest", layout_words(best)), *kept]
        return spaced(title, Text(best["why"], "bold red"), _facts(facts), warned)
    facts = [("Best", layout_words(best)), ("Step", _step(best, job)), *_run(best)]
    if best["step_time_range_s"]:
        facts.insert(2, ("Range", range_words(best)))
        facts.append(("Basis", best["evidence"]))
    facts.append(("Memory", f"{verdict_words(best).name}: {memory_needs(best)}"))
    if job.model.uses("experts"):
        facts.append(("Routing", routing_words(job)))
    if runnable is not None:
        facts.append(("Limit", _limit(best, runnable, job.framework.name)))
    facts += [("Search", search_words(best)), *kept]
    numbered = [(str(n), row) for n, row in enumerate(rows, 1)]
    few = [(n, row) for n, row in numbered if row["among_best"]]
    baseline = [(n, row) for n, row in numbered if row["rule_of_thumb"]]
    front = [(n, row) for n, row in numbered if row["on_memory_front"]]
    reasons = dict(sorted([*few, *baseline], key=lambda each: int(each[0])))
    call = close_call([(f"#{n}", row) for n, row in numbered])
    return spaced(
        title,
        _facts(facts),
        _table("The quickest, each with different degrees", few),
        Text(call, "bold yellow") if call else None,
        _more(f"{_RULE}: {_numbers(baseline) or 'nothing that fits'}", baseline, few),
        _more(f"{_FRONT}: {_numbers(front)}", front, few + baseline) if len(front) > 1 else None,
        notes("Why", [f"#{n}: {row['why']}" for n, row in reasons.items() if row["why"]], "bold"),
        warned,
    )


def _facts(facts: Sequence[tuple[str, str]]) -> RenderableType:
    return labelled((label, Text(printable(text))) for label, text in facts)


def _step(row: Row, job: Job) -> str:
    parts = [format_time(row["step_time_s"])]
    if row["tokens_per_s"]:
        parts.append(f"{ranges.tokens_per_s(row)} tokens/s")
    if row["mfu"]:
        parts.append(f"MFU {row['mfu']:.1%} {mfu_basis(job)}")
    return " · ".join(parts)


def _run(row: Row) -> list[tuple[str, str]]:
    parts = []
    if row["days"]:
        time_s = row["days"] * 86_400
        parts += [
            ranges.with_range(time_s, ranges.time_range(time_s, row), format_time),
            ranges.with_range(
                row["gpu_hours"], row["gpu_hours_range"], ranges.amount, " GPU-hours"
            ),
        ]
    if row["cost"]:
        parts.append(f"costs {ranges.with_range(row['cost'], row['cost_range'], ranges.amount)}")
    if row["goodput"] is not None:
        parts.append(f"goodput {row['goodput']:.1%}")
    elif parts:
        parts.append("without failures or checkpoints")
    return [("" if n else "Run", part) for n, part in enumerate(parts)]


def _limit(best: Row, runnable: str, framework: str) -> str:
    if not (cost := best["framework_cost"]):
        return f"no layout was found that {framework} can run and that fits"
    if cost == 1:
        return f"costs nothing: no layout that was found beats the best that {framework} can run"
    step = format_time(cost * best["step_time_s"])
    return f"the best that {framework} can run takes {step}, {cost - 1:.1%} longer: {runnable}"


def search_words(best: Row) -> str:
    """Say how far the search for this best layout got."""
    count = f"{counted(best['simulated'], 'layout')} simulated"
    if best["proven"]:
        switched = " with the usual switches, or one switch from the best" * bool(_switches(best))
        near = " to within 1%" * bool(_generator(best))
        return f"proven best{near}: {count}, and bounds rule out the rest{switched}"
    if best["rule_of_thumb"] and best["simulated"] == 1:
        return "not proven: only the rule of thumb was simulated before the search stopped"
    floor = best["lower_bound_s"]
    bound = f"None can be under {format_time(floor)}" if floor else "Some have no lower bound yet"
    if floor >= best["step_time_s"]:
        bound = "Some switches were not tried"
    text = f"not proven: {count} before the search stopped"
    text += ", and none beat the rule of thumb" * best["rule_of_thumb"]
    return f"{text}. {bound}; a longer budget may find better"


def _numbers(numbered: Numbered) -> str:
    return ", ".join(f"#{number}" for number, _ in numbered)


def _more(title: str, numbered: Numbered, shown: Numbered) -> RenderableType:
    """Give a title, and under it only the layouts that no table above has."""
    new = [(number, row) for number, row in numbered if number not in dict(shown)]
    return _table(title, new) if new else Text(title, "bold")


def _table(title: str, numbered: Numbered) -> RenderableType:
    switches = [_switches(row) for _, row in numbered]
    shared = [x for x in switches[0] if switches[1:] and all(x in each for each in switches)]
    title += f"; all with {', '.join(shared)}" * bool(shared)
    heads = ["layout", "step", "vs best", "MFU", "memory", "days", "cost"]
    lines = [
        [
            f"#{number} {layout_words(row, shared)}",
            format_time(row["step_time_s"]),
            f"{row['vs_best']:.2f}×",
            f"{row['mfu']:.1%}" if row["mfu"] else "",
            format_bytes(row["peak_memory_bytes"]) + verdict_words(row).mark,
            *(
                ranges.estimate(row[name], row[f"{name}_range"], ranges.amount) if row[name] else ""
                for name in ("days", "cost")
            ),
        ]
        for number, row in numbered
    ]
    return Group(Text(title, "bold"), NamedRows(heads, lines, _LEAST_LAYOUT_CELLS))
