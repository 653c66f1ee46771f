"""Runs a script under the stand-in, in a process of its own, and says why if nothing came of it."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from simulator.errors import ScenarioError, refuse, refuse_file
from simulator.recorder.inside.ending import FOLDER, OUTCOME, SETTINGS, TRACE
from simulator.recorder.stored import recording_of

_GPUS_A_NODE = 8
# The user's Python may lack this package, and their script may have a `simulator` of its own.
_LOAD = f"""\
import importlib.machinery, importlib.util, os, sys
_spec = importlib.util.spec_from_file_location(
    "_clustersim", {str(Path(__file__).with_name("inside") / "__init__.py")!r})
sys.modules["_clustersim"] = importlib.util.module_from_spec(_spec)
"""
_START = """\
os.environ["CLUSTERSIM_RECORDING_STARTED"] = "1"
importlib.import_module("_clustersim.script").main()
"""
# Every Python that the script starts runs this, and then any sitecustomize that it hides.
_IN_DESCENDANTS = """\
if sys.version_info >= (3, 10) and "CLUSTERSIM_RECORDING_STARTED" in os.environ:
    importlib.import_module("_clustersim.ending").forbid_training()
_others = [each for each in sys.path if each != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if _hidden:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
"""


@dataclass(frozen=True)
class Launch:
    """A script, and the rank that it is to play."""

    command: Sequence[str]  # the script or the module, and its arguments
    is_module: bool
    python: str
    gpus: int
    rank: int
    steps: int


def record(launch: Launch) -> dict[str, Any]:
    """Run the script, and return its recording."""
    _check(launch)
    with TemporaryDirectory(prefix="clustersim-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for each in ("site", "tmp"):
            (folder / each).mkdir()
        settings = {key: getattr(launch, key) for key in ("is_module", "gpus", "rank", "steps")}
        (folder / SETTINGS).write_text(json.dumps(settings))
        (folder / "start.py").write_text(_LOAD + _START, encoding="utf-8")
        (folder / "site" / "sitecustomize.py").write_text(_LOAD + _IN_DESCENDANTS, encoding="utf-8")
        command = [launch.python, str(folder / "start.py"), *launch.command]
        try:  # the script's output is not our answer, so it goes to standard error
            status = subprocess.run(command, env=_environment(launch, folder), stdout=2).returncode
        except OSError as error:
            raise refuse("--python", f"cannot be run ({error.strerror})", _NAME_PYTHON) from None
        facts = {"outcome": "died", "status": status}
        if (folder / OUTCOME).exists():
            facts = json.loads((folder / OUTCOME).read_text())
        if (outcome := facts.pop("outcome")) != "recorded":
            raise _refusal(launch, str(outcome), facts)
        trace = json.loads((folder / TRACE).read_text("utf-8", "replace"), strict=False)
    return recording_of(trace, {"gpus": launch.gpus, "rank": launch.rank, **facts})


_NAME_PYTHON = "name the Python that you train with, as in --python .venv/bin/python"
_NAME_SCRIPT = "name the script that each rank runs, as in: -- train.py --config big.yaml"


def _check(launch: Launch) -> None:
    target = launch.command[0]
    if launch.rank >= launch.gpus:
        cause = f"{launch.gpus} GPUs have no rank {launch.rank}"
        raise refuse("--rank", cause, f"choose one from 0 to {launch.gpus - 1}")
    if not shutil.which(launch.python):
        raise refuse("--python", f"{launch.python} is not a program", _NAME_PYTHON)
    if launch.is_module:
        return
    if not os.path.isfile(target):
        cause = "is a program, not a Python script" if shutil.which(target) else "no such file"
        raise refuse_file(target, cause, _NAME_SCRIPT)
    if target.endswith((".sh", ".slurm", ".sbatch", ".ipynb")):
        raise refuse_file(target, "is not a Python script", _NAME_SCRIPT)


def _environment(launch: Launch, folder: Path) -> dict[str, str]:
    """Add what torchrun would set. The rank runs on the first GPU that it can see."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or gcd(launch.gpus, _GPUS_A_NODE))
    paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
    added = {
        "RANK": launch.rank,
        "WORLD_SIZE": launch.gpus,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": launch.rank // per_node,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "none",
        "WANDB_MODE": "disabled",  # the losses mean nothing, and it can upload weights
        "PYTHONPATH": os.pathsep.join(paths),
        "TMPDIR": folder / "tmp",
        FOLDER: folder,
    }
    return {**os.environ, **{name: str(value) for name, value in added.items()}}


def _refusal(launch: Launch, outcome: str, facts: dict[str, Any]) -> ScenarioError:
    steps = facts.get("steps", 0)
    if outcome == "torch":
        return refuse("--python", f"{launch.python} has no PyTorch", _NAME_PYTHON)
    cause, fix = {
        "launcher": ("starts its own training processes", _NAME_SCRIPT),
        "failed": (
            f"failed {f'in step {steps + 1} ' if steps else ''}with {facts.get('error')}",
            "mend that, and record again; docs/recording.md lists what the stand-in cannot do",
        ),
        "died": (
            f"ended abruptly, with status {facts.get('status')}",
            "see its output above; status -9 often means that the host ran out of memory",
        ),
        "short": (
            f"ended after {steps} of the {launch.steps} steps that a recording takes",
            "let it train for longer" + f", or add --steps {steps}" * (steps >= 3),
        )
        if steps
        else (
            "took no optimizer step",
            "record a script that trains with a torch.optim.Optimizer or DeepSpeed",
        ),
        "alone": (
            f"trains without torch.distributed, so it is no rank of {launch.gpus}",
            "give it the arguments that it has under torchrun, or record with --gpus 1",
        ),
        "world": (
            f"asks for a world of {facts.get('world_size')}, and --gpus is {launch.gpus}",
            "make them agree, or let the script read WORLD_SIZE",
        ),
        "objects": (
            "waits for a Python object from another rank, which the stand-in cannot invent",
            "if this is a pipeline, record the job without one, as a pipeline cannot be replayed",
        ),
    }[outcome]
    return refuse_file(launch.command[0], cause, fix)
