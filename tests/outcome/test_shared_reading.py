"""A record that two processes read gives the figures that one would."""

import os
import sys

import pytest

import simulator
from simulator import forks
from simulator.outcome import ranks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes copies")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    "keys",
    [{"faults": {"kind": "jitter", "sigma": "5%"}}, {"batch.global": 512}],
    ids=["jitter", "abridged"],
)
def test_a_copy_reads_half_of_the_ranks(monkeypatch, keys):
    monkeypatch.setattr(forks, "is_allowed", False)
    alone = simulator.run("gpt3-175b", keys).summary()
    copies, fork = [], os.fork

    def fork_and_wait():
        if copy := fork():
            copies.append(os.waitid(os.P_PID, copy, os.WEXITED | os.WNOWAIT))
        return copy

    monkeypatch.setattr(os, "fork", fork_and_wait)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(forks, "is_allowed", True)
    monkeypatch.setattr(ranks, "_WORTH_SHARING", 0)
    assert simulator.run("gpt3-175b", keys).summary() == alone
    assert copies
