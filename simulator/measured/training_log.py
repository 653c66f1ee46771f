"""The steady step and the peak memory in a log of Megatron, torchtitan or Hugging Face's Trainer.

Only numbers leave a log, since its text may hold an environment's secrets.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median_low

from simulator.errors import refuse_file
from simulator.measured.log_lines import NUMBER, lines_of
from simulator.scenario.resolve.setup import Setup

_STEADY_WITHIN = 0.1  # of the median; further off is warm-up, a checkpoint or an evaluation
_SAME_BATCH_WITHIN = 0.05
_COUNT = r"\d{1,3}(?:,\d{3}){1,4}|\d{1,15}"


def _pattern(text: str) -> re.Pattern[str]:
    """A space stands for any run of blanks."""
    return re.compile(text.replace(" ", r"\s+"))


_ITERATION = _pattern(
    rf"iteration\s*(\d{{1,15}})\s*/.{{0,300}}?time per iteration \((m?s)\):\s*({NUMBER})"
)
_MEGATRON_BATCH = _pattern(rf"global batch size:\s*({_COUNT})")
_MEGATRON_MEMORY = _pattern(rf"max allocated: ({NUMBER}).{{0,80}}?max reserved: ({NUMBER})")
_TITAN_STEP = _pattern(
    rf"step:\s*(\d{{1,15}}) .{{0,200}}?memory:\s*({NUMBER})GiB.{{0,40}}?[tw]ps:\s*({_COUNT})"
)
_TITAN_START = _pattern("Training starts at step")
_STAMP = _pattern(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d[,.]\d{3})")
_BAR = re.compile(
    r"\d%\|[^|]{0,400}\|\s*(\d{1,15})/(\d{1,15})\s+\[((?:\d{1,4}:){1,2}\d\d)<"
    rf"[^,]{{1,20}},\s*({NUMBER})(s/it|it/s)"
)
_TRAINER_STEPS = _pattern(rf"Total optimization steps = ({_COUNT})")
_TRAINER_BATCH = _pattern(rf"Total train batch size [^=]{{0,80}}= ({_COUNT})")
_TRAINER_CLOCK = _pattern(rf"'loss':.{{0,400}}?'train_runtime': ({NUMBER})")
_TRAINER_RATE = _pattern(rf"train_(steps|samples)_per_second['\"]?\s*[:=]\s*'?({NUMBER})")
_OF_INTEREST = re.compile(r"iteration|allocated|step|%\||train")  # spares most lines the patterns


@dataclass(frozen=True)
class TrainingLog:
    """What a training log measured."""

    format: str  # megatron, torchtitan or transformers
    step_time_s: float  # the steady step: without warm-up and outliers
    steps: int  # how many logged step times that is the mean of
    peak_memory_bytes: float | None  # allocated
    reserved_memory_bytes: float | None
    notes: list[str]


def read_log_of(path: Path, setup: Setup) -> TrainingLog:
    """Read the log of a run of this scenario, whose batch turns a rate into a step time."""
    job = setup.job
    sequences = job.global_batch
    return read_log(path, sequences * job.seq_len / len(setup.gpus), sequences)


def read_log(
    path: Path, tokens_per_gpu_step: float | None = None, sequences_per_step: int | None = None
) -> TrainingLog:
    """Read a training log. The batch is needed only where the log gives nothing but a rate.

    Where the log shows another batch than the one given, a note says so.
    """
    lines = [line for line in lines_of(path) if _OF_INTEREST.search(line)]
    log = (
        _megatron(lines, sequences_per_step)
        or _torchtitan(lines, tokens_per_gpu_step, path)
        or _trainer(lines, sequences_per_step)
    )
    if log is None:
        cause = "has no step time in the form of Megatron, torchtitan or Hugging Face's Trainer"
        fix = "give the log of a run that finished some steps; Megatron's last rank prints them"
        raise refuse_file(path, cause, fix)
    return log


def _megatron(lines: list[str], sequences: int | None) -> TrainingLog | None:
    times_s: dict[int, float] = {}
    memory: list[tuple[float, float]] = []
    batch, last, notes = None, 0, []
    for line in lines:
        if found := _ITERATION.search(line):
            now = _count(_MEGATRON_BATCH, [line]) or batch
            if times_s and (int(found[1]) < last or now != batch):
                times_s = {}
                notes = ["The run starts again or changes its batch, so only its last part counts."]
            batch, last = now, int(found[1])
            times_s[last] = float(found[3]) / (1000 if found[2] == "ms" else 1)
        memory += [(float(a) * 2**20, float(b) * 2**20) for a, b in _MEGATRON_MEMORY.findall(line)]
    allocated, reserved = map(max, zip(*memory)) if memory else (None, None)
    if memory:
        notes.append("Megatron reports memory early in a run, and only for some ranks.")
    notes += _other_batch(batch, sequences, "sequences a step")
    return _steady("megatron", _after_first(times_s.values(), notes), notes, allocated, reserved)


def _torchtitan(lines: list[str], tokens: float | None, path: Path) -> TrainingLog | None:
    rates: dict[int, int] = {}  # tokens/s of a GPU, by step
    clock_s: dict[int, float] = {}
    reserved, notes = 0.0, []
    has_started = False
    for line in lines:
        if found := _TITAN_STEP.search(line):
            if has_started and rates:
                rates, clock_s, reserved = {}, {}, 0.0
                notes = ["The run starts again, so only its last part counts."]
            has_started = False
            reserved = max(reserved, float(found[2]) * 2**30)
            rates.setdefault(int(found[1]), int(found[3].replace(",", "")))  # ranks repeat a step
            if stamp := _STAMP.search(line):
                with suppress(ValueError):
                    moment = datetime.fromisoformat(f"{stamp[1]}T{stamp[2]}Z")
                    clock_s.setdefault(int(found[1]), moment.timestamp())
        elif _TITAN_START.search(line):
            has_started = True
    if not (positive := [rate for rate in rates.values() if rate]):
        return None
    if times_s := _intervals(clock_s):
        logged = median_low(times_s) * median_low(positive[1:] or positive)
        notes += _other_batch(logged, tokens, "tokens a GPU in a step")
    elif tokens:
        times_s = _after_first((tokens / rate for rate in positive), notes)
        notes.append("The step time is the scenario's tokens over the log's tokens a second.")
    else:
        raise refuse_file(path, "gives tokens a second, but no times", "give the run's scenario")
    return _steady("torchtitan", times_s, notes, None, reserved)


def _trainer(lines: list[str], sequences: int | None) -> TrainingLog | None:
    """Use the best that the log has: its running clock, its progress bar, or its final rate."""
    batch = _count(_TRAINER_BATCH, lines)
    notes = _other_batch(batch, sequences, "sequences a step")
    bars = [_BAR.search(line) if "%|" in line else None for line in lines]
    # Evaluation draws bars too. That of training runs for longest.
    longest = max(filter(None, bars), key=lambda bar: (len(bar[3]), bar[3]), default=None)
    total = _count(_TRAINER_STEPS, lines) or (longest and int(longest[2]))
    clock_s: dict[int, float] = {}
    smoothed_s: dict[int, float] = {}
    logged_s = None
    for line, bar in zip(lines, bars):
        if bar and int(bar[2]) == total and (rate := float(bar[4])):
            smoothed_s.setdefault(int(bar[1]), rate if bar[5] == "s/it" else 1 / rate)
            if logged_s is not None:  # the bar is drawn again below each line of metrics
                clock_s[int(bar[1])], logged_s = logged_s, None
        if found := _TRAINER_CLOCK.search(line):
            logged_s = float(found[1])
    if times_s := _intervals(clock_s):
        return _steady("transformers", times_s, notes)
    is_trainer = any("'loss':" in line or "train_runtime" in line for line in lines) or batch
    if is_trainer and len(smoothed_s) > 1:
        notes.append("The step time is from the later half of the progress bar, which smooths it.")
        return _steady("transformers", list(smoothed_s.values())[len(smoothed_s) // 2 :], notes)

    final = {unit: float(x) for line in lines for unit, x in _TRAINER_RATE.findall(line)}
    notes.append("The log gives only the whole run's rate, with its warm-up and checkpoints.")
    if (samples := batch or sequences) and final.get("samples") and final.get("steps", 0) < 0.1:
        times_s = [samples / final["samples"]]  # steps a second are rounded to three decimals
    elif final.get("steps"):
        times_s = [1 / final["steps"]]
    return _steady("transformers", times_s, notes)


def _count(pattern: re.Pattern[str], lines: list[str]) -> int | None:
    """The last whole number that the pattern finds."""
    found = next(filter(None, map(pattern.search, reversed(lines))), None)
    return int(found[1].replace(",", "")) if found else None


def _intervals(clock_s: dict[int, float]) -> list[float]:
    """The time of a step between each two readings of a clock, which are keyed by step."""
    pairs = pairwise(sorted(clock_s.items()))
    return [(end - start) / (b - a) for (a, start), (b, end) in pairs if end > start]


def _after_first(times_s: Iterable[float], notes: list[str]) -> list[float]:
    """The first step compiles kernels and opens connections, so it counts only if it is alone."""
    positive = [time_s for time_s in times_s if time_s > 0]
    if len(positive) == 1:
        notes.append("Only one step time is logged, and it may include the warm-up.")
    return positive[1:] or positive


def _other_batch(logged: float | None, given: float | None, unit: str) -> list[str]:
    if logged and given and abs(logged / given - 1) > _SAME_BATCH_WITHIN:
        return [f"The log has {logged:,.0f} {unit}, but the scenario has {given:,.0f}."]
    return []


def _steady(
    framework: str,
    times_s: list[float],
    notes: list[str],
    allocated_bytes: float | None = None,
    reserved_bytes: float | None = None,
) -> TrainingLog | None:
    if not times_s:
        return None
    usual_s = median_low(times_s)
    kept = [time_s for time_s in times_s if abs(time_s / usual_s - 1) <= _STEADY_WITHIN]
    if left_out := len(times_s) - len(kept):
        notes = [
            *notes,
            f"Left out, as over {_STEADY_WITHIN:.0%} from the median: {left_out:,} of "
            f"{len(times_s):,} step times. The mean of all is {fmean(times_s):.4g} s.",
        ]
    return TrainingLog(framework, fmean(kept), len(kept), allocated_bytes, reserved_bytes, notes)
