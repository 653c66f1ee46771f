"""What a framework's statement calls native, its export can say."""

from random import Random

import pytest

from schedules.frameworks.registry import offers, stack_of
from schedules.frameworks.settings import SETTINGS
from simulator.errors import ScenarioError
from simulator.exporters.export import launch_of
from simulator.exporters.registry import exporter_of
from simulator.scenario.resolve.setup import prepare

STACKS = [("megatron", None), ("torchtitan", None), ("deepspeed", None)]
STACKS += [("transformers", "deepspeed")]
MODELS = [{"preset": name, "layers": 8} for name in ("llama3.1-8b", "qwen3-32b", "qwen3-30b-a3b")]
MODELS += [{"preset": "deepseek-v3", "layers": 8}, {"preset": "gpt-oss-20b"}]
# The values to draw for the keys that do not list theirs.
NUMBERS = {
    **{f"parallel.{axis}": [2, 4] for axis in ("tp", "cp", "pp", "ep", "expert_tp", "shard_group")},
    "parallel.bucket_size": ["64MB"],
    "parallel.prefetch": [0, 2],
    "parallel.order": ["tp-cp-pp-dp", "cp-tp-dp-pp"],
    "parallel.mtp_stage": [0, 1],
    "training.bf16_layers": [1, 6],
    "training.lora": [{"rank": 16, "targets": ["q", "k", "v", "out"]}, {"rank": 8}],
    "training.recompute_layers": [1, 4],
    "training.recompute_every": [2],
    "training.offload_layers": [2],
    "training.capacity_factor": [1.25],
    "training.sync": [{"every": 10}],
}
LISTS = ("fusions", "cuda_graphs", "recompute_modules", "keep", "offload")


def native_job(name, sharding, seed):
    """Changes a plain job one key at a time, and keeps each change that draws no warning."""
    random, stack = Random(seed), stack_of(name, sharding)
    base = {
        "model": MODELS[seed % len(MODELS)],
        "cluster": {"preset": "dgx-b200", "gpus": 16},
        "batch": {"global": 64, "seq_len": 512},
        "training": {"framework": name, "sharding": sharding},
    }
    changes = [
        (key, value)
        for key, setting in SETTINGS.items()
        for value in setting.choices or NUMBERS[key]
        if offers(stack, key, value)
        and value != "auto"
        and (value not in setting.plain or "dtype" in key)
    ]
    keys = {}
    setup = prepare(base, keys)
    for key, value in random.choices(changes, k=40):
        value = [*keys.get(key, []), value] if key.endswith(LISTS) else value
        try:
            changed = prepare(base, keys | {key: value})
        except ScenarioError:
            continue
        if not changed.warnings:
            keys, setup = keys | {key: value}, changed
    return setup, keys


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("name", "sharding"), STACKS)
def test_a_job_without_warnings_exports_with_nothing_unsaid(name, sharding, seed):
    setup, keys = native_job(name, sharding, seed)
    assert len(keys) >= 3 and not setup.warnings
    assert launch_of(setup, exporter_of(setup.job.framework)).unsaid == [], keys


@pytest.mark.parametrize(
    ("training", "parallel", "splits", "style"),
    [
        ({"framework": "megatron"}, {"tp": 2, "cp": 2}, True, "ring"),
        ({"framework": "transformers"}, {"tp": 2}, False, "ring"),
        ({"framework": "pytorch", "sharding": "deepspeed"}, {"tp": 2}, False, "ulysses"),
        ({"framework": "deepspeed"}, {"cp": 2}, False, "ulysses"),
    ],
)
def test_keys_left_out_take_what_the_framework_has(training, parallel, splits, style):
    scenario = {"model": MODELS[0], "cluster": {"preset": "dgx-h100", "gpus": 4}}
    batch = {"global": 4, "seq_len": 1024}
    setup = prepare(scenario | {"batch": batch, "parallel": parallel, "training": training})
    assert (setup.job.sequence_parallel, setup.job.cp_style, setup.warnings) == (splits, style, [])
