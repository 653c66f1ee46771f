"""Names and phrases that the text and the plots share."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from schedules.build import counting
from schedules.job import Job
from schedules.ops import AXES
from simulator.errors import printable
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.setup import Setup
from simulator.units import format_bytes, format_count, format_time

AXIS_NAMES = {
    "tp": "tensor-parallel",
    "cp": "context-parallel",
    "ep": "expert-parallel",
    "pp": "pipeline",
    "dp": "data-parallel",
}

TAIL = "waiting for the longest response"

_METHODS = {"dpo": "DPO", "grpo": "GRPO", "ppo": "PPO"}
_OPTIMIZERS = {"adam": "Adam", "adam8bit": "8-bit Adam", "muon": "Muon", "sgd": "SGD"}
Tone = Literal["", "good", "doubtful", "bad"]


class VerdictWords(NamedTuple):
    """How a verdict on memory is shown."""

    name: str
    tone: Tone
    mark: str  # after a size in a table
    advice_title: str


VERDICTS = {
    "fits": VerdictWords("fits", "good", "", ""),
    "marginal": VerdictWords("marginal", "doubtful", " (marginal)", "To leave more room"),
    "over": VerdictWords("does not fit", "bad", " (over)", "To make it fit"),
}


def verdict_words(row: Mapping[str, Any]) -> VerdictWords:
    """Return the words for the verdict of a summary or a row. An older table has only `fits`."""
    if row["fits"] is None:  # a trace has no peak to judge
        return VerdictWords("unknown", "", "", "")
    return VERDICTS[row.get("memory_verdict") or ("fits" if row["fits"] else "over")]


def memory_needs(summary: Mapping[str, Any]) -> str:
    """Say what a job needs and what there is: on a GPU, and on a host if it offloads."""
    peak, usable = summary["peak_memory_bytes"], summary["usable_memory_bytes"]
    if usable is None:
        needs = [f"peak {format_bytes(peak)}; " * bool(peak) + "the GPU has no limit"]
    else:
        needs = [f"peak {format_bytes(peak)} of {format_bytes(max(usable, 0))} usable"]
    if held := summary.get("host_memory_bytes"):
        capacity = summary["host_capacity_bytes"]
        host = f"host {format_bytes(held)}" + (f" of {format_bytes(capacity)}" if capacity else "")
        needs.insert(0 if capacity and held > capacity else 1, host)
    return "; ".join(needs)


def shortened(text: str, most_letters: int) -> str:
    """Cut a long text short, and end it with an ellipsis.

    >>> shortened("interleaved", 6), shortened("gpipe", 6)
    ('inter…', 'gpipe')
    """
    return text if len(text) <= most_letters else text[: most_letters - 1] + "…"


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, in the singular or the plural.

    >>> counted(1, "rank"), counted(2048, "microbatch")
    ('1 rank', '2,048 microbatches')
    """
    ending = "" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count:,} {noun}{ending}"


def percent(share: float) -> str:
    """Write a share as a percentage, without rounding a small one to zero.

    >>> percent(0.273), percent(0.0001), percent(0)
    ('27.3%', '<0.1%', '0.0%')
    """
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def kind_label(kind: str) -> str:
    """Say what a colour of the timeline means."""
    if kind in AXES:
        return f"{kind} transfer"
    return {"tail": "idle tail", "host": "host"}.get(kind, kind)


def layout_note(outcome: Outcome) -> str:
    """Return a sentence on the job's layout, if its source knows one."""
    if isinstance(outcome, DescribedOutcome):
        return " · ".join(layout_of(outcome.setup)) + "."
    return ""


def time_note(outcome: Outcome) -> str:
    """Return a sentence on where the mean rank's time goes, unless phases or an abort say more."""
    if outcome.abort or outcome.phases or outcome.neighbours:
        return ""
    time_s = outcome.mean_breakdown_s
    parts = {
        "computing": sum(time_s[name] for name in ("compute", "recompute", "optimizer")),
        "exposed traffic": sum(time_s[axis] for axis in AXES),
        "bubble": time_s["bubble"],
    }
    parts["other waits"] = sum(time_s.values()) - sum(parts.values())
    shares = {name: part_s / (outcome.step_time_s or 1) for name, part_s in parts.items()}
    listed = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share >= 0.005)
    return f"A step takes {format_time(outcome.step_time_s)}: {listed}."


