"""What holds under any faults."""

from hypothesis import given
from hypothesis import strategies as st
from invariants import assert_breakdown_sums_to_the_step, assert_same_on_every_rank
from strategies import among, examples, on_tori_and_own_graphs, scenarios

from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate


@st.composite
def faults(draw, healthy, lasting=False):
    """One fault within the healthy run. A lasting one is of the network, from start to end."""
    network, end_s = healthy.record.system.network, healthy.record.end_ns / 1e9
    rank = st.integers(0, healthy.gpus - 1)
    cables = [
        [network.names[a], network.names[b]]
        for a, b, rate in zip(network.source, network.target, network.bandwidth)
        if rate < float("inf")
    ]
    switches = [name for name, kind in zip(network.names, network.kinds) if kind == "switch"]
    kinds = {
        "straggler": {"rank": rank | st.lists(rank, min_size=2), "slowdown": among(1.5, 1.01, 7)},
        "gpu_down": {"rank": rank},
        "jitter": {"sigma": among("2%", "30%")},
    }
    if cables:
        kinds["slow_link"] = {"link": among(*cables), "bandwidth": among("25%", "3%", "90%")}
        kinds["link_down"] = {"link": among(*cables)}
    if switches:
        kinds["switch_down"] = {"switch": among(*switches)}
    if lasting and cables:
        kind = draw(among(*(k for k in ("link_down", "switch_down", "slow_link") if k in kinds)))
        return {"kind": kind, **draw(st.fixed_dictionaries(kinds[kind]))}
    kind = draw(among(*kinds))
    at_s = end_s * draw(among(0, 0.1, 0.37, 0.5, 0.9))
    fault = {"kind": kind, "at": at_s, **draw(st.fixed_dictionaries(kinds[kind]))}
    if kind != "gpu_down" and (lasts := draw(among(0.2, None, 0.01, 2))):
        fault["until"] = at_s + lasts * end_s
    return fault


def story(outcome):
    abort = summary_of(outcome)["abort"]
    return abort and (abort["at_s"], abort["began_s"], abort["reason"])


@examples(15)
@given(scenarios(), st.data())
def test_folding_and_fusing_change_nothing_under_faults(scenario, data):
    check_shortcuts(scenario, data, lasting=False)


@examples(12)
@given(on_tori_and_own_graphs(), st.data())
def test_folding_and_fusing_change_nothing_under_lasting_network_faults(scenario, data):
    check_shortcuts(scenario, data, lasting=True)


def check_shortcuts(scenario, data, lasting):
    healthy = simulate(prepare(scenario))
    overrides = {
        "faults": data.draw(st.lists(faults(healthy, lasting), min_size=1, max_size=3)),
        "timeout": data.draw(among(600, healthy.step_time_s / 10)),
    }
    setup = prepare(scenario, overrides)
    reference = simulate(setup, fold=False, fuse=False)
    for fold in (True, False):
        outcome = simulate(setup, fold)
        assert_same_on_every_rank(outcome, reference)
        assert_breakdown_sums_to_the_step(outcome)
        assert story(outcome) == story(reference)
