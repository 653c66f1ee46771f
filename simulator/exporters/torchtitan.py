"""A scenario as a script that writes a recipe for torchtitan 0.5.0, and launches it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from schedules.job import Job
from schedules.pipelines.actions import ScheduleError
from schedules.pipelines.pytorch_csv import to_csv
from schedules.pipelines.registry import orders_of
from simulator.errors import Problem, refuse
from simulator.exporters.torchtitan_model import Built, built_by_torchtitan, call
from simulator.exporters.written import Written
from simulator.importers.context import comment_line
from simulator.importers.draft import leaves
from simulator.importers.torchtitan.flavors import OWN_MODULE
from simulator.importers.torchtitan.layout import SCHEDULES
from simulator.importers.torchtitan.training import (
    BESIDE_ROUTER,
    DISPATCHERS,
    LORA_TARGETS,
    REGIONS,
)
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.fields import GAP

MODULE, CSV_FILE = "clustersim_recipe", "clustersim_schedule.csv"
_NAMES = {ours: theirs for theirs, ours in SCHEDULES.items()}
_ATTENTION = "torchtitan.models.common.attention"
# Where each name that a recipe may use comes from.
_MODULES = {
    "torchtitan.components.data": "ConcatThenSplitPackingConfig GrainDataLoader",
    "torchtitan.components.data.text_datasets": "DATASETS",
    "torchtitan.components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "torchtitan.components.optim": "AdamW Optim OptimizersContainer",
    "torchtitan.config": "DebugConfig PrecisionConfig TrainingConfig",
    "torchtitan.config.parallelism": "ParallelismConfig",
    "torchtitan.config.transform": "AsyncTensorParallelTransform ContextParallelTransform"
    " LoRATransform MXFP8GroupedLinearTransform MXFP8LinearTransform NVFP4GroupedLinearTransform"
    " NVFP4LinearTransform TokenDispatcherTransform transform_model_config_",
    "torchtitan.distributed.activation_remat": "ActivationRematConfig"
    " DefaultActivationRematConfig FullActivationRematConfig",
    "torchtitan.distributed.context_parallel": "HeadTailCPLoadBalancer",
    _ATTENTION: "FlexInnerAttention MLAAttention SlidingWindowFlexInnerAttention"
    " SlidingWindowVarlenInnerAttention VarlenInnerAttention",
    f"{_ATTENTION}.cp_attention": "AllGatherKVFlexInnerAttention"
    " AllGatherKVSlidingWindowFlexInnerAttention AllGatherKVSlidingWindowVarlenInnerAttention"
    " AllGatherKVVarlenInnerAttention UlyssesSlidingWindowVarlenInnerAttention"
    " UlyssesVarlenInnerAttention",
    f"{_ATTENTION}.cp_mla": "AllGatherKVMLAFlexAttention UlyssesMLAAttention",
    "torchtitan.models.common.moe.token_dispatcher": " ".join(DISPATCHERS),
    "torchtitan.trainer": "Trainer",
}


def write(setup: Setup, context: dict[str, Any]) -> Written:
    """The nearest launch. The user's own text stands only in the comment, as JSON."""
    job, unsaid = setup.job, list[Problem]()
    if not job.model.has_shape:
        raise refuse("model.profile", "torchtitan cannot build a model from times", "give a shape")
    if not (built := built_by_torchtitan(job.model, job.seq_len)):
        cause = "is not like Llama, Qwen, Mixtral, DeepSeek-V3 or gpt-oss, which we can write out"
        fix = f"add it to torchtitan, and put its flavor in place of {GAP} in the recipe"
        unsaid.append(Problem("model", cause, fix))
        built = Built("qwen3", GAP)
    if built.module or built.flavor == GAP:
        context = context | dict(leaves(job.model.keys, "model."))
    pipeline, csv = _pipeline(setup) if job.mesh.pp > 1 else ({}, "")
    body = "\n".join(_recipe(job, built, pipeline))
    lines = [
        "#!/bin/bash",
        "# For torchtitan 0.5.0. Run it on every node. The tokenizer and data are yours to set.",
        comment_line(context),
        "set -e",
        *([f"cat > {CSV_FILE} <<'CSV'", csv + "CSV"] if csv else []),
        *([f"cat > {OWN_MODULE}.py <<'MODEL'", built.module + "MODEL"] if built.module else []),
        f"cat > {MODULE}.py <<'RECIPE'",
        *_imports(body, OWN_MODULE if built.module else f"torchtitan.models.{built.family}"),
        f"\n\n{body}\nRECIPE",
        _torchrun(setup),
    ]
    borrowed = (
        f"in {OWN_MODULE}.py, the RoPE base, norm epsilon and any router's function, scale and"
        f" balancing loss, which are those of {built.family} {built.flavor}"
    )
    return Written("\n".join(lines) + "\n", unsaid, [borrowed] * bool(built.module))


