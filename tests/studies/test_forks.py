"""Work that is shared with a copy of the process gives what one process would."""

import os
import signal
import sys
from functools import partial

import pytest

from simulator import forks

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes copies"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(forks, "is_allowed", True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


@pytest.fixture
def until_the_copy_ends(monkeypatch):
    copies, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: copies.append(fork()) or copies[-1])
    return lambda: os.waitid(os.P_PID, copies[0], os.WEXITED | os.WNOWAIT)


def test_the_copy_works_meanwhile_and_results_keep_their_order(until_the_copy_ends):
    tasks = [partial(lambda n: (n, os.getpid()), n) for n in range(5)]
    numbers, processes = zip(*forks.on_two_cores(tasks, until_the_copy_ends))
    assert numbers == (0, 1, 2, 3, 4) and os.getpid() not in processes


def test_the_work_of_a_copy_that_dies_is_done_here(until_the_copy_ends):
    parent = os.getpid()

    def task(n):
        if os.getpid() != parent and n == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return n * n

    tasks = [partial(task, n) for n in range(4)]
    assert forks.on_two_cores(tasks, until_the_copy_ends) == [0, 1, 4, 9]


def test_an_error_in_the_copy_is_raised_here(until_the_copy_ends):
    with pytest.raises(ZeroDivisionError):
        forks.on_two_cores([lambda: 1 / 0], until_the_copy_ends)
