"""Runs many simulations at once in local worker processes."""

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
from threading import current_thread, main_thread
from typing import Any, TypeVar

from simulator import forks
from simulator.errors import ScenarioError, refuse
from simulator.units import shown

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 1024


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

    from multiprocessing import get_context

    import loky

    context = get_context("fork") if forks.is_allowed else None
    # A worker that has grown is replaced between items, and nothing is lost.
    warnings.filterwarnings("ignore", "A worker was restarted", module="loky")

    def worker() -> Any:
        # Each has a pool to itself, so that a death is known to be its own item's doing.
        return loky.ProcessPoolExecutor(
            1, context=context, initializer=forks.serve, initargs=(os.getpid(),)
        )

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

    A new worker inherits the blocked signals, which protects it until `serve` ignores them.
    """
    handlers = {each: signal.getsignal(each) for each in forks.STOPS}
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
    for each in forks.STOPS:
        signal.signal(each, lambda number, _: received.append(number))  # another thread may get it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, forks.STOPS)
    try:
        # Starting either tracker unblocks two of them, so they must be running beforehand.
        for tracker in () if forks.is_allowed else (resource_tracker, loky_tracker):
            tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, forks.STOPS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for each, handler in handlers.items():
            signal.signal(each, handler)
        for number in received:
            signal.raise_signal(number)
