"""Linear and sparse attention, parallel residuals and their kin: work, traffic and axes."""

import pytest
from helpers import GPT, LLAMA, MLA, MOE, SEQ_LEN, activations, ideal, per_layer, refusal, summary

from schedules.build.layers import ModelLayers
from schedules.job import textbook_job
from schedules.layers.context import Microbatch
from schedules.models.assembly import model_of

h, HEADS = LLAMA["hidden"], LLAMA["heads"]
KEY_HEADS, VALUE_HEADS, K, V = 4, 8, 16, 48
SIZES = {"key_heads": KEY_HEADS, "value_heads": VALUE_HEADS, "key_dim": K, "value_dim": V}
ENDS = {"layers": 2, "hidden": h, "vocab": 512}
DELTANET = ENDS | {"layer_types": ["deltanet"], "deltanet": SIZES}
KIMI = DELTANET | {"deltanet": SIZES | {"gate_rank": 16}}
LIGHTNING = ENDS | {"layer_types": ["lightning"], "heads": HEADS}
INDEXER = {"heads": 4, "head_dim": 32, "top_k": 16}
DSA = ENDS | {"layer_types": ["dsa"], "heads": HEADS, "mla": MLA, "dsa": INDEXER}
EMBEDS = LLAMA | {"layer_types": ["attention+mlp+layer_embedding"], "layer_embedding": {"width": 8}}


def core_flops(model, length, documents=()):
    """The FLOPs of one layer's forward, less its projections, which test_families.py checks."""
    stack = ModelLayers(textbook_job(model_of(model), length))
    ((_, layer),) = stack.stage(range(1), False, False, Microbatch(1, length, documents))
    parts = [part for part in layer.parts if not part.weight_grad]
    return sum(k.flops for part in parts for ops in part.forward for op in ops for k in op.kernels)


def sent(axis, model, **parallel):
    return per_layer(lambda s: s["sent_bytes"][axis], ideal(model, 2, **{axis: 2}, **parallel))


@pytest.mark.parametrize("model", [DELTANET, KIMI], ids=["gated", "kimi"])
@pytest.mark.parametrize("length", [128, 4096])
def test_the_delta_rule_is_linear_in_length(model, length):
    """In chunks of C (arXiv:2412.06464, section 3.3), three products use the state.

    K Kᵀ, Q Kᵀ and W each take C² d_k, and U and the output within the chunk C² d_v.
    """
    chunk = 64
    per_token = 2 * (3 * K * V + 3 * chunk * K + 2 * chunk * V)
    assert core_flops(model, length) == pytest.approx(length * VALUE_HEADS * per_token)


def test_lightning_attention_has_two_products_within_a_block_and_two_between():
    """Algorithm 1 of arXiv:2501.08313."""
    length, block, dim = 4096, 256, h // HEADS
    assert core_flops(LIGHTNING, length) == pytest.approx(4 * length * h * (block + dim))


@pytest.mark.parametrize("documents", [(4096,), (2048, 1024, 1024), (8,) * 512])
def test_sparse_attention_scores_every_key_and_attends_to_the_top_k(documents):
    """Equations 1 and 2 of arXiv:2512.02556, counted pair by pair. A diagonal pair counts half."""
    earlier = [i + 0.5 for length in documents for i in range(length)]
    chosen = sum(min(n, INDEXER["top_k"]) for n in earlier)
    indexer = 2 * INDEXER["heads"] * INDEXER["head_dim"] * sum(earlier)
    attention = 2 * HEADS * (2 * MLA["kv_rank"] + MLA["rope_dim"]) * chosen
    assert core_flops(DSA, 4096, documents) == pytest.approx(indexer + attention)


def test_deltanet_regroups_by_heads_under_cp():
    projected = 2 * KEY_HEADS * K + 2 * VALUE_HEADS * V + 2 * VALUE_HEADS
    assert sent("cp", DELTANET) == pytest.approx(SEQ_LEN * (projected + VALUE_HEADS * V))


