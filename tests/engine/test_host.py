"""The host launches ops in order and runs ahead of its GPU, wherever a pass is cut into blocks."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from helpers import GPT, MS, exactly
from hypothesis import given
from hypothesis import strategies as st
from invariants import assert_same_on_every_rank
from strategies import among, examples, scenarios

from schedules.kernels import Elementwise
from schedules.ops import Block, Compute, Instruction, Program, Workload
from schedules.pipelines.actions import Action
from simulator.engine.inputs import Conditions, Placed
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.simulation.placed import run_jobs

ONE_GPU = {
    "model": GPT,
    "cluster": {"preset": "dgx-h100", "gpus": 1},
    "batch": {"global": 1, "seq_len": 128},
    "training": {"framework": "megatron"},
}


def op(gpu_ms, launches, **keys):
    """Its kernels are empty, so they cost the host 1 ms each and the GPU nothing."""
    return Compute(
        name="op", time_s=gpu_ms * MS, kernels=(Elementwise("copy", 0),) * launches, **keys
    )


def block(kind, microbatch, *ops, **keys):
    made = Block(name="pass", instructions=tuple(map(Instruction, ops)), **keys)
    return Instruction(made, (), Action(kind, 0, microbatch))


def outcome_of(blocks, fuse):
    setup = prepare(ONE_GPU)
    host = {"framework.megatron.launch_s": 1 * MS, "framework.megatron.handover_s": 7 * MS}
    host |= {"framework.megatron.step_s": 0, "common.gap_s": 0}
    cost_model = replace(setup.cost_model, constants=setup.cost_model.constants.replaced(host))
    workload = Workload((Program(tuple(blocks)),), np.zeros(1, int), {})
    job = Placed(workload, np.zeros(1, int), cost_model=cost_model)
    return SimulatedOutcome(
        "", run_jobs(setup.hardware.router(), [job], Conditions(), fuse=fuse), job
    )


LONG, SHORT = op(10, 1), op(1, 3)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("blocks", "gpu_ms", "step_ms"),
    [
        ([block("F", 0, SHORT, SHORT)], 2, 6),  # the host's 6 launches set the pace
        ([block("F", 0, LONG, SHORT, SHORT)], 12, 12),  # a long op hides the launches after it
        ([block("F", 0, SHORT, SHORT, LONG)], 12, 16),  # but not those before it
        ([block("F", 0, LONG), block("B", 0, SHORT, SHORT)], 12, 12),  # the lead carries on
        ([block("F", 0, LONG), block("B", 0, *[SHORT] * 5)], 15, 16),  # until it is used up
        ([block("F", 0, LONG), block("F", 1, SHORT, SHORT)], 12, 16),  # a forward synchronises
        ([block("F", 0, LONG), block("B", 0, SHORT, follows_transfer=True)], 11, 10 + 7 + 3),
        ([block("F", 0, op(10, 1, syncs_host=True), SHORT, SHORT)], 12, 16),
        ([block("F", 0, LONG, op(10, 1, syncs_host=True)), block("B", 0, SHORT)], 21, 23),
    ],
)
def test_the_gpu_waits_only_for_launches_that_the_host_has_not_reached(
    blocks, gpu_ms, step_ms, fuse
):
    figures = summary_of(outcome_of(blocks, fuse))
    assert figures["step_time_s"] == exactly(step_ms * MS)
    for parts in (figures["breakdown_s"], figures["critical_path_s"]):
        assert parts["compute"] == exactly(gpu_ms * MS)
        assert parts["waiting"] == exactly((step_ms - gpu_ms) * MS)
    share = f"host to launch kernels takes {1 - gpu_ms / step_ms:.0%}"
    assert any(share in text for text in figures["explanation"]) == (step_ms > gpu_ms)


def cut_finely(workload):
    """Each pass becomes a block for each of its layers. Paired passes are never cut."""
    known = {}

    def cut(program):
        instructions, last = [], []
        for each in program.instructions:
            after, parts = tuple(last[need] for need in each.after), [each.op]
            if isinstance(each.op, Block) and isinstance(each.step, Action):
                parts = known.setdefault(each.op, by_layer(each.op))
            for number, part in enumerate(parts):
                instructions.append(each._replace(op=part, after=() if number else after))
            last.append(len(instructions) - 1)
        step_ends = tuple(last[end - 1] + 1 for end in program.step_ends)
        return replace(program, instructions=tuple(instructions), step_ends=step_ends)

    return replace(workload, programs=tuple(map(cut, workload.programs)))


def by_layer(whole):
    parts, first = [], 0
    for _, run in groupby(whole.instructions, lambda each: each.layer):
        part = [i._replace(after=tuple(n - first for n in i.after if n >= first)) for i in run]
        opens = whole.follows_transfer and not first
        parts.append(replace(whole, instructions=tuple(part), follows_transfer=opens))
        first += len(part)
    return parts


@examples(20)
@given(scenarios(), among("dgx-h100", "dgx-a100"), among("megatron", "deepspeed"), st.booleans())
def test_cutting_a_pass_into_more_blocks_does_not_change_its_time(scenario, gpu, framework, fuse):
    """These models are so small that most of their passes are bound by the host."""
    real = {"cluster.preset": gpu, "training.framework": framework, "training.precision": "bf16"}
    setup = prepare(scenario, real)
    assert_same_on_every_rank(simulate(setup, fuse=fuse, rewrite=cut_finely), simulate(setup))
