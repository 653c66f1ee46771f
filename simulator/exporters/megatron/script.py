"""The bash script that launches a job on Megatron-LM, as of megatron-core 0.21."""

import shlex
from collections.abc import Iterable, Iterator
from math import gcd
from typing import Any

from schedules.build.loads import is_balanced
from schedules.frameworks.registry import beyond_the_framework
from schedules.job import Job
from simulator.errors import Problem
from simulator.exporters.megatron import training
from simulator.exporters.megatron.layout import layout_flags
from simulator.exporters.megatron.model import Flag, expert_flags, is_hybrid, model_flags
from simulator.exporters.megatron.objective import objective
from simulator.exporters.written import Written
from simulator.importers.context import comment_line
from simulator.scenario.resolve.model import config_of
from simulator.scenario.resolve.setup import Setup

_HEADER = """\
#!/bin/bash
# Run this on each node, from the root of a Megatron-LM checkout (megatron-core 0.21).
# It trains on mock data: replace RUN_ARGS with your data, tokenizer and schedule."""
_TO_FILL_IN = "# To train the real model, add these to MODEL_ARGS:"
_RUN: list[Flag] = [
    ("mock-data",),
    ("tokenizer-type", "NullTokenizer"),
    ("no-create-attention-mask-in-dataloader",),
    ("train-iters", 50),
    ("lr", "1e-4"),
    ("eval-iters", 0),
    ("eval-interval", 1000),
    ("log-interval", 1),
    ("log-throughput",),
]


def write(setup: Setup, context: dict[str, Any]) -> Written:
    """The script, with the nearest settings that Megatron accepts."""
    job, model = setup.job, setup.job.model
    refused = {flaw.key for flaw in beyond_the_framework(job, setup.pipeline.name)}
    # The launch pairs passes by interleaving, whichever schedule the scenario has.
    refused |= {"training.overlap.ep"} & {x.key for x in beyond_the_framework(job, "interleaved")}
    has_experts = model.uses("experts")
    carried, lacking = objective(model, config_of(setup.section.model, setup.source))
    balanced: list[Flag] = [("moe-router-force-load-balancing",)]
    balanced *= has_experts and is_balanced(job)
    groups: dict[str, Iterable[Flag]] = {
        "MODEL": model_flags(model, job.seq_len) if model.has_shape else _timed(job),
        "MOE": [*expert_flags(model), *training.dispatch_flags(job)] if has_experts else [],
        "CONFIG": carried,
        "BATCH": _batch(job),
        "PARALLEL": layout_flags(setup, refused),
        "PRECISION": training.precision_flags(job, refused),
        "OPTIMIZER": training.optimizer_flags(job),
        "KERNEL": training.kernel_flags(job, setup.hardware.gpu(setup.gpus[0]).attention, refused),
        "MEMORY": training.memory_flags(job, refused),
        "RUN": [*_RUN, *balanced],
    }
    arrays = {f"{name}_ARGS": flags for name, each in groups.items() if (flags := list(each))}
    entry = "pretrain_hybrid.py" if is_hybrid(model) else "pretrain_gpt.py"
    command = [*_torchrun(setup), entry, *(f'"${{{name}[@]}}"' for name in arrays)]
    parts = [
        f"{_HEADER}\n{comment_line(context).rstrip()}",
        "\n".join(_environment({flag[0] for flags in arrays.values() for flag in flags})),
        *["\n#   ".join([_TO_FILL_IN, *lacking])] * bool(lacking),
        *(_array(name, flags) for name, flags in arrays.items()),
        " \\\n  ".join(command),
    ]
    return Written("\n\n".join(parts) + "\n", list(_unsaid(job)), lacking)


def _timed(job: Job) -> list[Flag]:
    return [("num-layers", job.model.layers)]


def _batch(job: Job) -> Iterator[Flag]:
    if job.seq_len:
        yield "seq-length", job.seq_len
    yield "micro-batch-size", job.micro
    yield "global-batch-size", job.global_batch
    if job.data and job.packing != "padded":
        yield ("dataloader-inter-document-masking",)


def _array(name: str, flags: list[Flag]) -> str:
    lines = [shlex.join([f"--{flag}", *map(str, values)]) for flag, *values in flags]
    return "\n  ".join([f"{name}=(", *lines]) + "\n)"


def _environment(names: set[str]) -> Iterator[str]:
    # With one queue to the GPU, a collective starts before the GEMM that should hide it. FSDP and
    # overlapped all-to-alls need several.
    several = {"use-megatron-fsdp", "overlap-moe-expert-parallel-comm"} & names
    yield f"export CUDA_DEVICE_MAX_CONNECTIONS={32 if several else 1}"
    if "use-transformer-engine-op-fuser" in names:  # or it runs the experts' kernels one by one
        yield "export NVTE_CUTEDSL_FUSED_GROUPED_MLP=1"
    if "cuda-graph-impl" in names:
        yield "export NCCL_GRAPH_REGISTER=0"


def _torchrun(setup: Setup) -> list[str]:
    gpus = setup.job.mesh.size
    per_node = len(setup.hardware.nodes[0])
    per_node = gpus if gpus <= per_node else gcd(gpus, per_node)
    start = f"torchrun --nproc_per_node {per_node} --nnodes {gpus // per_node}"
    if gpus == per_node:
        return [start]
    return [
        f'{start} --node_rank "${{NODE_RANK:-0}}"',
        '--master_addr "${MASTER_ADDR:-localhost}" --master_port "${MASTER_PORT:-29500}"',
    ]


def _unsaid(job: Job) -> Iterator[Problem]:
    if not job.model.has_shape:
        cause = "has times and no shape, so the script lacks the model's flags"
        yield Problem("model.profile", cause, "add them to MODEL_ARGS")
    if job.lora:
        cause = "Megatron-LM has no LoRA, so the script trains all the weights"
        yield Problem(
            "training.lora", cause, "give these flags to ms-swift, with --tuner_type lora"
        )