def _backend(job: Job) -> str:
    """Only FlexAttention gathers latent keys, or trains attention sinks without FA4."""
    is_gathered = job.mesh.cp > 1 and job.cp_style != "ulysses"
    is_flex = job.model.keys.get("attention_sinks") or (is_gathered and job.model.uses("mla"))
    return "Flex" if is_flex else "Varlen"


def _recipe(job: Job, built: Built, pipeline: dict[str, Any]) -> Iterator[str]:
    mesh, is_gathered = job.mesh, job.mesh.cp > 1 and job.cp_style != "ulysses"
    shards = max(1, mesh.shards(False) // mesh.cp)
    shards = shards if mesh.dp % shards == 0 else mesh.dp
    copies = mesh.dp // shards
    parallelism = {
        "data_parallel_replicate_degree": copies,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": '"never"' if job.zero in (1, 2) else None,
        "fsdp_enable_cpu_offloading": _offloads(job) or None,
        "tensor_parallel_degree": mesh.tp,
        "enable_sequence_parallel": job.sequence_parallel if mesh.tp > 1 else None,
        "context_parallel_degree": mesh.cp,
        "context_parallel_load_balancer": "HeadTailCPLoadBalancer.Config()"
        if is_gathered
        else None,
        "expert_parallel_degree": mesh.ep,
        "pipeline_parallel_degree": mesh.pp,
        **pipeline,
    }
    model = {
        "flavor": None if built.module else f'"{built.flavor}"',
        "seq_len": job.seq_len,
        "parallelism": "parallelism",
        "attn_backend": '"flex"' if _backend(job) == "Flex" else None,
        "num_mtp_layers": job.model.mtp_layers or None,
    }
    yield "def job() -> Trainer.Config:"
    yield f"    parallelism = {call('ParallelismConfig', parallelism, 1)}"
    yield f"    model = {call('build_model_config', model, 1)}"
    if built.layers:
        yield f"    model.layers = model.layers[:{built.layers}]"
    if job.loss == "plain":
        yield '    model.local_compile.regions = ["fused_binary_activation", "rope"]'
    # The config checks itself when it is made, and cp needs its kernels in place by then.
    if transforms := list(_transforms(job)):
        yield "    transforms = ["
        yield from (f"        {each}," for each in transforms)
        yield "    ]"
        yield "    model = transform_model_config_(model, transforms)"
    yield f"    return {call('Trainer.Config', _trainer(job), 1)}"


def _offloads(job: Job) -> bool:
    return bool(job.offload - {"activations"})


def _trainer(job: Job) -> dict[str, Any]:
    tokens, offloads = job.micro * job.seq_len, _offloads(job)
    training = {
        "num_tokens_per_microbatch_per_dp_rank": tokens,
        "num_tokens_per_train_step": tokens * job.microbatches * job.mesh.dp,
        "disable_accelerator_graphs": "step" not in job.cuda_graphs or job.mesh.ep > 1,
    }
    precision = {
        "dtype": '"bfloat16"' if job.master_dtype == "none" else None,
        "param_dtype": '"float32"' if job.activation_dtype == "fp32" else None,
        "reduce_dtype": '"float32"' if job.reduce_dtype == "fp32" else '"bfloat16"',
    }
    loss = f"CrossEntropyLoss.Config(global_vocab_size={job.model.vocab})"
    if job.loss in ("chunked", "fused-linear"):
        loss = call(
            "ChunkedLossWrapper.Config", {"num_chunks": job.loss_chunks, "loss_fn": loss}, 2
        )
    moments = ', moment_dtype="bfloat16"' * (job.moment_dtype != "fp32")
    optimizer = f'OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*"{moments})])'
    data = {
        "dataset": 'ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])',
        "max_num_documents": max(16, -(-tokens // 512)),  # torchtitan's own estimate for C4
        "num_mtp_layers": job.model.mtp_layers or None,
    }
    return {
        "model": "model",
        "parallelism": "parallelism",
        "training": call("TrainingConfig", training, 2),
        "precision": call("PrecisionConfig", precision, 2),
        "activation_remat": _remat(job),
        "loss": loss,
        "optim": call("Optim.Config", {"optimizer": optimizer}, 2),
        "debug": 'DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"])' if offloads else None,
        "hf_assets_path": '"./assets/hf/tokenizer"',
        "dataloader": call("GrainDataLoader.Config", data, 2),
    }


def _remat(job: Job) -> str:
    if job.recompute != "full":
        return "None" if job.recompute == "none" else "DefaultActivationRematConfig()"
    if saved := [region for region, names in REGIONS.items() if job.keep & set(names)]:
        return call("ActivationRematConfig", {"save_regions": json.dumps(saved)}, 2)
    return "FullActivationRematConfig()"


def _transforms(job: Job) -> Iterator[str]:
    mesh, keys = job.mesh, job.model.keys
    if mesh.cp > 1:
        is_ulysses = job.cp_style == "ulysses" and _backend(job) == "Varlen"
        masks = ["", "SlidingWindow"] if keys.get("sliding_window") else [""]
        plain = [f"{mask}{_backend(job)}InnerAttention" for mask in masks]
        kernels = [f"{each}: {'Ulysses' if is_ulysses else 'AllGatherKV'}{each}" for each in plain]
        if job.model.uses("mla"):
            mla = "UlyssesMLAAttention" if is_ulysses else "AllGatherKVMLAFlexAttention"
            kernels = [f"MLAAttention: {mla}"]
        yield f"ContextParallelTransform(inner_attention_map={{{', '.join(kernels)}}})"
    if job.sequence_parallel and "tp" in job.overlap:
        arguments = "enable_sequence_parallel=True, disable_inplace_wgrad_accum=True"
        yield f"AsyncTensorParallelTransform({arguments})"
    if mesh.ep > 1:
        ours = job.dispatcher
        if ours in ("deepep", "hybridep"):
            theirs = next(name for name, each in DISPATCHERS.items() if each == ours)
            tokens = f"num_max_tokens_per_rank={job.context.own_tokens}"
            yield f"TokenDispatcherTransform(dispatcher={theirs}, {tokens})"
    if job.precision in ("mxfp8", "nvfp4"):
        kind, has_experts = job.precision.upper(), job.model.uses("experts")
        fqns = BESIDE_ROUTER if has_experts else ["layers."]
        yield f"{kind}LinearTransform(fqns={json.dumps(fqns)})"
        yield from [f"{kind}GroupedLinearTransform()"] * has_experts
    if job.lora:
        names = [name for name, ours in LORA_TARGETS.items() if job.lora.targets & set(ours)]
        yield f"LoRATransform(rank={job.lora.rank}, target_modules={json.dumps(names)})"


def _pipeline(setup: Setup) -> tuple[dict[str, Any], str]:
    """The pipeline's settings, and the CSV of an order that PyTorch would not generate itself."""
    job, (name, chunks, orders, split) = setup.job, setup.pipeline[:4]
    pp, csv, is_named = job.mesh.pp, "", False
    with suppress(ScheduleError):
        is_named = name in _NAMES and orders == orders_of(
            name, pp, job.microbatches, chunks, "pytorch"
        )
    if not is_named:
        # With a CSV, the schedule's name only places the stages: in a loop, or in a V.
        held = [sorted({a.stage for step in order for a in step.actions}) for order in orders]
        is_loop = held == [list(range(rank, len(split), pp)) for rank in range(pp)]
        is_v = held == [[rank, 2 * pp - 1 - rank] for rank in range(pp)]
        csv = to_csv(orders) if is_loop or is_v else ""
        name = "zb-v" if is_v else "interleaved" if len(split) > pp else "1f1b"
    bounds = pairwise(accumulate(split, initial=0))
    parts = [[f"layers.{layer}" for layer in range(*each)] for each in bounds]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    listed = "".join(f"            {json.dumps(part)},\n" for part in parts)
    settings = {
        "num_pp_microbatches": job.microbatches,
        "pipeline_parallel_schedule": f'"{_NAMES[name]}"',
        "pipeline_parallel_schedule_csv": f'"{CSV_FILE}"' if csv else None,
        "pipeline_parallel_module_fqns_per_model_part": f"[\n{listed}        ]",
    }
    return settings, csv


def _imports(body: str, model_module: str) -> list[str]:
    words = set(re.findall(r"\w+", body))
    modules = _MODULES | {model_module: "build_model_config"}
    used = {module: [n for n in names.split() if n in words] for module, names in modules.items()}
    return [
        f"from {module} import {', '.join(used[module])}" for module in sorted(used) if used[module]
    ]


def _torchrun(setup: Setup) -> str:
    gpus = setup.job.mesh.size
    per_node = max(n for n in range(1, len(setup.hardware.nodes[0]) + 1) if gpus % n == 0)
    meeting = '--rdzv_backend c10d --rdzv_endpoint "${MASTER_ADDR:?name the first node}:29500"'
    return (
        f"torchrun --nnodes {gpus // per_node} --nproc_per_node {per_node}"
        f" {meeting if gpus > per_node else '--standalone'} \\\n"
        f"  -m torchtitan.train --module {MODULE} --config job"
    )
