"""The lessons on pipelines: their bubbles, and a long link between two stages."""

from simulator.errors import refuse
from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Check, Control, Lesson, each
from simulator.playground.lessons.common import EXPOSED, LAYER, Values, ms, number, replayed, same
from simulator.scenario.read.source import Overrides, load
from simulator.units import format_bytes
from simulator.views.words import percent

SCHEDULES = {
    "Naive": "naive",
    "GPipe": "gpipe",
    "1F1B": "1f1b",
    "Interleaved": "interleaved",
    "ZB-H1": "zb-h1",
    "ZB-V": "zb-v",
    "DualPipe": "dualpipe",
}
_FORWARD_MS = 48  # of a microbatch through the whole model. Its backward takes twice as long
_LINK_GB_S = 25
_NOTES = {
    "Naive": "Only one GPU works at a time, so more microbatches do not help.",
    "GPipe": "Every forward runs before any backward, so a GPU holds {held} of activations.",
    "1F1B": "Backwards start early and free their activations, so a GPU holds at most {held}.",
    "Interleaved": "Each GPU holds two stages of half the size, which halves 1F1B's idle time.",
    "ZB-H1": "Weights' gradients wait to fill gaps, which leaves a third of 1F1B's idle time.",
    "ZB-V": "It fills gaps as ZB-H1 does, with two half stages a GPU: a sixth of 1F1B's idle time.",
    "DualPipe": "It is fed from both ends, so a GPU holds two stages' weights: {weights}, "
    "twice the other schedules'.",
}


def _schedules(names: list[str]) -> Control:
    options = {name: {"parallel.schedule": SCHEDULES[name]} for name in names}
    return Control("schedule", "Schedule", options, "GPipe", is_slider=False)


def _cut(keys: Overrides) -> Overrides:
    """Cut the same model so that each pass is one op, and so one box in the timeline."""
    chunks = 2 if keys["parallel.schedule"] in ("interleaved", "zb-v") else 1
    layers = keys.get("parallel.pp", 4) * chunks
    return {
        "model.layers": layers,
        **{f"model.profile.{part}": f"{_FORWARD_MS // layers}ms" for part in LAYER},
        "model.profile.saved": f"{6000 // layers}MB",
        "model.profile.parameters": f"{480 // layers}M",
    }


def _fitted_to_the_schedule(keys: Overrides) -> Overrides:
    p, m, schedule = keys["parallel.pp"], keys["batch.global"], keys["parallel.schedule"]

    def need(least: int, cause: str) -> None:
        if m < least:
            raise refuse("batch.global", f"{cause}, so {p} ranks need at least {least}")

    if schedule == "dualpipe":
        if p % 2:
            cause = "DualPipe pairs each rank with its mirror image, so it needs an even number"
            raise refuse("parallel.pp", cause)
        need(2 * p, "DualPipe fills the pipeline from both ends")
    if schedule != "interleaved":
        return _cut(keys)
    need(p, "interleaving sends them round in groups that fill the pipeline")
    group = min(n for n in range(p, m + 1) if m % n == 0)
    return {**_cut(keys), "parallel.microbatch_group": group}


def _textbook_bubble(schedule: str, p: int, m: int) -> tuple[str, float]:
    """The bubble's share, from each schedule's paper, where a pass's three parts take as long."""
    if schedule == "Naive":
        return f"(p − 1)/p = {p - 1}/{p}", (p - 1) / p
    times = {"Interleaved": 2, "ZB-H1": 3, "ZB-V": 6, "DualPipe": 3}.get(schedule, 1)
    less = 2 if schedule == "DualPipe" else 1
    symbol, work = (f"{times}m", f"{times} × {m}") if times > 1 else ("m", m)
    formula = f"(p − {less})/({symbol} + p − {less}) = {p - less}/({work} + {p - less})"
    return formula, (p - less) / (times * m + p - less)


def _explain_bubble(values: Values, outcome: DescribedOutcome) -> Check:
    schedule, p, m = values["schedule"], int(values["stages"]), int(values["microbatches"])
    formula, share = _textbook_bubble(schedule, p, m)
    step_s, times_s, peak = outcome.step_time_s, outcome.mean_breakdown_s, outcome.fullest.peak
    simulated, send_ms = percent(times_s["bubble"] / step_s), number(values["sent"]) / _LINK_GB_S
    textbook_s = times_s["compute"] / (1 - share)
    unsent_s = textbook_s
    if schedule in ("ZB-H1", "ZB-V") and m < 2 * p:  # which may run out of work for the gaps
        unsent_s = replayed(BUBBLES, {**values, "sent": "Nothing"}).step_time_s
    causes = []
    if not same(gaps_ms := 1000 * (unsent_s - textbook_s), 0):
        causes.append(f"{ms(gaps_ms)} of gaps that so few microbatches cannot fill")
    if send_ms:
        simulated += f" + {percent((times_s['pp'] + times_s['dp']) / step_s)} exposed"
        sums = ", and to summing the two copies' gradients" * bool(times_s["dp"])
        causes.append(f"{ms(1000 * (step_s - unsent_s))} lost to {ms(send_ms)} sends{sums}")
    held, weights = format_bytes(peak.activations), format_bytes(peak.parameters)
    why = _NOTES[schedule].format(held=held, weights=weights)
    if causes:
        why = f"The formula omits {', and '.join(causes)}."
    return Check(f"Bubble = {formula} = {percent(share)}", simulated, not causes, why)


