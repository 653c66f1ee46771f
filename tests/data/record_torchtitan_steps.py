"""Writes torchtitan-steps.jsonl. Needs torchtitan 0.5.0 beside this project, and no GPU.

torchtitan's own engine trains each job's export for three steps on two CPU ranks, on one batch of
random tokens. Only CUDA's kernels are stood in for.
"""

import ctypes
import json
import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from record_torchtitan import digest, launched
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.fsdp import FSDPModule
from torchtitan import training_engine
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.distributed.local_compile import LocalCompileConfig
from torchtitan.models.common.attention import attention
from torchtitan.tools import utils

from simulator.exporters.export import launch_of
from simulator.scenario.resolve.setup import prepare

RECORD = Path(__file__).resolve().with_name("torchtitan-steps.jsonl")
LENGTH, MICRO = 256, 8
SMALL = {"layers": 4, "hidden": 256, "vocab": 4096, "heads": 4, "kv_heads": 2, "head_dim": 64}
DENSE = SMALL | {"preset": "llama3.1-8b", "ffn_hidden": 896}
EXPERTS = {"experts": 8, "top_k": 4, "expert_ffn_hidden": 128}
QWEN = SMALL | EXPERTS | {"preset": "qwen3-30b-a3b"}
MLA = {"q_rank": 64, "kv_rank": 32, "nope_dim": 32, "rope_dim": 16, "v_dim": 32}
KIMI = SMALL | EXPERTS | {"preset": "kimi-k2", "ffn_hidden": 896, "kv_heads": 4, "mla": MLA}
JOBS = {
    "dense": (DENSE, {}, {}),
    "dense, no recomputation": (DENSE, {}, {"recompute": "none"}),
    "dense, full recomputation": (DENSE, {}, {"recompute": "full"}),
    "dense, kept outputs": (DENSE, {}, {"recompute": "full", "keep": ["attention", "out"]}),
    "dense, whole weights": (DENSE, {"zero": 0}, {}),
    "dense, tp": (DENSE | {"qkv_bias": True, "tied_embeddings": True}, {"tp": 2}, {}),
    "dense, Ulysses": (DENSE, {"cp": 2, "cp_style": "ulysses"}, {}),
    "experts": (QWEN, {}, {}),
    "experts, no recomputation": (QWEN, {}, {"recompute": "none"}),
    "experts, ep": (QWEN, {"ep": 2}, {}),
    "experts, ep, no recomputation": (QWEN, {"ep": 2}, {"recompute": "none"}),
    "latent attention, ep": (KIMI, {"ep": 2}, {}),
}
# CUDA multiplies 16-bit matrices into an fp32 one.
KERNELS = torch.library.Library("aten", "IMPL")
WIDE_PRODUCTS = {
    "mm.dtype": lambda a, b, dtype: (a @ b).to(dtype),
    "addmm.dtype": lambda c, a, b, dtype, **_: c.to(dtype) + a @ b,
    "addmm.dtype_out": lambda c, a, b, dtype, out, **_: out.copy_(c).add_(a @ b),
}


class OneKernel(torch.autograd.Function):
    """Saves only its inputs, and its output if asked, as CUDA's fused kernels do."""

    @staticmethod
    def forward(ctx, function, saves_output, *inputs):
        ctx.function, ctx.count, out = function, len(inputs), function(*inputs).contiguous()
        ctx.save_for_backward(*inputs, *[out] * saves_output)
        return out

    @staticmethod
    def backward(ctx, grad):
        inputs = [each.detach().requires_grad_() for each in ctx.saved_tensors[: ctx.count]]
        with torch.enable_grad():
            return None, None, *torch.autograd.grad(ctx.function(*inputs), inputs, grad)


def attend(length, *tensors):
    width = tensors[2].shape[-1]
    q, k, v = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in tensors)
    v = F.pad(v, (0, q.shape[-1] - width))  # a CPU's fused kernel needs heads of one width
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)[..., :width]


