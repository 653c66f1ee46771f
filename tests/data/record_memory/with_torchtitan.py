"""Builds a job's model with torchtitan, split and checkpointed by torchtitan's own functions."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel

for unused in "datasets", "datasets.distributed", "torch.utils.tensorboard":
    sys.modules[unused] = MagicMock()

from torchtitan.components.loss import cross_entropy_loss  # noqa: E402
from torchtitan.config.job_config import ActivationCheckpoint  # noqa: E402
from torchtitan.distributed.activation_checkpoint import apply_ac  # noqa: E402
from torchtitan.models import deepseek_v3, llama3, qwen3  # noqa: E402
from torchtitan.models.llama3.infra import parallelize  # noqa: E402
from torchtitan.models.moe import utils as moe_utils  # noqa: E402

LIBRARIES = "torch", "torchtitan"
MODELS = {
    "llama3.1-8b": (llama3.Transformer, llama3.llama3_args["8B"]),
    "llama3.1-70b": (llama3.Transformer, llama3.llama3_args["70B"]),
    "qwen3-32b": (qwen3.Qwen3Model, qwen3.qwen3_args["32B"]),
    "qwen3-235b-a22b": (qwen3.Qwen3Model, qwen3.qwen3_args["235B-A22B"]),
    "deepseek-v3": (deepseek_v3.DeepSeekV3Model, deepseek_v3.deepseekv3_args["671B"]),
}
MODES = {"none": "none", "per-op": "selective", "full": "full"}


def permute_indices(counts, local_experts, ranks, length, alignment):
    """The shapes that torchtitan's Triton kernel returns."""
    sizes = counts.new_empty(local_experts, dtype=torch.int32)
    return counts.new_empty(length, dtype=torch.int32), sizes, sizes


moe_utils.generate_permute_indices = permute_indices
histc = torch.histc
torch.histc = lambda x, **bins: histc(x.float(), **bins).long()  # a CPU's takes no integers


def compiled(function):
    """Inductor's decompositions and its choice of what to save, without generating code."""
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
        decompositions=select_decomp_table(),
    )
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def mesh_of(job):
    tp = job["parallel"].get("tp", 1)
    mesh = init_device_mesh("cpu", (job["cluster"]["gpus"] // tp, tp), mesh_dim_names=("dp", "tp"))
    return {"dp": mesh["dp"], "tp": mesh["tp"]}


def build(job, mesh):
    """The model, its layers, its last norm and head, and a function from tokens to the loss."""
    torch._dynamo.reset()
    training, split = job["training"], mesh["tp"].size() > 1
    model_class, args = MODELS[job["model"]["preset"]]
    args = replace(args, n_layers=job["model"]["layers"], max_seq_len=job["batch"]["seq_len"])
    args.attn_type, args.attn_mask_type, args.n_dense_layers = "sdpa", "causal", 0
    args.moe_impl = "standard"
    model = model_class(args)
    if split:
        parallelize.apply_tp(model, mesh["tp"], True, False)
    if training["recompute"] != "none":
        config = ActivationCheckpoint(MODES[training["recompute"]], selective_ac_option="op")
        apply_ac(model, config, op_sac_save_list=parallelize._op_sac_save_list)
    loss = cross_entropy_loss
    if training.get("compile"):
        loss = compiled(loss)
        for name, layer in model.layers.named_children():
            model.layers.register_module(name, compiled(layer))
    parallelize.apply_fsdp(model, mesh["dp"], torch.bfloat16, torch.float32, pp_enabled=False)

    def forward(tokens):
        return loss(model(tokens), tokens)

    return model, list(model.layers.values()), [model.norm, model.output], forward


def step_context(job):
    return loss_parallel() if job["parallel"].get("tp", 1) > 1 else nullcontext()
