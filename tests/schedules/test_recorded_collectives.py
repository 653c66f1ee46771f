"""Collectives and rank groups against those recorded from PyTorch, Megatron and DeepSpeed."""

import json

import pytest
from helpers import DATA, LLAMA, MOE, ideal, profiled

import simulator
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

KINDS = {"all_gather": "AG", "reduce_scatter": "RS", "all_reduce": "AR"}
RECORDED = {
    name: [(entry[:2], int(entry[2:])) for entry in entries.split()]
    for line in (DATA / "framework-collectives.txt").read_text().splitlines()
    for name, entries in [line.split(":")]
}
GROUPS = [json.loads(x) for x in (DATA / "megatron-rank-groups.jsonl").read_text().splitlines()]
MODEL = LLAMA | {"layers": 4, "rotary": False}
LAYER_TENSORS = [256, 65_536, 32_768, 32_768, 65_536, 256, 180_224, 180_224, 180_224]


def issued(framework, precision, microbatches=1, training=None, model=MODEL, **parallel):
    """Rank 0's collectives in program order, without those that carry nothing."""
    training = {"framework": framework, "precision": precision} | (training or {})
    scenario = ideal(model, 4, microbatches, micro=2, training=training, **parallel)
    ops = simulator.run(scenario, {"batch.seq_len": 32}).ops([0])
    ops = ops[ops["kind"].isin(KINDS) & (ops["size_bytes"] > 0)]
    return [(KINDS[op.kind], op.size_bytes) for op in ops.itertuples()]


def only(kind, collectives):
    return [size for each, size in collectives if each == kind]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("ddp_default", {}),
        ("ddp_cap_2MiB", {"bucket_size": "2MiB"}),
        ("ddp_accumulate_no_sync", {"microbatches": 2}),
        ("fsdp2_default", {"zero": 3}),
        ("fsdp2_prefetch_1", {"zero": 3, "prefetch": 1}),
        ("fsdp2_prefetch_2", {"zero": 3, "prefetch": 2}),
        ("fsdp2_reshard_false", {"zero": 2}),
        ("fsdp2_activation_checkpoint", {"zero": 3, "training": {"recompute": "full"}}),
        ("fsdp2_accumulate", {"zero": 3, "microbatches": 2}),
        ("fsdp2_accumulate_reshard_false", {"zero": 2, "microbatches": 2}),
        ("hsdp", {"zero": 3, "shard_group": 2}),
        ("hsdp_accumulate", {"zero": 3, "shard_group": 2, "microbatches": 2}),
    ],
)
def test_pytorch_data_parallelism(name, keys):
    assert issued("pytorch", "fp32", **keys) == RECORDED[name]


@pytest.mark.parametrize(
    ("name", "training"), [("fsdp2_bf16", {}), ("fsdp2_bf16_reduce_fp32", {"grad_dtype": "fp32"})]
)
def test_fsdp2_in_mixed_precision(name, training):
    assert issued("pytorch", "bf16", training=training, zero=3) == RECORDED[name]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("fsdp2_with_1F1B_reshard_false", {"zero": 2}),
        ("fsdp2_with_1F1B_reshard_true", {"zero": 3}),
        ("fsdp2_with_Interleaved1F1B_reshard_false", {"zero": 2, "virtual_stages": 2}),
    ],
)
def test_fsdp2_under_a_pipeline(name, keys):
    model = profiled(4, parameters=sum(LAYER_TENSORS))
    assert issued("pytorch", "fp32", 4, model=model, pp=2, **keys) == RECORDED[name]


def test_megatron_tensor_parallelism():
    assert issued("megatron", "fp32", tp=4, sequence_parallel=False) == RECORDED["megatron_tp"]


def test_megatron_sequence_parallelism():
    """The record stops short of `finalize_model_grads`, which sums the nine norms' gradients."""
    assert issued("megatron", "fp32", tp=4) == [*RECORDED["megatron_tp_sp"], ("AR", 9 * 1024)]