_IDEAL = {
    "cluster": {"preset": "ideal", "gpu": {"memory": "20GB"}},
    "training": {"framework": "textbook"},
}

BUBBLES = Lesson(
    "bubbles",
    "Bubbles",
    "One model, cut into equal stages on p ideal GPUs, and m microbatches",
    "The gaps are the bubble: stages wait while the pipeline fills and drains. With several "
    f"microbatches in flight, more of them shrink its share. {EXPOSED}",
    load(_IDEAL),
    (
        Control(
            "microbatches", "Microbatches", each("batch.global", [1, 2, 4, 6, 8, 12, 16, 24]), "8"
        ),
        Control(
            "stages",
            "Pipeline ranks",
            {str(n): {"cluster.gpus": n, "parallel.pp": n} for n in (2, 3, 4, 6, 8)},
            "4",
        ),
        Control(
            "sent",
            "Sent between stages",
            {"Nothing": {}}
            | {
                size: {"model.profile.output": size, "cluster.nic_bandwidth": f"{_LINK_GB_S}GB/s"}
                for size in ("50 MB", "100 MB", "200 MB")
            },
            "Nothing",
        ),
        _schedules(list(SCHEDULES)),
    ),
    focus="bubble",
    follows=_fitted_to_the_schedule,
    explain=_explain_bubble,
)


def _explain_sites(values: Values, outcome: DescribedOutcome) -> Check:
    schedule, m, delay_ms = values["schedule"], int(values["microbatches"]), number(values["delay"])
    chunks = 2 if schedule == "Interleaved" else 1
    forward_ms = _FORWARD_MS / 4 / chunks
    alone_ms = (chunks * m + 3) * 3 * forward_ms
    crossings, send_ms = 2 * (2 * chunks - 1), delay_ms + 50 / number(values["link"])
    # The gradient norm is summed by two passes round a ring, each of which goes there and back.
    norm_ms = 4 * delay_ms
    textbook_ms = alone_ms + crossings * send_ms + norm_ms
    formula = (
        f"Step = {ms(alone_ms)} + {crossings} crossings × {ms(send_ms)} + {ms(norm_ms)} of "
        f"gradient norm = {ms(textbook_ms)}"
    )
    step_ms = 1000 * outcome.step_time_s
    waits = (
        f"The critical path has {ms(1000 * outcome.critical_path_s['pp'] - norm_ms)} of crossings"
    )
    if agrees := same(step_ms, textbook_ms):
        why = f"Only {crossings} crossings hold up the step. The others hide behind compute."
    elif schedule == "1F1B":
        why = f"{waits}: each forward waits for an earlier one's round trip."
    else:
        why = f"{waits}: each outlasts a forward pass of {ms(forward_ms)}, so they queue."
    return Check(formula, ms(step_ms), agrees, why)


SITES = Lesson(
    "sites",
    "Two sites",
    "Two ideal GPUs in each site. The formula adds to one site's step, and a crossing is the "
    "delay plus 50 MB's time",
    "GPipe hides a long link until a crossing outlasts a forward pass. 1F1B waits for round trips, "
    f"and interleaving crosses three times as often. {EXPOSED}",
    load(
        _IDEAL,
        {
            "cluster.gpus": 4,
            "cluster.sites.count": 2,
            "model.profile.output": "50MB",
            "parallel.pp": 4,
        },
    ),
    (
        Control(
            "delay",
            "Delay, one way",
            each("cluster.sites.latency", [f"{n} ms" for n in (0, 2, 5, 10, 20)]),
            "5 ms",
        ),
        Control(
            "link",
            "Link between the sites",
            each("cluster.sites.bandwidth", ["5 GB/s", "12.5 GB/s", "50 GB/s"]),
            "12.5 GB/s",
        ),
        Control("microbatches", "Microbatches", each("batch.global", [4, 8, 12]), "8"),
        _schedules(["GPipe", "1F1B", "Interleaved"]),
    ),
    focus="pp",
    follows=_cut,
    explain=_explain_sites,
)
