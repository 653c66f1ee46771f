"""Calibration factors from one GPU's recording: its kernels by kind, and its host's time.

No link is measured, so the stand-in's collectives and the copies that fake them are left out.
"""

from collections import Counter
from contextlib import suppress
from math import log, sqrt
from pathlib import Path

import numpy as np

from schedules.kernels import Attention, Gemm
from schedules.ops import MAIN, Block, Compute, Op, Program
from simulator.cost.model import CostModel, Factors
from simulator.engine.inputs import NS
from simulator.engine.lower import Lowering
from simulator.errors import Problem, ScenarioError, refuse_file
from simulator.measured.recordings.programs import gpu_named
from simulator.measured.recordings.reader import read_recording
from simulator.measured.recordings.recording import Recording
from simulator.measured.traces.file import ARCHIVES, header_value
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.calibration import FACTOR_RANGE
from simulator.simulation.auto.choice import with_searched_schedules
from simulator.simulation.placed import placed

_ROUNDS = 4  # a factor scales only most of its part
_LEAST_SHARE = 0.01  # of the kernels' time; a smaller part says too little about its factor
_UNLIKE = 2.0  # a ratio of GEMM times that suggests another job
# On the machine that the constants were fitted to, one job's parts still miss by this much, mostly
# in opposite directions. These are root mean squares of log ratios, over five steps on an H100.
# Taken at face value, two of the five would raise the median error on 15 other runs from 2% to
# over 5%. With this allowance, none moves a factor by more than 2%.
_USUAL_MISS = {"gemm": 0.06, "attention": 0.13, "elementwise": 0.08, "launch": 0.12, "all": 0.025}


def recording_in(path: Path) -> Recording | None:
    """The file as a recording, if one GPU made it. A trace of several is matched across ranks."""
    if not path.is_file() or path.name.lower().endswith(ARCHIVES):
        return None
    about = header_value(path, "distributedInfo")
    about = about if isinstance(about, dict) else {}
    if about.get("backend") == "standin" or header_value(path, "clustersim") is not None:
        return read_recording(path)
    if about.get("world_size", 1) == 1:
        with suppress(ScenarioError):  # a trace needs less than a recording does
            recording = read_recording(path)
            return recording if recording.origin != "simulator" else None
    return None


def factors_from_recording(
    setup: Setup, recording: Recording, warnings: list[Problem]
) -> dict[str, float]:
    """The factors that bring an uncalibrated scenario's rank towards the recorded times."""
    _check_same_job(setup, recording)
    workload = placed(with_searched_schedules(setup)).workload
    program = workload.programs[workload.program_of[recording.rank]]
    # The recorded GPU ran by itself, so it is a typical one, and not the slowest of many.
    gpu = setup.hardware.gpu(setup.gpus[recording.rank])
    costs = setup.cost_model.replaced(gpu=gpu, ranks=1)
    measured_s, ours_s = _recorded_s(recording), _simulated_s(program, costs)
    busy_s = sum(measured_s.values()) - measured_s["launch"]
    whole = busy_s / (sum(ours_s.values()) - ours_s["launch"])
    least_s = _LEAST_SHARE * busy_s
    if setup.job.zero == 3 and measured_s["launch"] < busy_s:
        # That time grows with the layers and not with the kernels, so it would mislead other jobs.
        cause = "launch is not fitted, as the host's time is largely spent on sharded weights"
        fix = "also record the job without ZeRO-3 or FSDP, with fewer layers if need be"
        warnings.append(Problem("", cause, fix, recording.file))
        del measured_s["launch"]
    factors = {
        name: 1.0 for name, time_s in measured_s.items() if time_s > least_s and ours_s[name]
    }
    for _ in range(_ROUNDS):
        factors = {
            name: float(np.clip(factor * measured_s[name] / ours_s[name], *FACTOR_RANGE))
            for name, factor in factors.items()
        }
        ours_s = _simulated_s(program, costs.replaced(factors=Factors(**factors)))
    check = "check that the scenario describes this job"
    if not 1 / _UNLIKE < factors.get("gemm", 1) < _UNLIKE:
        cause = f"its GEMMs take {factors['gemm']:.2g} times as long as the scenario's"
        warnings.append(Problem("", cause, check, recording.file))
    for name in [name for name, factor in factors.items() if factor in FACTOR_RANGE]:
        cause = f"no {name} factor gives the recorded time, so it is not fitted"
        warnings.append(Problem("", cause, check, recording.file))
        del factors[name]
    host = {name: factors.pop(name) for name in ["launch"] if name in factors}
    shrunk = _shrunk(factors | {"all": whole}) | _shrunk(host)
    return {name: round(shrunk[name], 3) for name in factors | host}


