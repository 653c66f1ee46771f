"""What holds under any faults."""

from helpers import on_simpy
from hypothesis import given
from hypothesis import strategies as st
from invariants import assert_breakdown_sums_to_the_step, assert_same_on_every_rank
from strategies import among, examples, faults, on_tori_and_own_graphs, scenarios

from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare


def story(outcome):
    abort = summary_of(outcome)["abort"]
    return abort and (abort["at_s"], abort["began_s"], abort["reason"])


@examples(7)
@given(scenarios(), st.data())
def test_folding_and_fusing_change_nothing_under_faults(scenario, data):
    check_shortcuts(scenario, data, lasting=False)


@examples(6)
@given(on_tori_and_own_graphs(), st.data())
def test_folding_and_fusing_change_nothing_under_lasting_network_faults(scenario, data):
    check_shortcuts(scenario, data, lasting=True)


def check_shortcuts(scenario, data, lasting):
    healthy = on_simpy(prepare(scenario))
    overrides = {
        "faults": data.draw(st.lists(faults(healthy, lasting), min_size=1, max_size=3)),
        "timeout": data.draw(among(600, healthy.step_time_s / 10)),
    }
    setup = prepare(scenario, overrides)
    reference = on_simpy(setup, fold=False, fuse=False)
    for fold in (True, False):
        outcome = on_simpy(setup, fold)
        assert_same_on_every_rank(outcome, reference)
        assert_breakdown_sums_to_the_step(outcome)
        assert story(outcome) == story(reference)