def use_the_cpu():
    utils.device_type, utils.device_module = "cpu", MagicMock()
    utils.get_local_device = lambda: torch.device("cpu")
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan") and "device_type" in vars(module):
            module.device_type = "cpu"
    training_engine.build_device_memory_monitor = MagicMock()
    training_engine.maybe_apply_numa_binding = MagicMock()
    training_engine.dist_utils.set_pg_timeouts = MagicMock()
    divide = FSDPModule.set_gradient_divide_factor  # Gloo cannot scale as it sums
    FSDPModule.set_gradient_divide_factor = lambda self, factor: (
        divide(self, factor),
        self.set_force_sum_reduction_for_comms(True),
    )
    for name, product in WIDE_PRODUCTS.items():
        KERNELS.impl(name, product, "CPU")
    rms_norm = F.rms_norm
    F.rms_norm = lambda x, shape, weight, eps: OneKernel.apply(
        lambda x, weight: rms_norm(x, shape, weight, eps), False, x, weight
    )
    attention.varlen_attn = lambda q, k, v, *_, **__: OneKernel.apply(
        partial(attend, LENGTH), True, q, k, v
    )
    # Inductor's choice of what to save, without generating code.
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
    )
    LocalCompileConfig._compile = staticmethod(lambda f, **_: torch.compile(f, backend=backend))


def trained(config, live):
    engine = training_engine.TrainingEngine(
        config,
        model_config=config.model,
        precision=config.precision,
        max_num_documents=config.dataloader.max_num_documents,
        output_dir=".",
    )
    engine.initialize(hf_assets_path=".")
    for layer in engine.model_parts[0].layers.values():
        layer.register_forward_pre_hook(lambda *_: live.append(heap_bytes()))
    tokens, dp = LENGTH * MICRO, config.training.num_tokens_per_train_step // (LENGTH * MICRO)
    words = torch.randint(1000, (tokens + 1,), generator=torch.Generator().manual_seed(0))
    counts = torch.tensor(tokens), torch.tensor([tokens])
    batch = TokenizedTrainingMicrobatch(
        input=words[:-1],
        labels=words[1:],
        positions=torch.arange(tokens) % LENGTH,
        padding_mask=torch.zeros(tokens, dtype=torch.bool),
        loss_token_counts=counts[0],
        routing_token_counts=counts[1],
    )
    for _ in range(3):
        live.clear()
        result = engine.forward_backward(
            microbatch_groups=[[batch]],
            global_loss_token_counts=dp * counts[0],
            global_routing_token_counts=dp * counts[1],
        )
        engine.optim_step()
        yield round(float(result.loss), 4)


class Heap(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def heap_bytes():
    """What glibc has handed out, in its arenas and as mappings."""
    time.sleep(0.05)  # for Gloo's threads to let go of their buffers
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    figures = read().figures
    return figures[4] + figures[7]


def record(rank, store, name):
    model, parallel, training = JOBS[name]
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dp = 2 // parallel.get("tp", 1) // parallel.get("cp", 1)
    scenario = {
        "model": model,
        "cluster": {"preset": "dgx-h100", "gpus": 2},
        "batch": {"global": dp * MICRO, "micro": MICRO, "seq_len": LENGTH},
        "parallel": parallel,
        "training": {"framework": "torchtitan", **training},
    }
    text = launch_of(prepare(scenario), "torchtitan").text
    with launched(text) as (config, _):
        config.debug.seed = 0
        losses = list(trained(config, live := []))
    found = {"name": name, "scenario": scenario, "sha256": digest(text), "losses": losses}
    if not rank:
        with RECORD.open("a") as file:
            print(json.dumps(found | {"layer_saved_bytes": live[2] - live[1]}), file=file)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    use_the_cpu()
    RECORD.write_text("")
    for name in JOBS:  # DTensor remembers meshes, so each job has processes of its own
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"{folder}/store", name
            torch.multiprocessing.start_processes(record, arguments, 2, start_method="fork")
