"""Copies of this process, which start at once and already have its modules, networks and routes."""

import gc
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from threading import Thread
from typing import NoReturn, TypeVar

R = TypeVar("R")

# Ctrl-C, a scheduler or a closed terminal signals the whole group. Only the parent should act.
STOPS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_OBJECTS_BETWEEN_COLLECTIONS = 500_000  # most of a simulation's objects live until it ends
_MOST_TASKS = 256  # each is claimed as one byte

# A user's program may have threads that hold locks, which a copy would wait for in vain.
is_allowed = False


def allow() -> None:
    """Say that the process is ours. Only Linux's own libraries are safe to copy."""
    global is_allowed
    is_allowed = sys.platform == "linux"
    # Our other threads show progress and wait for workers, and `serve` needs nothing of theirs.
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork", DeprecationWarning)


def serve(parent: int) -> None:
    """Become a worker, which leaves interrupts to its parent and does not outlive it."""
    for each in STOPS:
        signal.signal(each, signal.SIG_IGN)
    if is_allowed:  # the parent's stream may be locked by its progress bar
        sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    if os.name == "posix":
        Thread(target=watch, daemon=True).start()


def on_two_cores(tasks: Sequence[Callable[[], R]], first: Callable[[], object]) -> list[R]:
    """Call `first`, and then return each task's result. A copy starts on the tasks meanwhile.

    What the copy takes and does not finish is done here, so errors are raised as without it.
    """
    if not (is_allowed and 0 < len(tasks) <= _MOST_TASKS and len(os.sched_getaffinity(0)) > 1):
        first()
        return [task() for task in tasks]
    (queue, filled), (answers, answering), parent = os.pipe(), os.pipe(), os.getpid()
    os.write(filled, bytes(range(len(tasks))))
    os.close(filled)
    copy = None
    with open(queue, "rb", 0) as left, open(answers, "rb") as answered:
        claims = (byte[0] for byte in iter(lambda: left.read(1), b""))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # until the copy ignores them
        try:
            with suppress(OSError):  # there is no memory for a copy
                if not (copy := os.fork()):
                    _help(parent, tasks, claims, answering)
            os.close(answering)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            first()
            results = {n: tasks[n]() for n in claims}
            with suppress(EOFError, pickle.UnpicklingError):
                results |= pickle.load(answered)
        finally:
            if copy:
                os.kill(copy, signal.SIGKILL)
                os.waitpid(copy, 0)
    return [results[n] if n in results else task() for n, task in enumerate(tasks)]


def _help(
    parent: int, tasks: Sequence[Callable[[], R]], claims: Iterator[int], answering: int
) -> NoReturn:
    try:
        serve(parent)
        with open(answering, "wb") as file:
            pickle.dump({n: tasks[n]() for n in claims}, file)
    finally:
        os._exit(0)
