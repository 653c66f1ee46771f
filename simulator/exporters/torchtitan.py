"""A scenario as a script that writes a recipe for torchtitan 0.4.0, and launches it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from schedules.job import Job
from schedules.models.model import Model
from schedules.pipelines.actions import ScheduleError
from schedules.pipelines.pytorch_csv import to_csv
from schedules.pipelines.registry import orders_of
from simulator.errors import Problem, ScenarioError, refuse
from simulator.exporters.written import Written
from simulator.importers.context import comment_line
from simulator.importers.draft import GAP, leaves
from simulator.importers.torchtitan.flavors import FLAVORS
from simulator.importers.torchtitan.layout import SCHEDULES
from simulator.importers.torchtitan.training import (
    BESIDE_ROUTER,
    DISPATCHERS,
    LORA_TARGETS,
    PER_OP_REGIONS,
    REGIONS,
)
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import validated

MODULE, CSV_FILE = "clustersim_recipe", "clustersim_schedule.csv"
_NAMES = {ours: theirs for theirs, ours in SCHEDULES.items()}
_ATTENTION = "torchtitan.models.common.attention"
# Where each name that a recipe may use comes from.
_MODULES = {
    "torchtitan.components.data": "ConcatThenSplitPackingConfig GrainDataLoader",
    "torchtitan.components.data.text_datasets": "DATASETS",
    "torchtitan.components.loss": "ChunkedLossWrapper CrossEntropyLoss",
    "torchtitan.components.optim": "AdamW Optim OptimizersContainer",
    "torchtitan.config": "DebugConfig TrainingConfig",
    "torchtitan.config.parallelism": "ParallelismConfig",
    "torchtitan.config.transform": "AsyncTensorParallelTransform ContextParallelTransform"
    " LoRATransform MXFP8GroupedLinearConverter MXFP8LinearConverter NVFP4GroupedLinearConverter"
    " NVFP4LinearConverter TokenDispatcherTransform transform_model_config_",
    "torchtitan.distributed.activation_remat": "ActivationRematConfig"
    " DefaultActivationRematConfig FullActivationRematConfig",
    "torchtitan.distributed.context_parallel": "HeadTailCPLoadBalancer",
    _ATTENTION: "FlexInnerAttention MLAAttention SlidingWindowFlexInnerAttention"
    " VarlenInnerAttention",
    f"{_ATTENTION}.cp_attention": "AllGatherKVFlexInnerAttention"
    " AllGatherKVSlidingWindowFlexInnerAttention UlyssesVarlenInnerAttention",
    f"{_ATTENTION}.cp_mla": "AllGatherKVMLAFlexAttention UlyssesMLAAttention",
    "torchtitan.models.common.moe.token_dispatcher": " ".join(DISPATCHERS),
    "torchtitan.trainer": "Trainer",
}


def write(setup: Setup, context: dict[str, Any]) -> Written:
    """The nearest launch. The user's own text stands only in the comment, as JSON."""
    job, unsaid = setup.job, list[Problem]()
    if not job.model.has_shape:
        raise refuse("model.profile", "torchtitan cannot build a model from times", "give a shape")
    family, flavor, layers = _flavor(job.model)
    if flavor == GAP:
        cause = "torchtitan 0.4.0 has no flavor of this shape that is known here"
        fix = f"add one to torchtitan, and put it in place of {GAP} in the recipe"
        unsaid.append(Problem("model", cause, fix))
        context = context | dict(leaves(job.model.keys, "model."))
    elif job.seq_len > (longest := FLAVORS[family][flavor].longest):
        cause = f"torchtitan refuses over {longest} for {family} {flavor}"
        unsaid.append(Problem("batch.seq_len", cause, "raise the limit in its MODEL_FLAVORS"))
    if job.recompute == "per-op":
        cause = "per-op is 0.2.2's: the recipe saves every second GEMM too, but 0.4.0's are fused"
        unsaid.append(Problem("training.recompute", cause, "full with training.keep is exact"))
    if "norm" not in job.fusions and not job.compile:
        cause = "lacks norm, but 0.4.0 always fuses RMSNorm"
        if job.model.norm == "rmsnorm":
            unsaid.append(Problem("training.fusions", cause, "add norm to simulate the launch"))
        context = context | {"training.fusions": sorted(job.fusions & {"rotary"})}
    pipeline, csv = _pipeline(setup) if job.mesh.pp > 1 else ({}, "")
    body = "\n".join(_recipe(job, flavor, layers, pipeline))
    lines = [
        "#!/bin/bash",
        "# For torchtitan 0.4.0. Run it on every node. The tokenizer and data are yours to set.",
        comment_line(context),
        "set -e",
        *([f"cat > {CSV_FILE} <<'CSV'", csv + "CSV"] if csv else []),
        f"cat > {MODULE}.py <<'RECIPE'",
        *_imports(body, family),
        f"\n\n{body}\nRECIPE",
        _torchrun(setup),
    ]
    return Written("\n".join(lines) + "\n", unsaid)


def _flavor(model: Model) -> tuple[str, str, int | None]:
    """The family, its flavor, and how many of its layers to keep if not all."""

    def shape(each: Model) -> dict[str, Any]:
        keys = dict(leaves(each.keys, ""))
        for name in ("dense_layers", "full_attention_layers"):
            keys[name] = [layer for layer in keys.get(name, ()) if layer < model.layers]
        idle = {"layers", "mtp_layers", "routing.skew", "routing.spread"}
        idle |= set() if each.uses("mlp") else {"ffn_hidden"}
        return {key: value for key, value in keys.items() if key not in idle and value}

    wanted, found = shape(model), []
    for family, flavors in FLAVORS.items():
        for name, flavor in flavors.items():
            with suppress(ScenarioError):
                built = resolve_model(validated(schema.Model, dict(flavor.keys)), Source(), [])
                has_mtp = family == "deepseek_v3" or not model.mtp_layers
                if flavor.longest and has_mtp and shape(built) == wanted:
                    found.append((built.layers - model.layers, family, name))
    for spare, family, name in sorted(found):
        if spare >= 0:
            return family, name, model.layers if spare else None
    return (
        "deepseek_v3" if model.uses("mla") else "qwen3" if model.uses("experts") else "llama3",
        GAP,
        None,
    )


