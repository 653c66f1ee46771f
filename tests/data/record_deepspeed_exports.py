"""Writes deepspeed-exports.jsonl. Needs deepspeed and torch beside clustersim, and no GPU."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import deepspeed
from deepspeed.runtime.config import DeepSpeedConfig

import simulator

sys.path.insert(0, str(Path(__file__).parents[1] / "exporters"))
from deepspeed_jobs import deepspeed_job


def read(config, replicas):
    """What DeepSpeed's own parser and checks make of a config."""
    mpu = Mock(["get_data_parallel_world_size"], get_data_parallel_world_size=lambda: replicas)
    with patch("deepspeed.comm.get_rank", return_value=0):
        parsed = DeepSpeedConfig(config, mpu)
    zero = parsed.zero_config
    return {
        "microbatches": parsed.gradient_accumulation_steps,
        "micro": parsed.train_micro_batch_size_per_gpu,
        "zero": int(parsed.zero_optimization_stage),
        "bf16": parsed.bfloat16_config.enabled,
        "fp16": parsed.float16_config.enabled,
        "tp": parsed.tensor_parallel_config.autotp_size or 1,
        "offload": ["optimizer"] * bool(zero.offload_optimizer)
        + ["parameters"] * bool(zero.offload_param),
    }


with Path(__file__).with_name("deepspeed-exports.jsonl").open("w", encoding="utf-8") as file:
    for seed in range(40):
        job = deepspeed_job(seed)
        config = json.loads(simulator.export(job, to="deepspeed")["text"])
        replicas = 8 // (job["parallel"]["tp"] * job["parallel"]["cp"] * job["parallel"]["pp"])
        row = {"seed": seed, "release": deepspeed.__version__, "read": read(config, replicas)}
        del config["clustersim"]
        print(json.dumps(row | {"config": config}), file=file)
