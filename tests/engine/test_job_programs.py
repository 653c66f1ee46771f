"""`simulator.programs`: a job's ops, to read, change and replay."""

import pytest
from helpers import exactly
from hypothesis import given
from strategies import examples, scenarios

import simulator
from simulator.ops import collective, compute

REAL = {
    "model": "gpt2",
    "cluster": {"preset": "dgx-a100", "gpus": 32},
    "batch": {"global": 16, "micro": 1, "seq_len": 256},
    "parallel": {"tp": 2, "pp": 2},
    "training": {"framework": "megatron"},
}


def step_s(programs, job, **options):
    return simulator.replay(programs, job.cluster, **options).summary()["step_time_s"]


def assert_replays_as_run(scenario, overrides=None, engine="simpy"):
    job = simulator.programs(scenario, overrides)
    ran = simulator.run(scenario, overrides, engine="simpy")._outcome
    again = simulator.replay(job, job.cluster, engine=engine)._outcome
    assert (again.span_ns, again.steps) == (ran.span_ns, ran.steps)
    for rank, gpu in enumerate(ran.placed.gpus):
        assert again.figures(gpu).peak == ran.figures(rank).peak


@examples(8)
@given(scenarios())
def test_a_replay_of_the_programs_is_the_run(scenario):
    assert_replays_as_run(scenario)


@pytest.mark.parametrize("engine", ["simpy", "compiled"])
def test_so_it_is_where_the_host_sets_the_pace(engine):
    assert sum(op.launch_s or 0 for op in simulator.programs(REAL)[0]) > sum(
        op.time_s for op in simulator.programs(REAL)[0]
    )
    assert_replays_as_run(REAL, engine=engine)


def test_so_it_is_when_a_searched_schedule_overlaps_its_steps():
    scenario = {
        "model": {"layers": 2, "hidden": 384, "heads": 6, "vocab": 1001},
        "cluster": {"preset": "dgx-a100", "gpus": 2},
        "batch": {"global": 2, "micro": 1, "seq_len": 256},
        "parallel": {"pp": 2, "schedule": "auto", "virtual_stages": 1},
    }
    assert "warmup_end" in [op.kind for op in simulator.programs(scenario)[0]]
    assert_replays_as_run(scenario)


def test_so_it_is_on_chosen_nodes_with_calibrated_links():
    keys = {"placement.gpus": 16, "placement.nodes": [3, 1], "calibration.network": 3}
    assert_replays_as_run(REAL, keys)


def test_blocking_collectives_add_their_whole_time_and_removed_ones_none():
    job = simulator.programs("classroom-ddp")
    compute_s = sum(op.time_s for op in job[0])
    cluster = simulator.run("classroom-ddp").summary()["scenario"]["cluster"]
    sizes = [op.size_bytes for op in job[0] if op.axis]
    traffic_s = sum(simulator.collective("all_reduce", size, cluster).time_s for size in sizes)
    blocking = job.map(lambda ops: [op.changed(stream="compute") if op.axis else op for op in ops])
    assert step_s(blocking, job) == exactly(compute_s + traffic_s)
    assert step_s([[op for op in ops if not op.axis] for ops in job], job) == exactly(compute_s)


def test_a_change_to_one_rank_leaves_the_others():
    job = simulator.programs("classroom-ddp")
    before_s, length = step_s(job, job), len(job[0])
    job[1].insert(0, compute("5ms", takes="1GB"))
    result = simulator.replay(job, job.cluster)
    assert [len(job[0]), len(job[1])] == [length, length + 1]
    assert result.summary()["step_time_s"] == exactly(before_s + 0.005)
    peaks = result.ranks["peak_memory_bytes"]
    assert peaks[1] - peaks[0] == 10**9


def test_alike_ranks_are_changed_and_replayed_once():
    job, calls = simulator.programs(REAL, {"cluster.gpus": 1024, "batch.global": 512}), []

    def with_a_gather(ops):
        calls.append(groups := next(op.ranks for op in ops if op.axis == "tp"))
        return [*ops, collective("all_gather", "1GB", groups, axis="tp")]

    result = simulator.replay(job.map(with_a_gather), job.cluster)
    assert len(calls) == 2 and calls[0].of(5) == [4, 5]
    assert len(result._outcome.classes) < 20
    assert result.summary()["step_time_s"] > step_s(job, job)


def test_changes_that_cannot_run_are_refused():
    job = simulator.programs("classroom-ddp")
    reduction = next(op for op in job[0] if op.axis)
    for programs, cause in (
        ([[op for op in job[0] if op is not reduction], *job[1:]], "never posts it"),
        (job.map(lambda ops: [reduction, *ops]), "not earlier"),
        (job[:2], "do not have the ranks"),
    ):
        with pytest.raises(simulator.ScenarioError, match=cause):
            simulator.replay(programs, job.cluster)
    with pytest.raises(simulator.ScenarioError, match="size_bytes"):
        reduction.changed(size="1GB")


def test_what_the_ops_leave_out_is_said():
    faults = [{"kind": "straggler", "rank": 1, "slowdown": 2}]
    with pytest.warns(UserWarning, match="not part of the ops"):
        simulator.programs("classroom-ddp", {"faults": faults})
