"""Many simulations at once, on all local cores."""

import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from simulator.errors import ScenarioError

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of an item that was refused, or that killed its worker."""

    reason: str
    refused: bool


def attempt(work: Callable[[T], R], item: T) -> R | Failure:
    try:
        return work(item)
    except ScenarioError as error:
        return Failure(str(error), refused=True)
    except Exception as error:  # one item must not cost the rest
        return Failure(f"failed with {error!r}", refused=False)


def finished(
    work: Callable[[T], R], items: Sequence[T], workers: int | None = None
) -> Iterator[tuple[int, R | Failure]]:
    """Each item's index and result, as they finish. With one worker, all runs in this process."""
    import loky

    if workers == 1:
        yield from enumerate(attempt(work, item) for item in items)
        return

    def worker() -> Any:
        # Each has a pool to itself, so that a death is known to be its own item's doing.
        return loky.ProcessPoolExecutor(1, initializer=_leave_interrupts_to_the_parent)

    waiting = deque(enumerate(items))
    idle = [worker() for _ in range(min(workers or loky.cpu_count(), len(items)))]
    busy: dict[Future[R | Failure], tuple[int, Any]] = {}
    try:
        while waiting or busy:
            while waiting and idle:
                index, item = waiting.popleft()
                pool = idle.pop()
                busy[pool.submit(attempt, work, item)] = index, pool
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                index, pool = busy.pop(future)
                error = future.exception()
                died = isinstance(error, loky.BrokenProcessPool)
                idle.append(worker() if died else pool)
                reason = (
                    "its worker died, perhaps out of memory" if died else f"failed with {error!r}"
                )
                yield index, Failure(reason, refused=False) if error else future.result()
    finally:
        for pool in (*idle, *(pool for _, pool in busy.values())):
            pool.shutdown(kill_workers=True)


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
