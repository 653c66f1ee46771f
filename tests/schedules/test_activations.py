"""Bytes that a layer keeps for its backward.

The GPT forms are those of Korthikanti et al., 2022 (arXiv:2205.05198). The Llama and latent
attention forms were checked against the tensors that PyTorch's autograd saves.
"""

import pytest
from helpers import GPT, LLAMA, MLA, MOE, SEQ_LEN, activations, ideal, per_layer

s, b, h, a = SEQ_LEN, 2, GPT["hidden"], GPT["heads"]
g, e, f = LLAMA["kv_heads"], h // a, LLAMA["ffn_hidden"]
AS_IN_THE_PAPER = {"attention": "unfused", "dropout": True}
LLAMA_ATTENTION = 4 * a * e + 4 * g * e + 4 * a
LLAMA_NORMS = 8 * h + 8


def kept_per_token(model, t=1, training=None, **parallel):
    scenario = ideal(model, t, micro=b, tp=t, training=training, **parallel)
    return per_layer(activations, scenario) / (s * b)


def test_gpt_on_one_gpu():
    assert kept_per_token(GPT, 1, AS_IN_THE_PAPER) == h * (34 + 5 * a * s / h)


@pytest.mark.parametrize("t", [2, 8])
def test_gpt_with_tensor_parallelism(t):
    kept = kept_per_token(GPT, t, AS_IN_THE_PAPER, sequence_parallel=False)
    assert kept == h * (10 + 24 / t + 5 * a * s / (h * t))


@pytest.mark.parametrize("t", [2, 8])
def test_gpt_with_sequence_parallelism(t):
    assert kept_per_token(GPT, t, AS_IN_THE_PAPER) == h * (34 + 5 * a * s / h) / t


@pytest.mark.parametrize("t", [1, 8])
def test_gpt_with_selective_recomputation(t):
    assert kept_per_token(GPT, t, AS_IN_THE_PAPER | {"recompute": "selective"}) == 34 * h / t


@pytest.mark.parametrize("t", [1, 8])
def test_gpt_with_full_recomputation_keeps_only_its_input(t):
    assert kept_per_token(GPT, t, AS_IN_THE_PAPER | {"recompute": "full"}) == 2 * h / t


def test_llama_on_one_gpu():
    assert kept_per_token(LLAMA) == LLAMA_NORMS + LLAMA_ATTENTION + 6 * f


@pytest.mark.parametrize(
    ("framework", "sequence_parallel", "whole"),
    [("megatron", False, LLAMA_NORMS), ("megatron", True, 0), ("pytorch", True, 4 * h)],
)
def test_what_tensor_parallelism_leaves_whole_in_llama(framework, sequence_parallel, whole):
    # Compiled and in pure bf16, PyTorch saves what Megatron's fused kernels do.
    training = {"framework": framework, "compile": True, "master_dtype": "none"}
    kept = kept_per_token(LLAMA, 4, training, sequence_parallel=sequence_parallel)
    assert kept == whole + (LLAMA_NORMS + LLAMA_ATTENTION + 6 * f - whole) / 4


@pytest.mark.parametrize("style", ["ring", "all-gather"])
def test_context_parallelism_divides_everything(style):
    kept = per_layer(activations, ideal(LLAMA, 4, micro=b, cp=4, cp_style=style))
    assert kept == s * b * (LLAMA_NORMS + LLAMA_ATTENTION + 6 * f) / 4


def test_latent_attention_keeps_expanded_keys_and_values():
    latents, key, value = (
        MLA["q_rank"] + MLA["kv_rank"],
        MLA["nope_dim"] + MLA["rope_dim"],
        MLA["v_dim"],
    )
    model = LLAMA | {"mla": MLA}
    kept = kept_per_token(model)
    assert kept == 8 * h + 4 * latents + 4 * a * key + 4 * a * value + 4 * a + 16 + 6 * f

    as_deepseek = {"recompute": "selective", "recompute_modules": ["norm", "mla"]}
    freed = kept - kept_per_token(model, 1, as_deepseek)
    assert freed == 4 * h + 2 * latents + 4 * a * key + 2 * a * value


@pytest.mark.parametrize("shared", [0, 2])
def test_experts_keep_a_copy_of_each_token_that_reaches_them(shared):
    top_k, width = MOE["top_k"], MOE["expert_ffn_hidden"]
    mlp = top_k * (2 * h + 6 * width) + 6 * shared * width
    assert kept_per_token(MOE | {"shared_experts": shared}) == LLAMA_NORMS + LLAMA_ATTENTION + mlp
