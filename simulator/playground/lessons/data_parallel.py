"""The lessons on data parallelism: hiding the gradients' all-reduce, and sharding the state."""

from math import isclose

from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Check, Control, Lesson, each
from simulator.playground.lessons.common import (
    DATA_PARALLEL,
    EXPOSED,
    Values,
    ms,
    network,
    number,
    same,
    switch,
)
from simulator.scenario.read.source import load

_NETWORK = network([5, 10, 25, 50, 100], "25 GB/s")


def _explain_buckets(values: Values, outcome: DescribedOutcome) -> Check:
    bucket_mb, overlaps = number(values["bucket"]), values["overlap"] == "On"
    name, size_mb = ("bucket", bucket_mb) if overlaps else ("gradients", 400)
    textbook_ms = 2 * 3 / 4 * size_mb / number(values["network"])
    formula = (
        f"Exposed = 2(n − 1)/n × {name} ÷ rate = 1.5 × {size_mb:g} MB ÷ {values['network']} "
        f"= {ms(textbook_ms)}"
    )
    exposed_ms = 1000 * outcome.mean_breakdown_s["dp"]
    filling_ms = 4 * bucket_mb / 50  # a layer's backward pass gives 50 MB
    agrees = same(exposed_ms, textbook_ms)
    if not overlaps:
        why = "Every all-reduce waits for the backward pass to end, so nothing hides."
    elif bucket_mb == 400:
        why = "The one bucket is not ready until the backward pass ends, so nothing hides."
    else:
        why = (
            f"A bucket fills in {ms(filling_ms)} and its all-reduce takes {ms(textbook_ms)}, so "
            + ("all but the last hide." if agrees else "they queue, and more than one is exposed.")
        )
    return Check(formula, ms(exposed_ms), agrees, why)


BUCKETS = Lesson(
    "buckets",
    "Buckets",
    "8 layers with 50 MB of gradients each, data-parallel on n = 4 ideal GPUs",
    "A bucket's all-reduce starts once its gradients are ready. Shrink the buckets, and all but "
    f"the last hide behind the backward pass, unless the network is too slow. {EXPOSED}",
    load(DATA_PARALLEL),
    (
        Control(
            "bucket",
            "Bucket size",
            each("parallel.bucket_size", ["50 MB", "100 MB", "200 MB", "400 MB"]),
            "200 MB",
        ),
        _NETWORK,
        switch("overlap", "Overlap with the backward pass", "training.overlap.dp", "On"),
    ),
    focus="dp",
    explain=_explain_buckets,
)


def _explain_zero(values: Values, outcome: DescribedOutcome) -> Check:
    stage, n = int(values["stage"]), int(values["gpus"])
    terms = ["16", f"(4 + 12/{n})", f"(2 + 14/{n})", f"16/{n}"][stage]
    sharded, passes = (0, 12, 14, 16)[stage], 3 if stage == 3 else 2
    state_mb, sent_mb = (16 - sharded + sharded / n) * 200, passes * (n - 1) / n * 400
    formula = f"A GPU's state = {terms} bytes × 200M = {state_mb:,g} MB"
    peak = outcome.fullest.peak
    held_mb = (peak.parameters + peak.gradients + peak.optimizer) / 1e6
    moved_mb = outcome.mean_sent_bytes["dp"] / 1e6
    rest_mb = (peak.activations + peak.buffers) / 1e6
    why = (
        f"It sends {moved_mb:,g} MB, against {passes} × {n - 1}/{n} × 400 MB = {sent_mb:,g} MB. "
        f"Activations and buffers take {rest_mb:,g} MB."
    )
    agrees = isclose(held_mb, state_mb) and isclose(moved_mb, sent_mb)
    return Check(formula, f"{held_mb:,g} MB", agrees, why)


ZERO = Lesson(
    "zero",
    "ZeRO",
    "200M parameters on ideal GPUs. Each has 2 bytes of weight, 2 of gradient and 12 for Adam",
    "Stage 1 shards the optimizer's state, stage 2 the gradients too, and stage 3 the weights. "
    f"Only stage 3 sends more, half as much again, to gather the weights twice. {EXPOSED}",
    load(DATA_PARALLEL, {"cluster.gpu.memory": "3GB"}),
    (
        Control("stage", "ZeRO stage", each("parallel.zero", range(4)), "0"),
        Control(
            "gpus",
            "GPUs",
            {str(n): {"cluster.gpus": n, "batch.global": n} for n in (2, 4, 8, 16)},
            "4",
        ),
        _NETWORK,
    ),
    focus="dp",
    explain=_explain_zero,
)
