"""The rules that packets showed, against htsim's timings and closed forms."""

from statistics import mean

import pytest

import simulator
from benchmarks.packets import error, once_s, read_cases, tree
from simulator.errors import ScenarioError
from simulator.ops import recv, send

CASES = {case.name.removeprefix("64h-2t-"): case for case in read_cases()}
INCAST = CASES["1to1-400G/victim16/16384KiB/roce-pfc"]
ALONE_S = 2**24 / (50e9 * 4096 / 4160)


@pytest.mark.parametrize(
    ("name", "within"),
    [
        ("2to1-400G/permutation/16384KiB/uec-nscc-spray", 0.05),
        ("4to1-400G/ring_shuffled/64KiB/uec-nscc-spray", 0.1),
        ("1to1-400G/permutation+spine0_quarter/16384KiB/roce-pfc", 0.2),
        ("1to1-400G/victim16/16384KiB/roce-pfc", 0.05),
        ("1to1-400G/victim16/64KiB/roce-pfc", 0.2),
    ],
)
def test_flows_agree_with_htsim(name, within):
    assert abs(error(CASES[name], seeds=4)) < within


def test_a_network_that_drops_packets_spares_the_bystanders():
    assert once_s(INCAST) == pytest.approx(16 * ALONE_S, rel=0.01)
    assert once_s(INCAST._replace(lossless=0)) < 5 * ALONE_S


def test_both_replays_pause_alike():
    pytest.importorskip("numba")
    assert once_s(INCAST, 3, "simpy") == once_s(INCAST, 3, "compiled")


def test_a_send_after_an_incast_is_not_held():
    senders = (8, 9, 10, 11)
    programs = {rank: [send(2**24, 0)] for rank in senders}
    programs[0] = [recv(rank, stream=str(rank)) for rank in senders]
    programs[8].append(send(2**24, 1))
    programs[1] = [recv(8)]
    cluster = {"graph": tree(INCAST), "fabric": {"routing": "ecmp"}}
    time_s = simulator.replay(programs, cluster).summary()["step_time_s"]
    assert time_s == pytest.approx((4 + 1 / 0.93) * ALONE_S, rel=0.01)


def test_a_hash_sends_its_share_of_flows_over_a_slow_spine():
    graph = tree(INCAST._replace(group="degraded", hosts=2, per_leaf=1, spines=2))
    cluster, programs = (
        {"graph": graph, "fabric": {"routing": "ecmp"}},
        [[send(2**24, 1)], [recv(0)]],
    )

    def time_s(seed):
        return simulator.replay(programs, cluster, seed=seed).summary()["step_time_s"]

    times_s = list(map(time_s, range(40)))
    assert 0.3 < mean(each > 3 * ALONE_S for each in times_s) < 0.7  # by capacity, 1 in 17
    assert times_s[:5] == list(map(time_s, range(5)))
    with pytest.raises(ScenarioError, match="seed"):
        time_s(-1)


def _small_s(kind, latency, **options):
    cluster = {"preset": "dgx-h100", "gpus": 16, "fabric": {"latency": latency}}
    return simulator.collective(kind, "1KiB", cluster, **options).time_s


def test_a_send_within_a_leaf_pays_two_hops():
    times_s = [_small_s("send_recv", each, ranks=[0, 8]) for each in (0, None, "RoCE", "5us")]
    assert [each - times_s[0] for each in times_s[1:]] == pytest.approx([0.9e-6, 2e-6, 10e-6])


def test_a_small_all_reduce_on_efa_is_within_the_published_timings():
    assert 69e-6 < _small_s("all_reduce", "efa") < 165e-6
