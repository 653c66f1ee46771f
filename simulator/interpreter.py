"""Keeps Python's own bookkeeping from slowing a run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def gc_paused() -> Iterator[None]:
    """Imports and replays make many objects and drop few; scanning them can double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def with_roomy_stack(work: Callable[[], T]) -> T:
    """Call a function with room on Python's stack for all that it calls.

    CPython grows its stack in chunks of 16 kB, and unmaps each as soon as it is empty. A loop at
    the edge of one pays two system calls for each call of its own, which was a tenth of a small
    run. This function's frame claims just over half of a large chunk, and leaves the rest free.
    """
    return work()


with_roomy_stack.__code__ = with_roomy_stack.__code__.replace(co_stacksize=2**16)
