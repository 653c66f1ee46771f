"""Runs many simulations at once on a Dask cluster."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from threading import Lock
from typing import Any

from simulator.errors import refuse
from simulator.studies.workers import DIED, Failure, R, T, attempt
from simulator.units import shown

_CONNECT_S = 10
_DASK_WINDOW = 5000  # items that the scheduler holds at once
_ONE_AT_A_TIME = Lock()


@contextmanager
def dask_client(given: Any) -> Iterator[Any]:
    """Yield the user's own client, which stays open, or connect to a scheduler's address."""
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
    """Run `work` on each item on a Dask cluster, and yield its index and result as it finishes."""
    suspects = []
    with closing(_on_dask(work, enumerate(items), client)) as results:
        for index, item, result in results:
            if result is DIED:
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
                result = DIED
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