def test_dtensor_tensor_parallelism():
    """The recorded run gathered the logits. Here the loss is always parallel."""
    expected = list(RECORDED["dtensor_tp"])
    logits = expected.index(("AG", 131_072))
    expected[logits : logits + 1] = [("AR", 256)] * 3
    assert issued("pytorch", "fp32", tp=4, sequence_parallel=False) == expected


def test_dtensor_sequence_parallelism():
    """The nine norms' gradients are summed in one all-reduce, where DTensor issues nine."""
    recorded = RECORDED["dtensor_tp_sp_loss_parallel"]
    norms = sum(only("AR", recorded[-9:]))
    assert issued("pytorch", "fp32", tp=4) == [*recorded[:-9], ("AR", norms)]


def test_megatron_reduces_once_a_step():
    assert issued("megatron", "bf16", 2, {"overlap": {"dp": False}}) == RECORDED["megatron_ddp"]


def test_megatron_distributed_optimizer():
    """A step starts with the gather that ends the one before."""
    gather, *rest = issued("megatron", "bf16", 2, {"overlap": {"dp": False}}, zero=1)
    assert [*rest, gather] == RECORDED["megatron_distopt"]


def test_megatron_distributed_optimizer_with_buckets():
    collectives = issued("megatron", "bf16", 2, zero=1, bucket_size=4 * 700_000)
    assert collectives == RECORDED["megatron_distopt_overlap"]


def deepspeed(name):
    """Its all-reduces of one number, for overflow and the norm, are not modelled."""
    return [entry for entry in RECORDED[name] if entry[1] > 8]


@pytest.mark.parametrize(
    ("name", "zero"), [("deepspeed_zero1_overlap_comm", 1), ("deepspeed_zero2", 2)]
)
def test_deepspeed_all_reduces_buckets_and_gathers_once(name, zero):
    """The recorded model has separate projections, which we fuse, so each weight is a layer."""
    tensors = [131_072, *LAYER_TENSORS * 4, 256, 131_072]
    model = {"profile": [{"parameters": elements} for elements in tensors]}
    gather, *rest = issued("deepspeed", "bf16", 2, model=model, zero=zero, bucket_size=2_000_000)
    assert [*rest, gather] == deepspeed(name)


def test_deepspeed_without_overlap_moves_the_recorded_volume():
    """It then fills its buckets from the first layer on, and we from the last."""
    ours = issued("deepspeed", "bf16", 2, {"overlap": {"dp": False}}, zero=1, bucket_size=2_000_000)
    recorded = deepspeed("deepspeed_zero1")
    assert only("AG", ours) == only("AG", recorded)
    assert sum(only("AR", ours)) == sum(only("AR", recorded))
    assert max(only("AR", ours)) <= 2_000_000


def test_deepspeed_zero_3_moves_the_recorded_volume_but_for_the_turn():
    """It gathers by submodule, and keeps the head and part of the last layer for the backward."""
    ours, recorded = issued("deepspeed", "bf16", 2, zero=3), deepspeed("deepspeed_zero3")
    assert sum(only("RS", ours)) == sum(only("RS", recorded))
    extra_elements = (sum(only("AG", ours)) - sum(only("AG", recorded))) / 2 / 2  # a microbatch
    assert 0 <= extra_elements <= sum(LAYER_TENSORS) + 2 * 131_072


@pytest.mark.parametrize("record", GROUPS, ids=lambda r: f"{r['order']}-cp{r['cp']}")
def test_rank_groups_are_megatrons(record):
    keys = {key: record[key] for key in ("tp", "cp", "pp", "ep", "order") if key in record}
    scenario = ideal(MOE, 16, expert_tp=record.get("etp", 1), **keys)
    groups = simulate(prepare(scenario)).placed.workload.groups
    roles = {"dp-cp": "dp", "etp": "expert-tp", "edp": "expert-dp"}
    for name, expected in record["groups"].items():
        if name != "dp":  # gradients are reduced over dp and cp together
            assert sorted(groups[roles.get(name, name)].tolist()) == sorted(expected), name

    ranks = simulator.run(scenario).ranks
    replicas = ranks.groupby(["tp_rank", "cp_rank", "pp_rank"])["rank"].apply(list)
    assert sorted(replicas) == sorted(record["groups"]["dp"])