@pytest.mark.parametrize(("how", "all_reduces"), [(None, 4), ("own-norms", 3), ("shared-norm", 2)])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_side_by_side_sublayers_share_collectives(how, all_reduces, sequence_parallel):
    model, one = GPT | {"parallel_residual": how}, SEQ_LEN * h * 2
    expected = sent("tp", GPT, sequence_parallel=sequence_parallel) * all_reduces / 4
    assert sent("tp", model, sequence_parallel=sequence_parallel) == pytest.approx(expected)
    assert sequence_parallel or expected == pytest.approx(all_reduces * one)


@pytest.mark.parametrize(("how", "tensors"), [("own-norms", 1), ("shared-norm", 2)])
def test_side_by_side_sublayers_save_their_input_once(how, tensors):
    apart, beside = (
        per_layer(activations, ideal(model)) for model in (GPT, GPT | {"parallel_residual": how})
    )
    assert apart - beside == tensors * SEQ_LEN * h * 2


def test_a_norm_across_heads_sums_its_statistics_under_tp():
    normed = LLAMA | {"qk_norm": True}
    added = sent("tp", normed | {"qk_norm_across_heads": True}) - sent("tp", normed)
    assert added == pytest.approx(2 * 2 * 4 * SEQ_LEN)  # two passes, q and k, in fp32


def test_latent_experts_are_sent_narrower_tokens():
    assert sent("ep", MOE | {"expert_latent": h // 4}) == pytest.approx(sent("ep", MOE) / 4)


@pytest.mark.parametrize("framework", ["megatron", "pytorch"])
@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        (DELTANET, {"tp": 2, "cp": 2, "pp": 2}),
        (KIMI, {"tp": 2, "cp": 2, "pp": 2}),
        (LIGHTNING, {"tp": 2, "pp": 2}),
        (DSA, {"tp": 2, "cp": 2, "pp": 2, "cp_style": "all-gather"}),
        (EMBEDS | {"shared_kv_layers": 1}, {"cp": 2, "zero": 3}),
        (MOE | {"parallel_residual": "shared-norm"}, {"tp": 2, "ep": 2, "pp": 2}),
    ],
    ids=["deltanet", "kimi", "lightning", "dsa", "gemma", "parallel"],
)
def test_its_axes_shrink_a_ranks_activations(model, parallel, framework):
    options = {"cluster": {"preset": "dgx-h100"}, "training": {"framework": framework}}
    whole, split = (summary(ideal(model, 8, 2, **options, **each)) for each in ({}, parallel))
    assert split["parameters"] == whole["parameters"]
    assert 0 < activations(split) < activations(whole)


@pytest.mark.parametrize(
    ("model", "parallel", "key", "words"),
    [
        (DELTANET, {"tp": 2, "cp": 4}, "parallel.cp", "DeltaNet key heads"),
        (LIGHTNING, {"cp": 2}, "parallel.cp", "lightning sublayers cannot"),
        (DSA, {"cp": 2, "cp_style": "ring"}, "parallel.cp_style", "dsa sublayers cannot"),
        (EMBEDS, {"tp": 2}, "parallel.tp", "layer_embedding sublayers cannot"),
        (EMBEDS, {"pp": 2}, "parallel.pp", "layer_embedding sublayers cannot"),
        (LLAMA | {"shared_kv_layers": 1}, {"pp": 2}, "parallel.pp", "share keys and values"),
        (LLAMA | {"shared_kv_layers": 2}, {}, "model.shared_kv_layers", "no layer"),
        (DSA | {"parallel_residual": "own-norms"}, {}, "model.parallel_residual", "not dsa"),
    ],
)
def test_the_other_axes_are_refused_by_name(model, parallel, key, words):
    problem = refusal(ideal(model, 8, **parallel))
    assert problem.key == key and words in problem.cause
