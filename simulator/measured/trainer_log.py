"""The logs of Hugging Face's Trainer, and of TRL, axolotl, LLaMA-Factory and ms-swift above it.

The step comes from the elapsed time in lines of metrics, or else from training's progress bar. The
final rate is the last resort, since it includes the warm-up.
"""

import re
from math import floor, log10

from simulator.measured.log_lines import COUNT, NUMBER, last_count, pattern, seconds
from simulator.measured.progress_bars import Bar, bar_stretches, follow, training_bar
from simulator.measured.steady import (
    RESTARTED,
    Reading,
    Stretch,
    TrainingLog,
    other_batch,
    steady,
    stretches,
)


def _metric(name: str, value: str = NUMBER) -> re.Pattern[str]:
    """Match a metric in Python's or JSON's quotes. From release 5, its number is quoted too."""
    return re.compile(rf"""['"](?:{name})['"]:\s*(?P<quote>['"]?)(?P<value>{value})""")


_STEPS = pattern(rf"Total optimization steps = ({COUNT})")
_BATCH = pattern(rf"Total train batch size [^=]{{0,80}}= ({COUNT})")
_RATE = pattern(rf"train_(steps|samples)_per_second['\"]?\s*[:=]\s*['\"]?({NUMBER})")
_CHECKPOINT = pattern("Saving model checkpoint|Writing model shards")
LOSS, _RUNTIME, _EVALUATION = map(_metric, ("loss", "train_runtime", r"eval_(?:\w{1,99}_)?runtime"))
_STEP = _metric("current_steps|global_step/max_steps|iteration", r"\d{1,15}")
_ELAPSED = _metric("elapsed_time", r"""\d[\d\s:,.dayshm]{0,30}(?=['"])""")
_ALLOCATED_GIB = _metric(r"vram_allocated|memory/max_allocated ?\(GiB\)")
_RESERVED_GIB = _metric(r"vram_reserved|memory\(GiB\)|memory/device_reserved ?\(GiB\)")
_QUOTED_DIGITS = 4


def trainer_log(lines: list[str], sequences: int | None) -> TrainingLog | None:
    """Use the best that the log has: its running clock, its progress bar, or its final rate."""
    batch = last_count(_BATCH, lines)
    if not (batch or any(LOSS.search(line) or "train_runtime" in line for line in lines)):
        return None
    notes = other_batch(batch, sequences, "sequences a step")
    memory = _most_bytes(_ALLOCATED_GIB, lines), _most_bytes(_RESERVED_GIB, lines)
    runtimes, elapsed, bars, evaluated_share = _clocks(lines)
    bar = training_bar(bars, last_count(_STEPS, lines))
    timed = [
        (stretches(_last_run(runtimes)), len(_last_run(runtimes)) < len(runtimes)),
        (bar_stretches(bar) if bar else [], sum(each.has_loss for each in bars) > 1),
        (stretches(_last_run(elapsed)), len(_last_run(elapsed)) < len(elapsed)),
    ]
    timed.sort(key=lambda each: all(stretch.has_checkpoint for stretch in each[0]))
    for found, restarts in timed:
        if log := steady("transformers", found, notes + [RESTARTED] * restarts, *memory):
            return log

    final = {unit: float(x) for line in lines for unit, x in _RATE.findall(line)}
    notes.append("The log gives only the whole run's rate, with its warm-up and checkpoints.")
    if (samples := batch or sequences) and final.get("samples") and final.get("steps", 0) < 0.1:
        step_s = samples / final["samples"]  # steps a second are rounded to three decimals
    else:
        step_s = 1 / final["steps"] if final.get("steps") else 0
    return steady("transformers", [Stretch(step_s * (1 - evaluated_share))], notes, *memory)


def _clocks(lines: list[str]) -> tuple[list[Reading], list[Reading], list[Bar], float]:
    """Read `train_runtime`, `elapsed_time` and the bars; and the run's share of evaluation."""
    runtimes: list[Reading] = []
    elapsed: list[Reading] = []
    bars: list[Bar] = []
    now, evaluated_share, after_loss = Reading(0, 0), 0.0, False
    unnumbered: Reading | None = None
    for line in lines:
        if "%|" in line:
            follow(bars, line, now, after_loss)
            if unnumbered and bars:  # the bar below a line of metrics gives its step
                runtimes.append(unnumbered._replace(step=bars[-1].readings[-1].step))
            unnumbered, after_loss = None, False
        if _CHECKPOINT.search(line):
            now = now._replace(checkpoints=now.checkpoints + 1)
        if "{" not in line:
            continue
        if found := _EVALUATION.search(line):
            now = now._replace(evaluated_s=now.evaluated_s + float(found["value"]))
        has_loss = bool(LOSS.search(line))
        after_loss |= has_loss
        if (found := _RUNTIME.search(line)) and (time_s := float(found["value"])):
            last_digit_s = 10 ** (floor(log10(time_s)) + 1 - _QUOTED_DIGITS) * bool(found["quote"])
            if has_loss:
                unnumbered = now._replace(time_s=time_s, rounding_s=last_digit_s)
            else:
                evaluated_share = now.evaluated_s / time_s
        if (step := _STEP.search(line)) and (found := _ELAPSED.search(line)):
            time_s = seconds(found["value"])
            elapsed.append(now._replace(step=int(step["value"]), time_s=time_s, rounding_s=1))
    return runtimes, elapsed, bars, evaluated_share


def _last_run(readings: list[Reading]) -> list[Reading]:
    starts = [n for n in range(1, len(readings)) if readings[n].step < readings[n - 1].step]
    return readings[max(starts, default=0) :]


def _most_bytes(gib: re.Pattern[str], lines: list[str]) -> float | None:
    found = filter(None, (gib.search(line) for line in lines if "{" in line))
    return max((float(each["value"]) * 2**30 for each in found), default=0) or None
