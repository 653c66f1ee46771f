"""Writes torchtitan-launches.jsonl.gz. Needs torchtitan 0.5.0 beside this project, and no GPU.

Each random job's exported script is run by bash, with a `torchrun` that only prints its arguments.
torchtitan then loads and checks the recipe, and PyTorch builds the schedule on stub stages.
It also records the defaults, what its own recipes resolve to, and the models that exports build.
"""

import gzip
import hashlib
import importlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from random import Random
from unittest.mock import MagicMock, patch

import torch
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

from simulator.errors import ScenarioError
from simulator.exporters.export import launch_of
from simulator.exporters.torchtitan import MODULE
from simulator.importers.torchtitan.flavors import FLAVORS, OWN_MODULE
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.resolve.setup import prepare

# torchtitan imports these from a PyTorch nightly, for Dist-MoE, which no export uses.
for missing in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(missing, object)

from torchtitan.config.format import format_config  # noqa: E402
from torchtitan.config.loader import ConfigLoader  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed import pipeline_parallel  # noqa: E402
from torchtitan.distributed.parallelism_context import (  # noqa: E402
    DistributedTopology,
    ParallelismContext,
)

JOBS = 60
RECIPES = {
    "llama3": ["llama3_8b", "llama3_70b", "llama3_8b_activation_offload"],
    "qwen3": ["qwen3_14b"],
    "deepseek_v3": ["deepseek_v3_671b"],
}
MODELS = ["llama3.1-8b", "llama3.2-1b", "qwen3-8b", "mistral-7b-v0.1"]
MODELS += ["qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v3", "glm-4.5-air"]
RESIZED = [
    {"preset": "gpt-oss-20b", "experts": 16, "hidden": 1024},
    {"preset": "kimi-k2", "layers": 4, "mtp_layers": 1},
]
NAMED = ["1f1b", "gpipe", "interleaved", "looped-bfs", "zb-h1", "zb-v", "dualpipe-v", "zb-h2"]
TRAINING = [
    [{}, {"loss": "fused"}, {"loss": "plain"}, {"loss": "chunked", "loss_chunks": 4}],
    [{}, {}, {"grad_dtype": "bf16"}, {"master_dtype": "none"}, {"moment_dtype": "bf16"}],
    [
        {},
        {"recompute": "full"},
        {"recompute": "full", "keep": ["attention", "out"]},
        {"recompute": "none"},
    ],
    [
        *[{}] * 8,
        {"lora": {"rank": 16, "targets": ["q", "k", "v", "out"]}},
        {"offload": ["optimizer", "parameters"]},
    ],
]


def random_job(random):
    model, pick = random.choice(MODELS), random.choice
    tp, cp, pp, dp = pick([1, 1, 2]), pick([1, 1, 2]), pick([1, 2, 2]), pick([1, 2, 4])
    parallel = {"tp": tp, "cp": cp, "pp": pp, "zero": pick([0, 2, 3, 3, 3])}
    training = {"framework": "torchtitan", "overlap": {}}
    for choices in TRAINING:
        training |= pick(choices)
    if dp == 4 and parallel["zero"] and pick([0, 1]):
        parallel["shard_group"] = 2 * cp
    if tp > 1:
        parallel["sequence_parallel"] = pick([True, True, False])
        training["overlap"]["tp"] = parallel["sequence_parallel"] and pick([True, False])
    if cp > 1:
        parallel["cp_style"] = pick(["all-gather", "ulysses"])
    if pp > 1:
        parallel |= {"schedule": pick(NAMED), "layer_split": pick(["even", "ends-lighter"])}
    if model in MODELS[4:]:
        parallel["ep"] = pick([1, 2, 2, 4])
        if parallel["ep"] > 1:
            training["dispatcher"] = pick(["all-to-all", "deepep", "hybridep"])
            if parallel.get("schedule") == "dualpipe-v":
                training["overlap"]["ep"] = False
    elif pick([0, 0, 1]):
        training["cuda_graphs"] = []
    micro = pick([1, 2])
    predicts = {"mtp_layers": 1} if model == "deepseek-v3" else {}
    return {
        "model": {"preset": model, "layers": 24 if model == "gpt-oss-20b" else 6, **predicts},
        "cluster": {"preset": "dgx-b200", "gpus": tp * cp * pp * dp},
        "batch": {"global": dp * micro * (4 if pp > 1 else 2), "micro": micro, "seq_len": 2048},
        "parallel": parallel,
        "training": training,
    }


def parameters(model_config):
    with torch.device("meta"):
        return sum(each.numel() for each in model_config.build().parameters())


