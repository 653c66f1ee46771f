"""Small scenarios, and ways to read a result, that several test files share."""

import csv
from pathlib import Path

import pytest

import simulator
from simulator.cli import main
from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

DATA = Path(__file__).parent / "data"
MS = 1e-3
GB = 1e9

UNIT_COSTS = {"forward": "1ms", "backward_input": "1ms", "backward_weight": "1ms"}
GPT = {"layers": 2, "hidden": 256, "heads": 8, "vocab": 512}
LLAMA = GPT | {"kv_heads": 4, "ffn_hidden": 704, "gated_mlp": True}
MOE = LLAMA | {"experts": 16, "top_k": 4, "expert_ffn_hidden": 96}
MLA = {"q_rank": 96, "kv_rank": 64, "nope_dim": 32, "rope_dim": 16, "v_dim": 24}
SEQ_LEN = 128


def ideal(model, gpus=1, microbatches=1, *, micro=1, training=None, cluster=None, **parallel):
    """A textbook job on the ideal cluster. Other keywords go to its `parallel` section."""
    dp = gpus // (parallel.get("tp", 1) * parallel.get("cp", 1) * parallel.get("pp", 1))
    return {
        "model": model,
        "cluster": {"preset": "ideal", "gpus": gpus} | (cluster or {}),
        "batch": {"global": dp * micro * microbatches, "micro": micro, "seq_len": SEQ_LEN},
        "parallel": parallel,
        "training": {"framework": "textbook"} | (training or {}),
    }


def profiled(layers, **profile):
    """A model whose layers take 1 ms for each of F, I and W, unless told otherwise."""
    return {"layers": layers, "profile": UNIT_COSTS | profile}


def summary(scenario, overrides=None):
    """Without `memory_advice`, which takes further replays."""
    return summary_of(simulate(prepare(scenario, overrides)))


def advice(scenario, overrides=None):
    return simulator.run(scenario, overrides).summary()["memory_advice"]


def on_simpy(setup, fold=True, fuse=True):
    """The outcome from the reference replay, which `auto` might pass over."""
    return simulate(setup, fold, fuse, engine="simpy")


def step_s(scenario, overrides=None):
    return summary(scenario, overrides)["step_time_s"]


def per_layer(read, scenario):
    """How much a figure of the summary grows with one more layer, which leaves the ends out."""
    two, three = (read(summary(scenario, {"model.layers": layers})) for layers in (2, 3))
    return three - two


def activations(figures):
    return figures["memory_bytes"]["activations"]


def refusal(scenario, overrides=None):
    """The one problem with which a scenario is refused."""
    with pytest.raises(simulator.ScenarioError) as caught:
        simulator.run(scenario, overrides)
    (problem,) = caught.value.problems
    return problem


def exactly(expected, ns=10):
    """A time in seconds, up to the rounding of a few durations to the clock's nanosecond."""
    return pytest.approx(expected, rel=1e-9, abs=ns * 1e-9)


def executed_order(result, rank):
    """A rank's passes as they ran, in PyTorch's notation. For one layer a stage, without pairs."""
    ops = result.ops([rank]).query("kind == 'compute'").sort_values("start_s", kind="stable")
    return list(dict.fromkeys(f"{op.stage}{op.phase}{op.microbatch}" for op in ops.itertuples()))


def recorded_rows(name):
    with (DATA / name).open(newline="") as file:
        return list(csv.DictReader(file))


def command(capsys, *arguments):
    """What a `clustersim` command prints, which must end well."""
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    assert ended.value.code == 0, err
    return out
