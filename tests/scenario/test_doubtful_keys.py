"""Keys of `training` that do nothing, or that no real job could use, are warned of or refused."""

from dataclasses import replace

import pytest
from helpers import LLAMA, MOE, exactly, ideal, refusal, step_s, summary

from schedules.frameworks.registry import FRAMEWORKS
from simulator.cost.model import CostModel
from simulator.scenario.resolve.setup import prepare

JOB = {
    "model": LLAMA,
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 8, "seq_len": 128},
}
TITAN = {"training.framework": "torchtitan-0.2", "parallel.zero": 3}
FP8 = {"training.precision": "fp8"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (TITAN | {"training.fusions": ["optimizer"], "training.optimizer": "muon"}, "is fused"),
        (FP8 | {"training.bf16_layers": 2}, "leaves no layer quantized"),
        (FP8 | TITAN | {"training.lora.base": "nf4", "training.fp8_gather": True}, "on nf4"),
        (
            {"model": MOE, "parallel.ep": 8, "cluster.preset": "tpu-v5p"}
            | {"training.dispatcher": "deepep"},
            "deepep does not run on",
        ),
        (
            {"batch.documents.lengths": [16, 128], "batch.packing": "padded"}
            | {"training.cuda_graphs": ["step"]},
            "microbatches differ in length",
        ),
    ],
)
def test_a_warning_says_so(keys, words):
    assert any(words in str(each) for each in prepare(JOB, keys).warnings)


def test_adapters_that_no_layer_takes_are_refused():
    keys = {"model.layer_types": ["mamba"], "model.mamba.heads": 8, "training.lora.rank": 8}
    assert "nothing would train" in refusal(JOB, keys).cause


def test_keep_changes_nothing_under_per_op():
    keys = TITAN | {"training.compile": True, "training.recompute": "per-op"}
    without, kept = summary(JOB, keys), summary(JOB, keys | {"training.keep": ["q"]})
    assert kept["peak_memory_bytes"] == without["peak_memory_bytes"]


def test_a_loss_has_no_more_chunks_than_tokens():
    keys = {"training.loss": "chunked", "training.loss_chunks": 128}
    assert step_s(JOB, keys | {"training.loss_chunks": 100_000}) == step_s(JOB, keys)


@pytest.mark.parametrize("vocab", [128, 512])  # as many as the tokens, and more
def test_cutting_the_head_into_chunks_keeps_its_flops(vocab):
    scenario = ideal(LLAMA | {"vocab": vocab})
    assert step_s(scenario, {"training.loss": "fused-linear"}) == exactly(step_s(scenario))


def test_every_framework_has_software_costs_and_a_new_one_must_too():
    for each in FRAMEWORKS.values():
        assert CostModel(framework=each.costs or each.name).software.gemm == 1
    with pytest.raises(KeyError, match="needs a table"):
        replace(CostModel(), framework="ours").software  # noqa: B018