def _shrunk(ratios: dict[str, float]) -> dict[str, float]:
    """The ratios, moved to 1 as far as the usual miss explains them all.

    That miss comes from this job's shapes and clocks, so it would make other jobs worse.
    """
    surprise = sum((log(ratio) / _USUAL_MISS[name]) ** 2 for name, ratio in ratios.items())
    usual = len(ratios) + 2 * sqrt(2 * len(ratios))  # chi-squared is below this 19 times in 20
    weight = 1 - (usual / surprise) ** 2 if surprise > usual else 0
    return {name: ratio**weight for name, ratio in ratios.items()}


def _check_same_job(setup: Setup, recording: Recording) -> None:
    path, gpu = Path(recording.file), setup.cost_model.gpu
    fix = "give the scenario of the job that was recorded; others can then use its calibration"
    if recording.gpus != len(setup.gpus):
        cause = f"is of a run on {recording.gpus:,} GPUs, but the scenario has {len(setup.gpus):,}"
        raise refuse_file(path, cause, fix)
    if gpu.is_ideal or (gpu_named(recording.device) or gpu).name != gpu.name:
        cause = f"was made on {recording.device or 'a real GPU'}, but the scenario has {gpu.name}"
        raise refuse_file(path, cause, fix)
    if not setup.job.model.has_shape:
        raise refuse_file(path, "has kernels, but the scenario's model is a profile", fix)


def _recorded_s(recording: Recording) -> dict[str, float]:
    """A step's time by factor. Only the main stream counts, as other streams hide behind it.

    Its copies and its gaps count as element-wise work. Such work is bound by memory, so it had
    half the bandwidth while the stand-in copied beside it.
    """
    own = [work for work in recording.work if work.stream == MAIN and not work.collective]
    gemm_s, attention_s = (sum(work.time_s * work.shares[n] for work in own) for n in (0, 1))
    rest_s = sum(work.time_s + work.gap_s for work in own) - gemm_s - attention_s
    rest_s -= sum(work.beside_standin_s * work.shares[2] for work in own) / 2
    times_s = {"gemm": gemm_s, "attention": attention_s, "elementwise": rest_s}
    return {name: x / recording.step_count for name, x in times_s.items()} | {
        "launch": recording.host_s
    }


def _simulated_s(program: Program, costs: CostModel) -> dict[str, float]:
    """The same times of a program."""
    times_s = dict.fromkeys(Factors._fields, 0.0)
    uses: Counter[Op] = Counter()
    for op, count in Counter(each.op for each in program.instructions).items():
        for inner in [each.op for each in op.instructions] if isinstance(op, Block) else [op]:
            uses[inner] += count
    for op, count in uses.items():
        times_s["launch"] += count * costs.launch_s(op)
        if isinstance(op, Compute) and not op.awaited:
            times_s["elementwise"] += count * costs.op_s(op)
            for kernel in op.kernels:
                if name := {Gemm: "gemm", Attention: "attention"}.get(type(kernel)):
                    times_s[name] += count * costs.kernel_s(kernel)
    times_s["elementwise"] -= times_s["gemm"] + times_s["attention"]
    if (sync_ns := Lowering(costs).of(program).sync_ns) is not None:
        times_s["launch"] += int(sync_ns.clip(0).sum()) / NS
    return {name: time_s / len(program.step_ends) for name, time_s in times_s.items()}
