"""Op streams written by hand: how they wait, and how a deadlock or a mismatch is reported."""

import pytest
from helpers import exactly

import simulator
from simulator.ops import collective, compute, recv, send

CLUSTER = {"preset": "ideal", "gpus": 3, "nic_bandwidth": "1GB/s"}


def complaint(programs):
    with pytest.raises(simulator.ScenarioError) as caught:
        simulator.replay(programs, CLUSTER)
    return str(caught.value)


def step_s(programs):
    return simulator.replay(programs, CLUSTER).summary()["step_time_s"]


def test_ops_on_one_stream_run_in_turn_and_on_two_together():
    assert step_s([[collective("all_reduce", "2GB"), compute(3)]] * 2) == exactly(5)
    assert step_s([[collective("all_reduce", "2GB", stream="dp"), compute(3)]] * 2) == exactly(3)


def test_an_op_waits_for_those_that_it_names():
    first = compute(1)
    reduce = collective("all_reduce", "2GB", stream="dp", after=first)
    result = simulator.replay(
        [[first, reduce, compute(0.5), compute(1, after=reduce)]] * 2, CLUSTER
    )
    assert list(result.ops([0])["start_s"]) == exactly([0, 1, 1, 3])
    breakdown = result.summary()["breakdown_s"]
    assert (breakdown["compute"], breakdown["dp"]) == exactly((2.5, 1.5))


def test_the_nth_send_meets_the_nth_receive():
    result = simulator.replay([[send("1GB", 1), send("3GB", 1)], [recv(0), recv(0)]], CLUSTER)
    assert list(result.ops([1])["end_s"]) == exactly([1, 4])


def test_two_ranks_that_both_send_first_deadlock():
    message = complaint(
        [[send(1, 1, name="ping"), recv(1)], [compute(1), send(1, 0, name="pong"), recv(0)]]
    )
    assert "deadlock" in message
    assert "rank 0 waits in ping (op 0) for rank 1" in message
    assert "rank 1 waits in pong (op 1) for rank 0" in message


def test_the_same_sends_on_streams_of_their_own_do_not():
    programs = [[send("1GB", 1 - rank, stream="out"), recv(1 - rank)] for rank in range(2)]
    assert step_s(programs) == exactly(1)


def test_collectives_issued_in_a_cycle_deadlock():
    ab, bc, ca = (
        collective("all_reduce", 1, ranks, name=name)
        for name, ranks in (("ab", [0, 1]), ("bc", [1, 2]), ("ca", [0, 2]))
    )
    message = complaint([[ab, ca], [bc, ab], [ca, bc]])
    for rank, name, peer in ((0, "ab", 1), (1, "bc", 2), (2, "ca", 0)):
        assert f"rank {rank} waits in {name} (op 0) for rank {peer}" in message


@pytest.mark.parametrize(
    ("programs", "words"),
    [
        ([[recv(1)], [compute(1)]], ["deadlock", "rank 0", "receive", "rank 1"]),
        ([[collective("all_gather", 1)]] * 2 + [[]], ["deadlock", "all-gather", "rank 2"]),
        ([[collective("all_reduce", 8)], [collective("all_reduce", 4)]], ["rank 1", "4 B", "8 B"]),
        ([[collective("reduce", 8)], [collective("broadcast", 8)]], ["reduce", "broadcast"]),
        ([[send(1, 7)]], ["rank 0", "0 to 2"]),
        ([[send(1, 0)]], ["rank 0", "distinct"]),
        ([[compute(1, after=compute(1))]], ["rank 0", "earlier"]),
        ([[compute(1)]] * 4, ["no GPU for rank 3"]),
        ([["compute"]], ["rank 0", "not a list of ops"]),
    ],
)
def test_programs_that_cannot_run_are_refused(programs, words):
    message = complaint(programs)
    assert all(word in message for word in [*words, "fix:"]), message
