"""The steady step and the peak memory in a log of Megatron, torchtitan or Hugging Face's Trainer.

Only numbers leave a log, since its text may hold an environment's secrets.
"""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from statistics import median_low

from simulator.errors import refuse_file
from simulator.measured.log_lines import COUNT, NUMBER, last_count, lines_of, pattern
from simulator.measured.steady import (
    RESTARTED,
    Reading,
    Stretch,
    TrainingLog,
    other_batch,
    steady,
    stretches,
)
from simulator.measured.trainer_log import LOSS, trainer_log
from simulator.scenario.resolve.setup import Setup

_ITERATION = pattern(
    rf"iteration\s*(\d{{1,15}})\s*/.{{0,300}}?time per iteration \((m?s)\):\s*({NUMBER})"
)
_MEGATRON_BATCH = pattern(rf"global batch size:\s*({COUNT})")
_MEGATRON_MEMORY = pattern(rf"max allocated: ({NUMBER}).{{0,80}}?max reserved: ({NUMBER})")
_TITAN_STEP = pattern(
    rf"step:\s*(\d{{1,15}}) .{{0,200}}?memory:\s*({NUMBER})GiB.{{0,40}}?[tw]ps:\s*({COUNT})"
)
_TITAN_START = pattern("Training starts at step")
_STAMP = pattern(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d[,.]\d{3})")
_BRIDGE_GB = {
    kind: pattern(rf"mem-max-{kind}-gigabytes:\s*({NUMBER})") for kind in ("allocated", "reserved")
}
# This spares most lines the patterns.
_OF_INTEREST = re.compile(r"iteration|allocated|step|%\||train|loss|runtime|checkpoint|shards")


def read_log_of(path: Path, setup: Setup) -> TrainingLog:
    """Read the log of a run of this scenario, whose batch turns a rate into a step time."""
    job, post = setup.job, setup.job.post_training
    if post and post.generation and post.update_batch != job.global_batch:
        cause = "times optimizer steps, and only some of this job's include generation"
        raise refuse_file(path, cause, "give the time of a whole step in a table of runs")
    examples = job.global_batch // (post.sequences_per_example if post else 1)
    return read_log(path, job.global_batch * job.seq_len / len(setup.gpus), examples)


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
        or trainer_log(lines, sequences_per_step)
    )
    if log is None:
        raise refuse_file(path, *_why_no_step(lines))
    return log


def _megatron(lines: list[str], sequences: int | None) -> TrainingLog | None:
    times_s: dict[int, float] = {}
    memory: list[tuple[float, float]] = []
    batch, last, notes = None, 0, []
    for line in lines:
        if found := _ITERATION.search(line):
            now = last_count(_MEGATRON_BATCH, [line]) or batch
            if times_s and (int(found[1]) < last or now != batch):
                times_s = {}
                notes = ["The run starts again or changes its batch, so only its last part counts."]
            batch, last = now, int(found[1])
            times_s[last] = float(found[3]) / (1000 if found[2] == "ms" else 1)
        memory += [(float(a) * 2**20, float(b) * 2**20) for a, b in _MEGATRON_MEMORY.findall(line)]
        if all(peaks := [each.search(line) for each in _BRIDGE_GB.values()]):
            allocated_gb, reserved_gb = (float(each[1]) for each in peaks if each)
            memory.append((allocated_gb * 1e9, reserved_gb * 1e9))
    allocated, reserved = map(max, zip(*memory)) if memory else (None, None)
    if memory:
        notes.append("Megatron reports memory early in a run, and only for some ranks.")
    notes += other_batch(batch, sequences, "sequences a step")
    return steady("megatron", _after_first(times_s, notes), notes, allocated, reserved)


def _torchtitan(lines: list[str], tokens: float | None, path: Path) -> TrainingLog | None:
    rates: dict[int, int] = {}  # tokens/s of a GPU, by step
    clock_s: dict[int, float] = {}
    reserved, notes = 0.0, []
    has_started = False
    for line in lines:
        if found := _TITAN_STEP.search(line):
            if has_started and rates:
                rates, clock_s, reserved = {}, {}, 0.0
                notes = [RESTARTED]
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
    if times_s := stretches(Reading(*each) for each in sorted(clock_s.items())):
        usual_s = median_low(each.time_s / each.steps for each in times_s)
        logged = usual_s * median_low(positive[1:] or positive)
        notes += other_batch(logged, tokens, "tokens a GPU in a step")
    elif tokens:
        times_s = _after_first({step: tokens / rate for step, rate in rates.items() if rate}, notes)
        notes.append("The step time is the scenario's tokens over the log's tokens a second.")
    else:
        raise refuse_file(path, "gives tokens a second, but no times", "give the run's scenario")
    return steady("torchtitan", times_s, notes, None, reserved)


def _after_first(times_s: dict[int, float], notes: list[str]) -> list[Stretch]:
    """Drop the first time, which includes compiling, unless it is a lone line from later on."""
    positive = [Stretch(time_s) for time_s in times_s.values() if time_s > 0]
    if len(positive) == 1 and min(times_s) > 1:
        notes.append("Only one step time is logged, and it may include the warm-up.")
        return positive
    return positive[1:]


def _why_no_step(lines: list[str]) -> tuple[str, str]:
    """Return the cause of a refusal, and its fix."""
    if any(_ITERATION.search(line) or _TITAN_STEP.search(line) for line in lines):
        return "has no step time after the first step's warm-up", "let the run take more steps"
    if any(map(LOSS.search, lines)):
        fix = "save standard error too, which has the progress bar, and let it take several steps"
        return "has the Trainer's losses, but no step time after the first step", fix
    if any("%|" in line for line in lines):
        fix = "save standard output too, and let the run log a loss"
        return "has no step time: no loss shows that a progress bar in it is of training", fix
    return (
        "has no step time in the form of Megatron, torchtitan or Hugging Face's Trainer",
        "give their own log (Megatron's last rank prints it), or put the time in a table of runs",
    )
