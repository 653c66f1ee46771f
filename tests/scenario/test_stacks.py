"""What each stack says that it can run, and stacks that pair two frameworks."""

import pytest
from helpers import summary

from schedules.frameworks.registry import FRAMEWORKS, offers, stack_of
from simulator.scenario.resolve.setup import prepare

JOB = {
    "model": {"preset": "llama3.2-1b", "layers": 2},
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 8, "seq_len": 4096},
}
EXPERTS = {"model.preset": "qwen3-30b-a3b", "parallel.ep": 8}
TRAINER = {"training.framework": "transformers", "training.sharding": "deepspeed"}


def warned(keys):
    return [each for each in prepare(JOB, keys).warnings if each.kind == "framework"]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_plain_job_is_native_everywhere(name):
    assert warned({"training.framework": name}) == []


@pytest.mark.parametrize(
    ("name", "keys", "key", "words"),
    [
        ("transformers", EXPERTS | {"parallel.zero": 0}, "parallel.ep", "FSDP"),
        ("transformers", {"parallel.cp": 2, "parallel.zero": 0}, "parallel.cp", "only under FSDP"),
        ("transformers", {"parallel.pp": 2}, "parallel.pp", "no pipeline parallelism"),
        ("transformers", {"parallel.zero": 1}, "parallel.zero", "no ZeRO-1"),
        ("deepspeed", {"training.loss": "fused-linear"}, "training.loss", "needs Liger"),
        ("deepspeed", {"training.offload": "activations"}, "training.offload", "only the inputs"),
        ("pytorch", {"training.precision": "fp8"}, "training.precision", "needs torchao"),
        ("megatron", {"training.sharding": "deepspeed"}, "training.sharding", "not a known stack"),
        (
            "megatron",
            {"training.recompute": "selective", "training.recompute_modules": ["activation"]},
            "training.recompute_modules",
            "dense MLP",
        ),
        (
            "megatron",
            EXPERTS | {"training.dispatcher": "deepep", "cluster.preset": "dgx-a100"},
            "training.dispatcher",
            "Hopper",
        ),
    ],
)
def test_what_is_not_native_draws_one_warning(name, keys, key, words):
    (warning,) = warned({"training.framework": name} | keys)
    assert warning.key == key and words in str(warning)


def test_a_pair_has_the_limits_of_both_halves():
    assert warned(TRAINER | {"parallel.zero": 1, "training.loss": "fused-linear"}) == []
    keys = TRAINER | {"parallel.zero": 3, "parallel.shard_group": 4, "training.recompute": "per-op"}
    assert [each.key for each in warned(keys)] == ["parallel.shard_group", "training.recompute"]


def test_a_pair_has_one_frameworks_layers_and_the_others_model_state():
    def at(keys):
        return summary(JOB, keys | {"parallel.zero": 3})

    pair, own = at(TRAINER), at({"training.framework": "deepspeed"})
    fp32_logits_bytes = 4 * 4096 * 128_256
    assert pair["peak_memory_bytes"] == own["peak_memory_bytes"] + fp32_logits_bytes
    assert prepare(JOB, TRAINER).job.grad_dtype == "bf16"  # the Trainer's own DDP keeps fp32
    assert pair["scenario"]["training"]["sharding"] == "deepspeed"
    assert summary(pair["scenario"])["peak_memory_bytes"] == pair["peak_memory_bytes"]


def test_naming_a_frameworks_own_sharding_changes_nothing():
    assert stack_of("torchtitan", "pytorch") is FRAMEWORKS["torchtitan"]


def test_a_misspelt_key_or_value_is_an_error_and_not_an_offer():
    megatron = FRAMEWORKS["megatron"]
    assert offers(megatron, "training.offload", "optimizer")
    assert not offers(megatron, "training.offload", ["optimizer", "parameters"])
    with pytest.raises(KeyError):
        offers(megatron, "training.ofload", "optimizer")
    with pytest.raises(ValueError, match="optimiser"):
        offers(megatron, "training.offload", "optimiser")