def _call(name: str, arguments: dict[str, Any], depth: int) -> str:
    """A call with an argument on each line. The values are Python already, and None is left out."""
    pad = "    " * depth
    lines = [f"{pad}    {key}={value},\n" for key, value in arguments.items() if value is not None]
    return f"{name}(\n{''.join(lines)}{pad})"


def _recipe(job: Job, flavor: str, layers: int | None, pipeline: dict[str, Any]) -> Iterator[str]:
    mesh, is_gathered = job.mesh, job.mesh.cp > 1 and job.cp_style != "ulysses"
    shards = mesh.shards(False) // mesh.cp if job.zero else 1
    shards = shards if shards and mesh.dp % shards == 0 else mesh.dp
    copies = mesh.dp // shards
    parallelism = {
        "data_parallel_replicate_degree": copies,
        "data_parallel_shard_degree": -1 if job.zero and mesh.dp == 1 else shards,
        "fsdp_reshard_after_forward": '"never"' if job.zero in (1, 2) else None,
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
        "flavor": f'"{flavor}"',
        "seq_len": job.seq_len,
        "parallelism": "parallelism",
        "attn_backend": '"flex"' if is_gathered else None,
        "num_mtp_layers": job.model.mtp_layers or None,
        "converters": _converters(job),
    }
    yield "def job() -> Trainer.Config:"
    yield f"    parallelism = {_call('ParallelismConfig', parallelism, 1)}"
    yield f"    model = {_call('build_model_config', model, 1)}"
    if layers:
        yield f"    model.layers = model.layers[:{layers}]"
    regions = ["loss"] * (job.loss != "plain") + ["fused_binary_activation"] * job.compile
    regions += ["rope"] * job.fuses("rotary")
    yield f"    model.local_compile_regions = {json.dumps(regions)}"
    # The config checks itself when it is made, and cp needs its kernels in place by then.
    if transforms := list(_transforms(job)):
        yield "    transforms = ["
        yield from (f"        {each}," for each in transforms)
        yield "    ]"
        yield "    model = transform_model_config_(model, transforms)"
    yield f"    return {_call('Trainer.Config', _trainer(job), 1)}"


def _trainer(job: Job) -> dict[str, Any]:
    tokens, offloads = job.micro * job.seq_len, bool(job.offload - {"activations"})
    training = {
        "max_context_length": job.seq_len,
        "num_tokens_per_microbatch_per_dp_rank": tokens,
        "num_tokens_per_train_step": tokens * job.microbatches * job.mesh.dp,
        "dtype": '"bfloat16"' if job.master_dtype == "none" else None,
        "mixed_precision_param": '"float32"' if job.activation_dtype == "fp32" else None,
        "mixed_precision_reduce": '"float32"' if job.reduce_dtype == "fp32" else '"bfloat16"',
        "enable_cpu_offload": offloads or None,
        "disable_cuda_graphs": "step" not in job.cuda_graphs or job.mesh.ep > 1,
    }
    loss = f"CrossEntropyLoss.Config(global_vocab_size={job.model.vocab})"
    if job.loss in ("chunked", "fused-linear"):
        loss = _call(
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
        "training": _call("TrainingConfig", training, 2),
        "activation_remat": _remat(job),
        "loss": loss,
        "optim": _call("Optim.Config", {"optimizer": optimizer}, 2),
        "debug": 'DebugConfig(distinct_seed_mesh_axes=["pp", "dp_shard"])' if offloads else None,
        "hf_assets_path": '"./assets/hf/tokenizer"',
        "dataloader": _call("GrainDataLoader.Config", data, 2),
    }


def _remat(job: Job) -> str:
    if job.recompute in ("none", "selective"):
        return "None" if job.recompute == "none" else "DefaultActivationRematConfig()"
    kept = [region for region, names in REGIONS.items() if job.keep & set(names)]
    if saved := PER_OP_REGIONS if job.recompute == "per-op" else kept:
        return _call("ActivationRematConfig", {"save_regions": json.dumps(saved)}, 2)
    return "FullActivationRematConfig()"


def _converters(job: Job) -> str | None:
    if job.precision not in ("mxfp8", "nvfp4"):
        return None
    kind = job.precision.upper()
    if not job.model.uses("experts"):
        return f'[{kind}LinearConverter.Config(fqns=["layers."])]'
    fqns = json.dumps(BESIDE_ROUTER)
    return f"[{kind}LinearConverter.Config(fqns={fqns}), {kind}GroupedLinearConverter.Config()]"


def _transforms(job: Job) -> Iterator[str]:
    mesh, keys = job.mesh, job.model.keys
    if mesh.cp > 1:
        is_ulysses = job.cp_style == "ulysses"
        kernels = ["FlexInnerAttention: AllGatherKVFlexInnerAttention"]
        if is_ulysses:
            kernels = ["VarlenInnerAttention: UlyssesVarlenInnerAttention"]
        elif keys.get("sliding_window"):
            kernels += [
                "SlidingWindowFlexInnerAttention: AllGatherKVSlidingWindowFlexInnerAttention"
            ]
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


def _imports(body: str, family: str) -> list[str]:
    words = set(re.findall(r"\w+", body))
    modules = _MODULES | {f"torchtitan.models.{family}": "build_model_config"}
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
