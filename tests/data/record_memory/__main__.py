"""Writes framework-memory.jsonl: `python tests/data/record_memory`. Needs no GPU.

It needs torch, transformers, peft, torchao and torchtitan 0.2.2. Given a regular expression, it
writes nothing, and prints the saved tensors, kernels and peaks of the jobs whose names match.
"""

import json
import re
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import cuda_kernels
from step import measure

ATTENTION = ["q", "k", "v", "out"]


def job(framework, preset, gpus=1, tp=1, seq_len=4096, micro=1, adam="fused", **training):
    """A job's name, its scenario, and which implementation of AdamW it steps."""
    words = [framework, preset, f"{gpus}gpu", f"tp{tp}", f"{micro}x{seq_len}", adam]
    for key, value in training.items():
        words.append(f"{key}={'+'.join(value['targets']) if key == 'lora' else value}")
    scenario = {
        "model": {"preset": preset, "layers": 3},
        "cluster": {"preset": "dgx-h100", "gpus": gpus},
        "batch": {"global": micro * gpus // tp, "micro": micro, "seq_len": seq_len},
        "parallel": {"tp": tp, "zero": 3 if gpus > 1 else 0},
        "training": {"framework": framework, "loss": "plain", "recompute": "none"} | training,
    }
    if preset == "deepseek-v3":
        scenario["model"] |= {"dense_layers": 0, "mtp_layers": 0}
    if preset == "gemma2-9b":
        scenario["model"] |= {"full_attention_layers": [1]}
    return " ".join(words), scenario, adam


def transformers_jobs():
    for master in "none", "fp32":

        def one(preset="llama3.1-8b", master=master, **options):
            return job("transformers", preset, master_dtype=master, **options)

        yield one()
        for preset in "mistral-7b-v0.1", "qwen3-32b", "gemma2-9b":
            yield one(preset)
        if master == "none":  # a fake grouped GEMM refuses fp32 weights
            yield one("mixtral-8x7b")
            yield one("qwen3-235b-a22b")
        yield one("gpt2", seq_len=1024, micro=4)
        yield one(attention="unfused")
        yield one(recompute="full")
        yield one(adam="foreach")
        yield one(seq_len=512)
        yield one("mistral-7b-v0.1", micro=4, recompute="full")
        for targets in ATTENTION, ["q", "v"], [*ATTENTION, "mlp"]:
            yield one(lora={"rank": 16, "targets": targets})
        lora = {"rank": 16, "targets": ATTENTION}
        yield one(lora=lora, recompute="full")
        for gpus in 2, 8:
            yield one(gpus=gpus)
            yield one(gpus=gpus, recompute="full")
        yield one(gpus=8, lora=lora, recompute="full")


def torchtitan_jobs():
    def one(preset="llama3.1-8b", gpus=8, **options):
        return job("torchtitan-0.2", preset, gpus, **options)

    for options in {}, {"compile": True}:
        for recompute in "none", "per-op", "full":
            yield one(seq_len=8192, recompute=recompute, **options)
            yield one(gpus=16, tp=8, seq_len=8192, recompute=recompute, **options)
        yield one(tp=2, seq_len=8192, **options)
        yield one("qwen3-32b", **options)
    for preset in "qwen3-235b-a22b", "deepseek-v3":
        yield one(preset)
        yield one(preset, recompute="per-op")
    yield one(gpus=2, seq_len=8192)
    yield one(seq_len=1024)
    yield one(gpus=2, seq_len=1024, adam="foreach")


def record(name, scenario, adam, explain=False):
    stack = import_module(f"with_{scenario['training']['framework'].partition('-')[0]}")
    print(name, file=sys.stderr)
    figures = measure(scenario, stack, adam, explain)
    versions = {library: version(library) for library in stack.LIBRARIES}
    row = {"name": name, "scenario": scenario, "adam": adam, **figures, "versions": versions}
    return json.dumps(row) + "\n"


if __name__ == "__main__":
    cuda_kernels.install()
    jobs = [*transformers_jobs(), *torchtitan_jobs()]
    if len(sys.argv) > 1:
        for entry in jobs:
            if re.search(sys.argv[1], entry[0]):
                print(record(*entry, explain=True), end="", flush=True)
    else:
        path = Path(__file__).parents[1] / "framework-memory.jsonl"
        path.write_text("".join(record(*entry) for entry in jobs))
