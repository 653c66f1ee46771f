"""Runs many simulations at once in local worker processes."""

import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from threading import Thread, current_thread, main_thread
from typing import Any, TypeVar

from simulator.errors import ScenarioError, refuse
from simulator.units import shown

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 1024
# Ctrl-C, a scheduler or a closed terminal signals the whole group. Only the parent should act.
_STOPS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_OBJECTS_BETWEEN_COLLECTIONS = 500_000  # most of a simulation's objects live until it ends


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of an item that was refused, or that killed its worker."""

    reason: str
    refused: bool


DIED = Failure("its worker died, perhaps out of memory", refused=False)


def attempt(work: Callable[[T], R], item: T) -> R | Failure:
    """Call `work` on an item, and return a Failure in place of any exception."""
    try:
        return work(item)
    except ScenarioError as error:
        return Failure(str(error), refused=True)
    except Exception as error:  # one item must not cost the rest
        return Failure(f"failed with {error!r}", refused=False)


def check_workers(workers: object) -> None:
    """Refuse a number of workers that is out of range."""
    if workers is not None and workers not in range(1, MAX_WORKERS + 1):
        raise refuse("workers", f"{shown(workers)} is out of range", f"use 1 to {MAX_WORKERS}")


def finished(
    work: Callable[[T], R],
    items: Iterable[T | None],
    workers: int | None = None,
    deadline_s: float | None = None,
) -> Generator[tuple[int, R | Failure], None, None]:
    """Run `work` on each item, and yield its index and result as it finishes.

    With one worker, everything runs in this process. An item is taken only when a worker is free,
    so it may depend on the results so far. An item of None means: wait for the next result. At
    `deadline_s`, on the monotonic clock, busy workers are killed and their items dropped.
    """
    if workers == 1:
        yield from enumerate(attempt(work, item) for item in items if item is not None)
        return

    import loky

    # A worker that has grown is replaced between items, and nothing is lost.
    warnings.filterwarnings("ignore", "A worker was restarted", module="loky")

    def worker() -> Any:
        # Each has a pool to itself, so that a death is known to be its own item's doing.
        return loky.ProcessPoolExecutor(1, initializer=_serve, initargs=(os.getpid(),))

    waiting, most = iter(items), workers or loky.cpu_count()
    indices = count()
    idle: list[Any] = []
    busy: dict[Future[R | Failure], tuple[int, Any]] = {}
    try:
        while True:
            while len(busy) < most and (item := next(waiting, None)) is not None:
                with _interrupts_deferred():  # a pool starts its process on its first item
                    pool = idle.pop() if idle else worker()
                    busy[pool.submit(attempt, work, item)] = next(indices), pool
            left_s = None if deadline_s is None else max(0, deadline_s - time.monotonic())
            if not (done := wait(busy, left_s, FIRST_COMPLETED).done):
                return
            for future in done:
                index, pool = busy.pop(future)
                error = future.exception()
                died = isinstance(error, loky.BrokenProcessPool)
                idle.append(worker() if died else pool)
                failure = DIED if died else Failure(f"failed with {error!r}", refused=False)
                yield index, failure if error else future.result()
    finally:
        with _interrupts_deferred():
            for pool in (*idle, *(pool for _, pool in busy.values())):
                pool.shutdown(kill_workers=True)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold back Ctrl-C, TERM and HUP until the block ends, here and in the processes it starts.

    A new worker inherits the blocked signals, which protects it until `_serve` ignores them.
    """
    handlers = {each: signal.getsignal(each) for each in _STOPS}
    if (
        sys.platform == "win32"
        or current_thread() is not main_thread()
        or None in handlers.values()
    ):
        yield
        return
    from multiprocessing import resource_tracker

    from loky.backend import resource_tracker as loky_tracker

    received: list[int] = []
    for each in _STOPS:
        signal.signal(each, lambda number, _: received.append(number))  # another thread may get it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        # Starting either tracker unblocks two of them, so they must be running beforehand.
        resource_tracker.ensure_running()
        loky_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in received:
            signal.raise_signal(number)


def _serve(parent: int) -> None:
    """Leave interrupts to the parent, and do not outlive it if it is killed."""
    for each in _STOPS:
        signal.signal(each, signal.SIG_IGN)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        Thread(target=watch, daemon=True).start()
