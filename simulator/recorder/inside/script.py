"""Runs the user's script as Python would, once the stand-in and the guards are in place."""

import json
import os
import runpy
import sys
import traceback
from importlib.util import find_spec

from .ending import SETTINGS, end, forbid_training, scratch
from .guard import guard


def main() -> None:
    """Never returns: the last step ends the process, and so does anything that comes first."""
    with open(scratch(SETTINGS)) as file:
        settings = json.load(file)
    target, is_module = sys.argv[1], settings["is_module"]
    del sys.argv[0]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if find_spec("torch") is None:
        end("torch")
    steps = None
    try:
        overlay = guard()
        from .measure import Measurement
        from .world import stand_in

        stand_in(settings["gpus"], settings["rank"])
        measurement = Measurement(settings["gpus"], settings["steps"], overlay)
        measurement.install()
        steps = measurement.steps
        os.register_at_fork(after_in_child=forbid_training)
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except BaseException as error:
        if not isinstance(error, SystemExit):
            _print_traceback(error)
        if not isinstance(error, SystemExit) or error.code:
            said = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            end("failed", error=said, steps=steps.count if steps else 0)
    end("short", steps=steps.count if steps else 0)


def _print_traceback(error: BaseException) -> None:
    """Print what Python would have, without the frames that start the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    if frames:
        traceback.print_exception(type(error), error, frames)
