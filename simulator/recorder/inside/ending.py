"""How the script's process ends, and tells `launch` why."""

import json
import os
import sys
from contextlib import suppress
from typing import Any, NoReturn

from .patches import patch

FOLDER = "CLUSTERSIM_RECORDING_FOLDER"  # the variable that names the scratch folder
OUTCOME, TRACE, SETTINGS = "outcome.json", "trace.json", "settings.json"


def scratch(name: str) -> str:
    """Return a path in the folder that `launch` reads, and then removes."""
    return os.path.join(os.environ[FOLDER], name)


def end(outcome: str, **facts: Any) -> NoReturn:
    """Leave at once, so that no `finally` block or exit handler saves the spoiled weights."""
    with suppress(FileExistsError), open(scratch(OUTCOME), "x") as file:  # the first cause stands
        json.dump({"outcome": outcome, **facts}, file)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if "multiprocessing" in sys.modules:
        for worker in sys.modules["multiprocessing"].active_children():
            worker.kill()
    os._exit(0)


def refuse_launch(*_: Any, **__: Any) -> NoReturn:
    """End a script that trains in other processes, which nothing would record or guard."""
    end("launcher")


def forbid_training() -> None:
    """Let a process that the script has started load data or compile, but not train."""
    patch("torch.distributed.distributed_c10d", "init_process_group", refuse_launch)
    patch("torch.optim.optimizer", "Optimizer.__init__", refuse_launch)
