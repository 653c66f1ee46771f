"""A plan as rows, each layout with the reason for its place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from simulator.outcome.trust.ranking import too_close
from simulator.outcome.trust.traits import traits_of
from simulator.scenario.resolve.setup import prepare
from simulator.studies.plan.costs import whole_run
from simulator.studies.plan.search import RACK_GAIN, Found, key_of, ranking
from simulator.studies.plan.sizes import MOST_GPUS
from simulator.studies.plan.space import KEYS
from simulator.studies.plan.study import Plan
from simulator.studies.variants import Row, figures_of
from simulator.studies.workers import Failure
from simulator.units import format_bytes, format_time
from simulator.views.words import AXIS_NAMES, counted, memory_needs, value_words

if TYPE_CHECKING:
    from pandas import DataFrame

_CAUSES = {
    "compute": "computing",
    "recompute": "recomputation",
    "optimizer": "the optimizer",
    "bubble": "the bubble",
    "waiting": "waits for the host or peers",
    **{axis: f"{name} traffic" for axis, name in AXIS_NAMES.items()},
    **{name: f"the {name}" for name in ("reference", "teacher", "critic", "update", "sync")},
    "generation": "generation",
    "log_probs": "log-probabilities",
}
_OF_A_PLAN = (
    *("goodput", "days", "cost", "gpu_hours", "days_range", "cost_range", "gpu_hours_range"),
    *("vs_best", "too_close_to_call", "among_best", "on_memory_front", "rule_of_thumb"),
    *("framework_cost", "why", "proven", "lower_bound_s", "simulated", "fewest_gpus"),
)
_NOTABLE = 0.005  # of the best's step


def rows_of(plan: Plan) -> list[Row]:
    """A plan's rows, the best first. If nothing fits, the one layout that comes nearest."""
    if not plan.best:
        nearest = min(plan.search.found, key=lambda each: each.memory_bytes)
        return [_row(plan, nearest) | {"why": _nothing_fits(plan, nearest)}]
    shown = {key_of(each.overrides): each for each in (*plan.best, *plan.leaner)}
    for each in filter(None, (plan.baseline, plan.runnable)):
        shown.setdefault(key_of(each.overrides), each)
    return [_row(plan, each) for each in sorted(shown.values(), key=ranking)]


def best_row(plan: Plan) -> Row:
    """The first of the plan's rows, without the work of the others."""
    return _row(plan, plan.best[0]) if plan.best else rows_of(plan)[0]


def refused_row(failure: Failure) -> Row:
    """A row for a plan that could not be made."""
    return dict.fromkeys((*KEYS, "parallel.dp", *_OF_A_PLAN)) | figures_of(failure)


def _too_close(plan: Plan, found: Found, best: Found) -> bool:
    """Whether a real run of this layout could well beat one of the best."""
    if found is best or not found.summary["step_time_range_s"]:
        return False
    a, b = (traits_of(prepare(plan.search.scenario(each.overrides))) for each in (found, best))
    return too_close(a, b, found.time_s / best.time_s)


def layout_of(plan: Plan, found: Found) -> Row:
    """The searched keys of a layout, with those that the scenario sets."""
    space = plan.search.tree.space
    overrides = found.overrides | space.fixed
    row = {key: _plain(overrides.get(key)) for key in space.keys}
    replica = row["parallel.tp"] * row["parallel.cp"] * row["parallel.pp"]
    return row | {"parallel.dp": space.trainer_gpus(overrides) // replica}


def _row(plan: Plan, found: Found) -> Row:
    search, best = plan.search, plan.best[0] if plan.best else None
    quickest_s = [each.time_s for each in search.best_of.values()]
    row = layout_of(plan, found) | figures_of(found.summary)
    return (
        row
        | whole_run(search.scenario(found.overrides), found.summary, plan.terms)
        | {
            "vs_best": (found.time_s / best.time_s if best.time_s else 1.0) if best else None,
            "too_close_to_call": best is not None and _too_close(plan, found, best),
            "among_best": found in plan.best,
            "on_memory_front": found is best or found in plan.leaner,
            "rule_of_thumb": bool(plan.baseline and plan.baseline.overrides == found.overrides),
            "framework_cost": _limit_cost(plan, found),
            "why": _why(found, best) if best else None,
            "proven": found is best and search.proven,
            "lower_bound_s": min(search.bound_s, *quickest_s) if best else None,
            "simulated": len(search.found),
            "fewest_gpus": plan.size.gpus if plan.size else None,
        }
    )


def _limit_cost(plan: Plan, found: Found) -> float | None:
    """The best row under `any_layout` gives the framework's own best step, over its own."""
    if not plan.runnable or found is not plan.best[0]:
        return None
    return plan.runnable.time_s / found.time_s if found.time_s else 1.0


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | list | None) else value_words(value)


def _why(found: Found, best: Found) -> str:
    if found is best:
        return " ".join(found.summary["explanation"])
    if found.crosses_racks and found.time_s < best.time_s:
        return f"Its experts cross racks for a gain of under {RACK_GAIN:.0%}, which is too unsure."
    parts = "phases_s" if "generation" in best.summary.get("phases_s", ()) else "breakdown_s"
    ours, theirs = found.summary[parts], best.summary[parts]
    changes = sorted(((x - theirs.get(n, 0), _CAUSES[n]) for n, x in ours.items()), reverse=True)
    least_s = _NOTABLE * best.time_s
    losses = [f"{_rounded(x)} more on {name}" for x, name in changes[:2] if x > least_s]
    gains = [f"{_rounded(-x)} less on {name}" for x, name in changes[-1:] if -x > least_s]
    if not losses:
        return "Its step is spent much as the best's is."
    return f"Spends {', but '.join([' and '.join(losses), *gains])}."


def _rounded(time_s: float) -> str:
    return format_time(float(f"{time_s:.2g}"))


def _nothing_fits(plan: Plan, nearest: Found) -> str:
    summary, space = nearest.summary, plan.search.tree.space
    asked = space.scenario.parallel.memory_limit
    how = f" within {format_bytes(asked)}" if asked else " with room to spare" * summary["fits"]
    text = f"Nothing fits on {counted(summary['gpus'], 'GPU')}{how}"
    text += f": the leanest layout found has {memory_needs(summary)}."
    if summary["memory_verdict"] == "marginal" and not asked:
        return f"{text} That is marginal; to accept such layouts, set parallel.memory_limit."
    if plan.size and plan.size.is_fewest:
        return f"{text} The fewest GPUs that would do are {plan.size.gpus:,}."
    if plan.size:
        return f"{text} {plan.size.gpus:,} GPUs would do; there was no time to rule out all fewer."
    if space.scenario.cluster.graph is not None:
        return f"{text} Plan on a preset to learn how many GPUs would do."
    return (
        f"{text} No larger cluster was found to do, within the time and up to"
        f" {max(MOST_GPUS, 4 * summary['gpus']):,} GPUs: leave more keys to the plan, or offload."
    )


def table_of(rows: list[Row], **attrs: object) -> DataFrame:
    """A plan's rows as a DataFrame."""
    from pandas import DataFrame, Series

    table = DataFrame(rows)
    for key in KEYS:  # so that a whole number beside a gap stays one, and a row can be run
        if any(row[key] is None for row in rows):
            table[key] = Series([row[key] for row in rows], dtype=object)
    table.attrs.update(attrs.items())
    return table