def layout_of(setup: Setup) -> list[str]:
    """Describe a job's layout: the parallel degrees above 1, and the choices that go with them."""
    job, pipeline = setup.job, setup.pipeline
    degrees = [f"{axis} {n}" for axis in job.mesh.order if (n := getattr(job.mesh, axis)) > 1]
    parts = [" × ".join(degrees) or "no parallelism"]
    if job.mesh.ep > 1:
        parts.append(f"ep {job.mesh.ep}")
    if job.zero:
        parts.append(f"ZeRO-{job.zero}")
    if job.mesh.pp > 1:
        parts.append(pipeline.name + (f", {pipeline.chunks} chunks" if pipeline.chunks > 1 else ""))
    if job.recompute != "none":
        parts.append(f"{job.recompute} recompute")
    return parts


def training_of(job: Job) -> list[str]:
    """Describe how a job trains: its framework, precision, adapters, optimizer and kernels."""
    precision = job.precision + f" with {job.fp8_scaling} scaling" * (job.precision == "fp8")
    parts = [job.framework.title, precision]
    if job.lora:
        weights = counting.weights(job.model, job.lora).items()
        trained = sum(count * weight.elements for weight, count in weights if weight.trained)
        kind = "QLoRA" if job.lora.base == "nf4" else "LoRA"
        targets = ", ".join(sorted(job.lora.targets))
        parts.append(
            f"{kind} of rank {job.lora.rank} on {targets} ({format_count(trained)} trained)"
        )
    parts.append(_OPTIMIZERS.get(job.optimizer, job.optimizer))
    parts += ["compiled"] * job.is_compiled
    parts += [f"{job.loss} loss"] * (job.loss != "plain")
    if job.mesh.ep > 1:
        parts.append(f"{job.dispatcher} dispatcher")
    if job.offload:
        parts.append(f"offloads {', '.join(sorted(job.offload))}")
    return parts


def method_of(job: Job) -> list[str]:
    """Describe a post-training job: its method, its responses and where they are generated."""
    if not (post := job.post_training):
        return []
    parts = [_METHODS.get(post.method, post.method)]
    if generation := post.generation:
        parts.append(f"{counted(post.samples_per_prompt, 'response')} a prompt")
        degrees = {"tp": generation.tp, "ep": generation.ep}
        split = "".join(f", {axis} {n}" for axis, n in degrees.items() if n > 1)
        parts.append(f"{generation.engine}{split} on {placement_of(job)}")
    return parts


def placement_of(job: Job) -> str:
    """Say where a job generates. The text is empty if it does not."""
    if not (post := job.post_training) or not post.generation:
        return ""
    if not post.generator_gpus:
        return "shared GPUs"
    stale = f", {counted(post.staleness, 'step')} stale" * bool(post.staleness)
    return counted(post.generator_gpus, "separate GPU") + stale


def mfu_basis(job: Job) -> str:
    """Say which peak a job's MFU is a share of."""
    return f"of the {job.precision} peak" + ", without frozen weights' gradients" * bool(job.lora)


def value_words(value: object) -> str:
    """Write a scenario's value much as a file would give it.

    >>> value_words([3, 1]), value_words(True), value_words(None)
    ('[3, 1]', 'true', 'default')
    """
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k}: {value_words(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_words, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "default" if value is None else printable(str(getattr(value, "__name__", value)))


def is_order(key: str, value: object) -> bool:
    """Whether a setting is a schedule that lists every rank's passes, which is too long to show."""
    return key.endswith("parallel.schedule") and isinstance(value, list | tuple)


def part_name(part: str) -> str:
    """A part of a traced step, as users read it."""
    axis, _, what = part.partition(" ")
    if what:
        return f"network: {axis} transfers" if what == "transfer" else f"waiting for {axis} peers"
    names = {"gemm": "GEMMs", "elementwise": "element-wise kernels", "host": "host delays"}
    names["finished"] = "waiting for others to finish"
    return names.get(part, part)