def pipeline(config):
    """The layers of each stage, and each rank's order where PyTorch lists it."""
    layout = config.parallelism
    pp, name = layout.pipeline_parallel_degree, layout.pipeline_parallel_schedule
    parts = layout.pipeline_parallel_module_fqns_per_model_part
    stages = [
        MagicMock(num_stages=len(parts), group_size=pp, group_rank=0, stage_index=index)
        for index in pipeline_parallel._get_pp_rank_to_stage_indices_mapping(
            0, pp, name, len(parts)
        )
    ]
    kind, count = schedules.get_schedule_class(name), layout.num_pp_microbatches
    if path := layout.pipeline_parallel_schedule_csv:
        schedule = schedules._PipelineScheduleRuntime(stages, count)
        schedule._load_csv(path)
    else:
        is_single = issubclass(kind, schedules.PipelineScheduleSingle)
        schedule = kind(stages[0] if is_single else stages, count)
    orders = [[str(a) for a in schedule.pipeline_order[rank] if a] for rank in range(pp)]
    split = [sum(name.startswith("layers.") for name in part) for part in parts]
    return {"split": split, "orders": orders}


def digest(script):
    return hashlib.sha256(re.sub(r"(?m)^#.*\n", "", script).encode()).hexdigest()


@contextmanager
def launched(script):
    """The config that torchtitan loads from a script's launch, and its number of ranks."""
    stub = 'torchrun() { printf "%s\\n" "$@"; }\n'
    env = os.environ | {"MASTER_ADDR": "first"}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        words = subprocess.check_output(["bash", "-c", stub + script], text=True, env=env).split()
        for name in MODULE, OWN_MODULE:
            sys.modules.pop(name, None)
        with patch.object(sys, "path", [folder, *sys.path]):
            config = ConfigLoader().load(words[words.index("torchtitan.train") + 1 :])
        yield config, int(words[1]) * int(words[3])


def loaded(script):
    with launched(script) as (config, ranks):
        topology = DistributedTopology(ranks)
        context = ParallelismContext.from_config(config.parallelism, topology, dump_folder=".")
        found = {
            "dp": context.dp_replicate * context.dp_shard,
            "tokens": config.training.num_tokens_per_train_step,
            "saved": without_sharding(config.to_dict()),
            "printed": printed(config),
        }
        with suppress(ImportError):  # of DeepEP, which needs a GPU
            parameters(config.model)  # which runs the checks of each module
        return found | (pipeline(config) if context.pp > 1 else {})


def printed(config):
    """What `--print-config` prints, less the parts that are long."""
    table = json.loads(format_config(config))
    dropped = r"sharding_config|dataloader|param_init\.(?!sinks)"
    return {key: value for key, value in table.items() if not re.search(dropped, key)}


def bare_job(model):
    return {
        "model": model,
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 8, "seq_len": 2048},
        "training": {"framework": "torchtitan"},
    }


def without_sharding(value):
    """The saved JSON, less the parts that are long or hold addresses."""
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if k not in ("sharding_config", "dataloader")}
        if kept.get("param_init"):
            kept["param_init"] = dict.fromkeys(kept["param_init"])
        return {key: without_sharding(item) for key, item in kept.items()}
    return list(map(without_sharding, value)) if isinstance(value, list | tuple) else value


def records():
    for family, flavors in FLAVORS.items():
        for flavor in (name for name, each in flavors.items() if each.longest):
            module = importlib.import_module(f"torchtitan.models.{family}")
            model = module.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=64)
            longest = module.MODEL_FLAVORS[flavor][1]
            yield {"model": [family, flavor], "parameters": parameters(model), "longest": longest}
    for family, names in RECIPES.items():
        module = importlib.import_module(f"torchtitan_recipes.models.{family}")
        for name in names:
            yield {"recipe": [module.__name__, name], "printed": printed(getattr(module, name)())}
    with launched(launch_of(prepare(bare_job("llama3.1-8b")), "torchtitan").text) as (config, _):
        # Only the loss, the optimizer and the data have no default that can train.
        needed = {name: getattr(config, name) for name in ("loss", "optim", "dataloader", "model")}
        yield {"defaults": printed(type(config)(**needed))}
    for model in [*presets(), *RESIZED]:
        launch = launch_of(prepare(bare_job(model)), "torchtitan")
        if not launch.unsaid:
            with launched(launch.text) as (config, _):
                count = parameters(config.model)
            yield {"bare": bare_job(model), "sha256": digest(launch.text), "parameters": count}
    random, count = Random(0), 0
    while count < JOBS:
        try:
            text = launch_of(prepare(scenario := random_job(random)), "torchtitan").text
        except ScenarioError:
            continue
        count += 1
        record = {"scenario": scenario, "sha256": digest(text)}
        try:
            record |= loaded(text)
        except (ValueError, NotImplementedError) as error:
            record["refused"] = repr(error)
        yield record


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    text = "".join(json.dumps(record) + "\n" for record in records())
    path = Path(__file__).with_name("torchtitan-launches.jsonl.gz")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))
