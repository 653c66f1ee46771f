"""Many simulations at once, on all local cores or on a Dask cluster."""

import os
import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from threading import Lock, Thread
from typing import Any, TypeVar

from simulator.errors import ScenarioError, refuse
from simulator.units import shown

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 1024
_CONNECT_S = 10
_DASK_WINDOW = 5000  # items that the scheduler holds at once
_ONE_AT_A_TIME = Lock()


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of an item that was refused, or that killed its worker."""

    reason: str
    refused: bool


_DIED = Failure("its worker died, perhaps out of memory", refused=False)


def attempt(work: Callable[[T], R], item: T) -> R | Failure:
    try:
        return work(item)
    except ScenarioError as error:
        return Failure(str(error), refused=True)
    except Exception as error:  # one item must not cost the rest
        return Failure(f"failed with {error!r}", refused=False)


def check_workers(workers: object) -> None:
    if workers is not None and workers not in range(1, MAX_WORKERS + 1):
        raise refuse("workers", f"{shown(workers)} is out of range", f"use 1 to {MAX_WORKERS}")


def finished(
    work: Callable[[T], R],
    items: Iterable[T | None],
    workers: int | None = None,
    deadline_s: float | None = None,
) -> Generator[tuple[int, R | Failure], None, None]:
    """Each item's index and result, as they finish. With one worker, all runs in this process.

    An item is drawn only when a worker is free, so it may depend on the results so far. None is
    no item, but a wait for the next result.
    At `deadline_s`, on the monotonic clock, busy workers are killed and their items dropped.
    """
    if workers == 1:
        yield from enumerate(attempt(work, item) for item in items if item is not None)
        return

    import loky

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
                failure = _DIED if died else Failure(f"failed with {error!r}", refused=False)
                yield index, failure if error else future.result()
    finally:
        for pool in (*idle, *(pool for _, pool in busy.values())):
            pool.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    """Leave interrupts to the parent, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        Thread(target=watch, daemon=True).start()


@contextmanager
def dask_client(given: Any) -> Iterator[Any]:
    """The user's own client, which stays open, or one for a scheduler's address."""
    try:
        import distributed
    except ImportError:
        raise refuse("dask", "is not installed", "pip install 'clustersim[dask]'") from None
    if isinstance(given, distributed.Client):
        if given.status != "running":
            raise refuse("dask", f"the client is {given.status}", "make a new one")
        yield given
        return
    fix = "give a running scheduler's address, as in tcp://127.0.0.1:8786"
    if not isinstance(given, str) or not given.strip():
        raise refuse("dask", f"{shown(given)} is neither an address nor a Client", fix)
    try:
        client = distributed.Client(given, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError):
        raise refuse("dask", f"no scheduler answers at {shown(given)}", fix) from None
    with client:
        yield client


def finished_on_dask(
    work: Callable[[T], R], items: Iterable[T], client: Any
) -> Generator[tuple[int, R | Failure], None, None]:
    """As `finished`, on a Dask cluster."""
    suspects = []
    with closing(_on_dask(work, enumerate(items), client)) as results:
        for index, item, result in results:
            if result is _DIED:
                suspects.append((index, item))
            else:
                yield index, result
    # Dask blames every task that a dead worker held, so each gets another try on its own.
    for suspect in suspects:
        yield from ((index, result) for index, _, result in _on_dask(work, iter([suspect]), client))


def _on_dask(
    work: Callable[[T], R], waiting: Iterator[tuple[int, T]], client: Any
) -> Generator[tuple[int, T, R | Failure], None, None]:
    import distributed

    busy: dict[Any, tuple[int, T]] = {}
    arrivals = distributed.as_completed(loop=client.loop)

    def submit(many: int) -> None:
        for index, item in islice(waiting, many):
            future = client.submit(_Task(work, item).run, pure=False)
            busy[future] = index, item
            arrivals.add(future)

    try:
        submit(_DASK_WINDOW)
        for future in arrivals:
            if future.cancelled():
                fix = "run the same command again; saved rows are kept"
                raise refuse("dask", "the scheduler was lost, or cancelled the work", fix)
            try:
                result = future.result()
            except distributed.KilledWorker:
                result = _DIED
            except Exception as error:  # such as a worker on which clustersim is missing
                result = Failure(f"failed with {error!r}", refused=False)
            yield *busy.pop(future), result
            submit(1)
    finally:
        with suppress(Exception):  # the scheduler may have gone
            client.cancel(list(busy))


@dataclass(frozen=True)
class _Task:
    """Keeps an item whole: Dask would look for tasks and keys inside a tuple or a mapping."""

    work: Callable[[Any], Any]
    item: Any

    def run(self) -> Any:
        with _ONE_AT_A_TIME:  # a worker's threads would share one router
            return attempt(self.work, self.item)
