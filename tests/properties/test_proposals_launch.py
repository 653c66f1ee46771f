"""Whatever a plan, advice or a what-if proposes draws no warning, and is exported whole."""

from random import Random

import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st
from strategies import examples

import simulator
from schedules.frameworks.registry import FRAMEWORKS
from simulator.exporters.export import launch_of
from simulator.exporters.registry import exporter_of
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.read.source import load
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate
from simulator.studies.changes.applying import change_of
from simulator.studies.changes.moves import moves
from simulator.studies.plan.space import space_of
from simulator.studies.plan.switches import switched
from simulator.studies.plan.tree import Tree

STACKS = [{"framework": name} for name in FRAMEWORKS] + [
    {"framework": name, "sharding": "deepspeed"} for name in ("transformers", "pytorch")
]


@st.composite
def open_jobs(draw):
    """A few layers of a preset under any stack, with its layout left open."""
    gpus = draw(st.sampled_from([2, 8, 16]))
    return {
        "model": {"preset": draw(st.sampled_from(sorted(presets()))), "layers": 8},
        "cluster": {"preset": draw(st.sampled_from(["dgx-h100", "dgx-b200"])), "gpus": gpus},
        "batch": {"global": 2 * gpus, "seq_len": draw(st.sampled_from([1024, 4096]))},
        "training": draw(st.sampled_from(STACKS)),
    }


def faults_of(setup):
    """Its warnings and what its launch leaves unsaid, apart from those about the model itself."""
    to = exporter_of(setup.job.framework)
    problems = [*setup.warnings, *(launch_of(setup, to).unsaid if to else ())]
    return [str(each) for each in problems if not each.key.startswith("model")]


def some_leaf(branches, random):
    for branch in random.sample(branches, len(branches)):
        leaf = some_leaf(list(branch.children()), random) if branch.children else branch
        if leaf:
            return leaf
    return None


@examples(25)
@given(open_jobs(), st.integers(0, 1000))
def test_any_layout_of_a_plan_and_any_move_from_it_can_be_launched(scenario, seed):
    random = Random(seed)
    try:
        space = space_of(load(scenario))
    except simulator.ScenarioError:  # the preset cannot be cut to so few layers
        assume(False)
    leaf = some_leaf(list(Tree(space).roots()), random)
    assert leaf, "the plan has no layout"
    others = list(switched(space, leaf.overrides))
    for layout in (*random.sample(others, min(2, len(others))), leaf.overrides):
        note(f"{layout=}")
        setup = prepare(scenario, layout)
        assert not faults_of(setup)

    outcome, every = simulate(setup), moves(setup)
    for move in random.sample(every, min(6, len(every))):
        if change := change_of(outcome, move.overrides):
            note(f"{change.overrides=}")
            assert not faults_of(prepare(setup.source.changed(change.overrides)))


@pytest.mark.parametrize(
    ("model", "framework", "cluster"),
    [
        ("qwen3-14b", "deepspeed", {"gpus": 32}),  # Ulysses cannot split its 40 heads every way
        ("llama3.1-8b", "deepspeed", {"gpus": 16, "nics_per_node": 1}),  # tempts groups of shards
        ("qwen3-32b", "megatron", {"gpus": 16}),  # tempts recomputing a dense MLP's activation
    ],
)
def test_no_layout_of_these_plans_is_beyond_the_launch(model, framework, cluster):
    scenario = {
        "model": {"preset": model, "layers": 4},
        "cluster": {"preset": "dgx-h100"} | cluster,
        "batch": {"global": 32, "micro": 1, "seq_len": 8192},
        "parallel": {"pp": 1},
        "training": {"framework": framework},
    }
    branches, leaves = list(Tree(space_of(load(scenario))).roots()), {}
    while branches:
        branch = branches.pop()
        branches += branch.children() if branch.children else []
        leaves |= (
            {} if branch.children else dict.fromkeys(map(str, branch.overrides.items()), branch)
        )
    assert len(leaves) > 10
    for leaf in set(leaves.values()):  # between them, they have every value of every key
        assert not faults_of(prepare(scenario, leaf.overrides)), leaf.overrides
