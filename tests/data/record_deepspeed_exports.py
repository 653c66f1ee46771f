"""Writes deepspeed-exports.jsonl. Needs deepspeed and torch beside clustersim, and no GPU."""

import json
import os
import sys
from copy import deepcopy
from pathlib import Path
from unittest.mock import Mock, patch

import deepspeed
import torch
from deepspeed.module_inject.auto_ep_config import validate_autoep_config
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.engine import DeepSpeedEngine

import simulator

sys.path.insert(0, str(Path(__file__).parents[1] / "exporters"))
from deepspeed_jobs import deepspeed_job

SEVERAL_RANKS = ("tensor_parallel", "sequence_parallel_size", "pipeline", "expert_parallel")


def check_dtypes(parsed, pp):
    """The engine's choice of an optimizer wrapper, which raises where it has none."""
    engine = Mock(pipeline_parallelism=pp > 1, _config=parsed)
    engine.fp16_enabled.return_value = parsed.float16_config.enabled
    engine.bfloat16_enabled.return_value = parsed.bfloat16_config.enabled
    engine.zero_optimization.return_value = parsed.zero_enabled
    engine.zero_optimization_stage.return_value = parsed.zero_optimization_stage
    engine.get_data_types = lambda: DeepSpeedEngine.get_data_types(engine)
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    with patch("deepspeed.comm.get_rank", return_value=0):
        DeepSpeedEngine._do_optimizer_sanity_check(engine, optimizer)


def read(config, tp, cp, pp):
    """What DeepSpeed's own parser and checks make of a config."""
    replicas = 8 // (tp * cp * pp)
    mpu = Mock(["get_data_parallel_world_size"], get_data_parallel_world_size=lambda: replicas)
    with patch("deepspeed.comm.get_rank", return_value=0):
        parsed = DeepSpeedConfig(config, mpu)
    zero, experts = parsed.zero_config, parsed.expert_parallel_config
    check_dtypes(parsed, pp)
    validate_autoep_config(experts, 8, pp, tp, cp, zero_stage=int(zero.stage))
    return {
        "microbatches": parsed.gradient_accumulation_steps,
        "micro": parsed.train_micro_batch_size_per_gpu,
        "zero": int(parsed.zero_optimization_stage),
        "bf16": parsed.bfloat16_config.enabled,
        "fp16": parsed.float16_config.enabled,
        "tp": parsed.tensor_parallel_config.autotp_size or 1,
        "ep": experts.autoep_size,
        "offload": ["optimizer"] * bool(zero.offload_optimizer)
        + ["parameters"] * bool(zero.offload_param),
    }


def takes_a_step(config):
    """Whether the engine changes a tiny model's weights, as the only rank of a job on a CPU."""
    micro, steps = config["train_micro_batch_size_per_gpu"], config["gradient_accumulation_steps"]
    alone = {name: deepcopy(value) for name, value in config.items() if name not in SEVERAL_RANKS}
    alone["train_batch_size"] = micro * steps
    alone["optimizer"]["params"]["torch_adam"] = True  # its own Adam needs a compiler
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=alone)[0]
    inputs = torch.ones(micro, 16, dtype=engine.get_data_types()[0])
    losses = []
    for _ in range(2 * steps):
        losses.append(engine(inputs).float().square().mean())
        engine.backward(losses[-1])
        engine.step()
    engine.destroy()
    return losses[-1].item() != losses[0].item()


patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()  # it needs a compiler too
torch.manual_seed(0)
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
os.environ["LOCAL_RANK"] = "0"
with Path(__file__).with_name("deepspeed-exports.jsonl").open("w", encoding="utf-8") as file:
    for seed in range(40):
        job = deepspeed_job(seed)
        config = json.loads(simulator.export(job, to="deepspeed")["text"])
        degrees = [job["parallel"][axis] for axis in ("tp", "cp", "pp")]
        row = {"seed": seed, "release": deepspeed.__version__, "read": read(config, *degrees)}
        # A CPU has no fp16. Muon, and a 16-bit master copy on the host, need compiled kernels.
        training = job["training"]
        is_compiled = "optimizer" in training or (
            training["offload"] and "master_dtype" in training
        )
        if "fp16" not in config and not is_compiled:
            row["stepped"] = takes_a_step(config)
        del config["clustersim"]
        print(json.dumps(row | {"config": config}), file=file)
