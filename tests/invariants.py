"""What must hold of any outcome, for the property tests to check."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import pytest

from simulator.engine.lower import ACTIVITIES, COMPUTE, TRANSFER
from simulator.result import Result


def assert_same_on_every_rank(outcome, reference):
    for rank in range(reference.gpus):
        ours, theirs = outcome.timeline(rank), reference.timeline(rank)
        for times in ("posted_ns", "start_ns", "end_ns"):
            np.testing.assert_array_equal(
                getattr(ours, times), getattr(theirs, times), f"{times} of rank {rank}"
            )
    for table in ("ranks", "links"):
        ours, theirs = (
            getattr(Result(each), table).select_dtypes("number") for each in (outcome, reference)
        )
        for column in theirs.columns.difference(["simulated_as"]):
            np.testing.assert_allclose(ours[column], theirs[column], rtol=1e-9, err_msg=column)


def assert_links_keep_to_their_bandwidth(record):
    """Sweeps the flows of an unfolded, unfused record, adding up their rates on each link."""
    system = record.system
    changes = defaultdict(list)
    intervals = (each for moved in record.flows for each in zip(*moved[:-1]))
    for flow_set, state, _, start_ns, end_ns, flow_bytes in intervals:
        sets, links, flows = system.states[state].loads
        # A transfer's last nanosecond is rounded, so it may have up to one more than it took.
        rate = flow_bytes * 1e9 / (end_ns - start_ns + 1)
        for link, load in zip(links[sets == flow_set], flows[sets == flow_set]):
            changes[link] += [(start_ns, rate * load), (end_ns, -rate * load)]
    for link, kept in enumerate(system.link_class):
        peak = max(accumulate(change for _, change in sorted(changes[kept])), default=0)
        assert peak <= system.network.capacity[link] * (1 + 1e-9), system.network.link_name(link)


def assert_breakdown_sums_to_the_step(outcome):
    for breakdown in [outcome.mean_breakdown_s, *map(outcome.breakdown_s, outcome.classes)]:
        assert min(breakdown.values()) >= 0
        assert sum(breakdown.values()) == pytest.approx(outcome.step_time_s, rel=1e-9)


def assert_memory_returns_to_where_it_began(outcome):
    for figures in outcome.classes:
        curve = outcome.memory(figures.rank)
        assert figures.program.resident.activations == 0
        assert (curve.held_bytes[-1] == curve.held_bytes[0]).all()
        assert (curve.held_bytes >= curve.held_bytes[0]).all()


def assert_usage_agrees_with_the_timeline(outcome):
    """Usage is read block by block. Here the rank's ops are taken one by one."""
    for figures in outcome.classes:
        assert figures.peak == outcome.memory(figures.rank).peak
        if outcome.setup.warmup_steps:
            continue
        ops = outcome.timeline(figures.rank)
        edges_ns = np.unique([ops.start_ns, ops.end_ns])
        activity = np.array(ACTIVITIES)[ops.expansion.activity[ops.op]]

        def running(chosen, ops=ops, edges_ns=edges_ns):
            starts, ends = (np.sort(times[chosen]) for times in (ops.start_ns, ops.end_ns))
            return (starts.searchsorted(edges_ns, "right") > ends.searchsorted(edges_ns, "right"))[
                :-1
            ]

        for axis, found in figures.usage.overlap.items():
            in_flight_ns = np.diff(edges_ns) * running((activity == axis) & (ops.kind == TRANSFER))
            assert found == [in_flight_ns.sum(), in_flight_ns[running(ops.kind == COMPUTE)].sum()]
