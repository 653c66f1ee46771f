"""A job as a DeepSpeed config. The model and its kernels are for the training script to set."""

import json
from typing import Any

from schedules.job import Job
from schedules.kernels import BYTES
from simulator.errors import Problem
from simulator.exporters.written import Written
from simulator.importers.context import KEY
from simulator.importers.draft import leaves
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.resolve.spelled_out import resolved_job_keys

# Settings that the training script makes. They are listed, and carried in the context.
_SET_BY_SCRIPT = {
    "parallel": "ep expert_tp sequence_parallel order layer_split mtp_stage",
    "training": "lora attention dropout compile fusions loss loss_chunks capacity_factor dispatcher"
    " dispatch_sync recompute recompute_modules recompute_layers recompute_every keep",
}


def write(setup: Setup, context: dict[str, Any]) -> Written:
    """The file that `--deepspeed_config` names."""
    job, mesh = setup.job, setup.job.mesh
    by_script = _script_keys(setup)
    config = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": job.micro,
        "gradient_accumulation_steps": job.microbatches,
        **_precision(job),
        "optimizer": {"type": "Muon" if job.optimizer == "muon" else "AdamW", "params": {}},
        "zero_optimization": _zero(setup),
        **({"tensor_parallel": {"autotp_size": mesh.tp}} if mesh.tp > 1 else {}),
        **({"sequence_parallel_size": mesh.cp} if mesh.cp > 1 else {}),
        **({"pipeline": {"stages": mesh.pp}} if mesh.pp > 1 else {}),
    }
    if "activations" in job.offload:
        config["activation_checkpointing"] = {"cpu_checkpointing": True}
    length = {"batch.seq_len": job.seq_len} if job.model.has_shape else {}
    config[KEY] = {"model": _model(setup), **length, **context, **by_script}
    unsaid = [
        Problem(key, f"set it to {json.dumps(value)} in the training script")
        for key, value in by_script.items()
    ]
    if mesh.pp > 1:
        unsaid.append(Problem("parallel.pp", "also needs a PipelineModule in the training script"))
    return Written(json.dumps(config, indent=2) + "\n", unsaid)


def _model(setup: Setup) -> Any:
    """The model's keys, or only its preset's name where that gives them all."""
    given = setup.section.model.given()
    is_preset = given.keys() == {"preset"} and given["preset"] in presets()
    return given["preset"] if is_preset else resolved_job_keys(setup)["model"]


def _script_keys(setup: Setup) -> dict[str, Any]:
    own, section = resolved_job_keys(setup), setup.section
    given = {
        name: getattr(section, name).model_dump(
            by_alias=True, exclude_defaults=True, warnings=False
        )
        for name in _SET_BY_SCRIPT
    }
    if setup.job.sequence_parallel:  # which AutoTP does not have
        given["parallel"]["sequence_parallel"] = True
    chosen = {
        name: {k: own[name][k] for k in keys.split() if k in given[name] and k in own[name]}
        for name, keys in _SET_BY_SCRIPT.items()
    }
    return dict(leaves(chosen, ""))


def _precision(job: Job) -> dict[str, Any]:
    dtype = job.activation_dtype
    keys: dict[str, Any] = {}
    if dtype != "fp32":
        keys[dtype] = {"enabled": True}
        if job.master_dtype != "fp32" and job.zero:  # it refuses them at stage 0
            keys[dtype][f"{dtype}_master_weights_and_grads"] = True
            if dtype == "bf16" and job.moment_dtype == "bf16":
                keys[dtype]["bf16_optimizer_states"] = True
    if job.grad_dtype not in (dtype, "fp8"):
        keys["data_types"] = {"grad_accum_dtype": job.grad_dtype}
    if job.reduce_dtype != "fp8":
        keys["seq_parallel_" * (job.mesh.cp > 1) + "communication_data_type"] = job.reduce_dtype
    return keys


def _zero(setup: Setup) -> dict[str, Any]:
    job, group = setup.job, setup.section.parallel.shard_group
    keys: dict[str, Any] = {"stage": job.zero}
    if job.zero:
        keys["overlap_comm"] = "dp" in job.overlap
    if job.bucket_bytes and job.zero < 3:
        keys["reduce_bucket_size"] = max(1, round(job.bucket_bytes / BYTES[job.grad_dtype]))
    if group and job.zero == 3:
        keys["mics_shard_size"] = group
    for name, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if name in job.offload and job.zero:
            keys[key] = {"device": "cpu", "pin_memory": True}
    return keys
