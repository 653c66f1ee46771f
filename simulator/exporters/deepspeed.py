"""A job as a DeepSpeed config. The model and its kernels are for the training script to set."""

import json
from typing import Any

from schedules.job import Job
from schedules.kernels import BYTES
from simulator.exporters.written import Written
from simulator.importers.context import KEY
from simulator.importers.draft import leaves
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.resolve.spelled_out import resolved_job_keys

# Settings that the training script makes. They are listed, and carried in the context.
_SET_BY_SCRIPT = {
    "parallel": "expert_tp sequence_parallel order layer_split mtp_stage",
    "training": "lora attention dropout compile fusions loss loss_chunks capacity_factor"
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
        **_optimizer(job),
        "zero_optimization": _zero(job),
        **({"tensor_parallel": {"autotp_size": mesh.tp}} if mesh.tp > 1 else {}),
        **({"sequence_parallel_size": mesh.cp} if mesh.cp > 1 else {}),
        **({"expert_parallel": _experts(job)} if mesh.ep > 1 else {}),
        **({"pipeline": {"stages": mesh.pp}} if mesh.pp > 1 else {}),
    }
    if "activations" in job.offload and not job.framework.borrows:
        config["activation_checkpointing"] = {"cpu_checkpointing": True}
    length = {"batch.seq_len": job.seq_len} if job.model.has_shape else {}
    pair = {"training.framework": job.framework.name, "training.sharding": "deepspeed"}
    context = context | (pair if job.framework.borrows else {})
    config[KEY] = {"model": _model(setup), **length, **context, **by_script}
    in_script = [f"{key}: {json.dumps(value)}" for key, value in by_script.items()]
    in_script += [f"parallel.pp: a PipelineModule of {mesh.pp} stages"] * (mesh.pp > 1)
    return Written(json.dumps(config, indent=2) + "\n", in_script=in_script)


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
    job, more = setup.job, ["optimizer"] * (setup.job.optimizer == "adam8bit")
    if job.framework.borrows:  # whose layers do not use DeepSpeed's checkpointing
        more += ["offload"] * ("activations" in job.offload)
    chosen["training"] |= {name: own["training"][name] for name in more}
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
    if job.grad_dtype not in (dtype, "fp8") and job.zero:  # stage 0 cannot mix them
        keys["data_types"] = {"grad_accum_dtype": job.grad_dtype}
    if job.reduce_dtype != "fp8":
        keys["seq_parallel_" * (job.mesh.cp > 1) + "communication_data_type"] = job.reduce_dtype
    return keys


def _optimizer(job: Job) -> dict[str, Any]:
    if job.optimizer == "adam8bit":  # the script makes it, and ZeRO does not know it
        return {"zero_allow_untested_optimizer": True}
    return {"optimizer": {"type": "Muon" if job.optimizer == "muon" else "AdamW", "params": {}}}


def _experts(job: Job) -> dict[str, Any]:
    name = job.dispatcher
    tokens = job.micro * job.seq_len // job.mesh.cp
    deepep = {"comm_backend": "deepep", "comm_max_tokens_per_rank": tokens}
    return {"enabled": True, "autoep_size": job.mesh.ep, **(deepep if name == "deepep" else {})}


def _zero(job: Job) -> dict[str, Any]:
    keys: dict[str, Any] = {"stage": job.zero}
    if job.zero:
        keys["overlap_comm"] = "dp" in job.overlap
    if job.bucket_bytes and job.zero < 3:
        keys["reduce_bucket_size"] = max(1, round(job.bucket_bytes / BYTES[job.grad_dtype]))
    for name, key in (("optimizer", "offload_optimizer"), ("parameters", "offload_param")):
        if name in job.offload and job.zero:
            keys[key] = {"device": "cpu", "pin_memory": True}
    return keys
