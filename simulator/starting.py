"""Keeps Python's own bookkeeping from slowing the many imports with which a run starts."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_roomy_stack(work: Callable[[], T]) -> T:
    """Call a function with room on Python's stack for all that it calls.

    CPython grows its stack in chunks of 16 kB, and unmaps each as soon as it is empty. A loop at
    the edge of one pays two system calls for each call of its own, which was a tenth of a small
    run. This function's frame claims just over half of a large chunk, and leaves the rest free.
    """
    return work()


with_roomy_stack.__code__ = with_roomy_stack.__code__.replace(co_stacksize=2**16)
