"""Writes dpo-memory.jsonl: `python tests/data/record_memory/dpo.py`. Needs trl, and no GPU.

TRL's DPOTrainer computes each loss, on fake tensors. Given a regular expression, it writes nothing,
and prints the peaks of the jobs whose names match.
"""

import json
import re
import sys
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock, patch

import cuda_kernels
import torch
import trl
from step import faking
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import init_device_mesh
from tracker import tensors_in
from trl.kernels import chunked_logprob
from trl.trainer.utils import add_fused_lm_head
from with_transformers import adapted, model_of, shard

LIBRARIES = "torch", "transformers", "peft", "trl"
ALL_LINEAR = {"rank": 16, "targets": ["q", "k", "v", "out", "mlp"]}


def job(preset, layers, seq_len, pairs=1, gpus=1, steps=1, reference=True, **training):
    """A job's name and scenario. It accumulates `steps` microbatches."""
    words = [preset, f"{layers}layers", f"{gpus}gpu", f"{steps}x{pairs}x{seq_len}"]
    words += [key if key == "lora" else f"{key}={value}" for key, value in training.items()]
    return " ".join(words + ["precomputed"] * (not reference)), {
        "model": {"preset": preset, "layers": layers},
        "cluster": {"preset": "dgx-h100", "gpus": gpus},
        "batch": {"global": pairs * gpus * steps, "micro": pairs, "seq_len": seq_len},
        "parallel": {"zero": 3 if gpus > 1 else 0},
        "training": {"framework": "trl", "master_dtype": "fp32", "recompute": "full"} | training,
        "post_training": {"method": "dpo", "reference": reference},
    }


def jobs():
    small, llama, mistral = ("llama3.2-1b", 16), ("llama3.1-8b", 8), ("mistral-7b-v0.1", 8)
    for recompute in "full", "none":
        for shape in (*small, 1024, 4), (*llama, 4096), (*mistral, 512), ("qwen3-32b", 4, 2048):
            yield job(*shape, recompute=recompute)
            yield job(*shape, recompute=recompute, lora=ALL_LINEAR | {"base": "bf16"})
        for shape in (*small, 4096, 2), (*llama, 2048):
            yield job(*shape, recompute=recompute, master_dtype="none")
            yield job(*shape, recompute=recompute, reference=False)
            yield job(*shape, recompute=recompute, steps=2)
        yield job(*llama, 2048, recompute=recompute, lora=ALL_LINEAR | {"base": "fp32"})
        yield job(*llama, 4096, gpus=8, recompute=recompute)
    yield job(*llama, 4096, gpus=8, reference=False)
    yield job(*llama, 4096, gpus=8, lora=ALL_LINEAR | {"base": "bf16"})
    yield job("llama3.1-8b", 32, 1024, 2)
    yield job("llama3.1-8b", 32, 8192, lora={"rank": 8, "targets": ["q", "v"], "base": "bf16"})
    yield job("llama3.1-70b", 6, 2048, gpus=4, steps=2)
    yield job("gemma2-2b", 12, 2048, 2)
    yield job("gemma2-9b", 6, 1024, recompute="none", master_dtype="none")
    yield job("qwen2.5-7b", 8, 3072, recompute="none", lora=ALL_LINEAR | {"base": "bf16"})
    yield job("qwen2.5-7b", 8, 1024, 8, reference=False)
    yield job("mistral-7b-v0.1", 12, 4096, 2, gpus=2)
    yield job("gemma2-27b", 5, 2048, gpus=8, steps=2)
    yield job("llama3.2-1b", 5, 2048, 2, gpus=2, recompute="none")
    yield job("qwen3-8b", 5, 1536, 4, steps=2, lora=ALL_LINEAR | {"base": "bf16"})
    yield job("qwen3-8b", 5, 6144, steps=2, master_dtype="none")
    yield job("gemma2-2b", 5, 1024, 4, recompute="none")
    yield job("mixtral-8x7b", 5, 2048, master_dtype="none")


def trainer_of(scenario, mesh, args):
    """A DPOTrainer with what its constructor makes, which itself needs real data and weights."""
    training, has_reference = scenario["training"], scenario["post_training"]["reference"]
    trainer = object.__new__(trl.DPOTrainer)
    model = model_of(scenario)
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
    trainer.model, trainer.ref_model = adapted(model, training), None
    if has_reference and "lora" not in training:
        trainer.ref_model = model_of(scenario).eval()
        add_fused_lm_head(trainer.ref_model)
    if mesh.size() > 1:
        shard(trainer.model, mesh)
        if trainer.ref_model:
            shard(trainer.ref_model.requires_grad_(False), mesh)
    trainer.model.train()
    accelerator = MagicMock(device="cpu", gather=same, gather_for_metrics=same, unwrap_model=same)
    vars(trainer).update(
        {name: getattr(args, name) for name in ("beta", "ld_alpha", "f_divergence_type")},
        args=args,
        accelerator=accelerator,
        precompute_ref_logps=not has_reference,
        loss_types=args.loss_type,
        loss_weights=[1.0],
        use_weighting=False,
        aux_loss_enabled=False,
        _metrics=defaultdict(lambda: defaultdict(list)),
        _total_train_tokens=0,
        _tp_size=1,
    )
    return trainer


def same(value):
    return value


def autocast_forward(model):
    """accelerate wraps each model's forward in an autocast of its own."""
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)


def as_on_a_gpu(contexts):
    """Triton's kernels allocate nothing. The logged figures need values, which fake ones lack."""
    plain_index = torch.Tensor.__getitem__

    def index(tensor, key):
        return tensor.flatten(0, 1) if is_mask(key) else plain_index(tensor, key)

    def is_mask(key):
        return isinstance(key, torch.Tensor) and key.dtype == torch.bool

    for name in "_forward_tile", "_backward_tile", "_addmm_fp32":
        contexts.enter_context(patch.object(chunked_logprob, name, lambda *_, **__: None))
    for name, stand_in in (
        ("item", lambda _: 1),
        ("__bool__", lambda _: True),
        ("__getitem__", index),
    ):
        contexts.enter_context(patch.object(FakeTensor, name, stand_in, create=True))


def measure(scenario, args, explain):
    """The peak of the second step."""
    batch, gpus = scenario["batch"], scenario["cluster"]["gpus"]
    with ExitStack() as contexts:
        tracker, mesh = faking(contexts, gpus, lambda: init_device_mesh("cpu", (gpus,)))
        as_on_a_gpu(contexts)
        trainer = trainer_of(scenario, mesh, args)
        for model in filter(None, (trainer.model, trainer.ref_model)):
            autocast_forward(model)
            tracker.label(list(model.parameters()), "weights")
        adam = torch.optim.AdamW(
            [w for w in trainer.model.parameters() if w.requires_grad], fused=True
        )
        tokens = torch.zeros(2 * batch["micro"], batch["seq_len"], dtype=torch.long)
        inputs = dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), tokens)
        inputs |= dict.fromkeys(
            ("ref_chosen_logps", "ref_rejected_logps"), torch.zeros(batch["micro"])
        )
        contexts.enter_context(tracker)
        for weight in adam.param_groups[0]["params"]:  # the first step makes the moments
            weight.grad = torch.zeros_like(weight)
        adam.step()
        adam.zero_grad()
        tracker.label(tensors_in(list(adam.state.values())), "moments")
        tracker.start_step()
        for number in range(count := batch["global"] // batch["micro"] // gpus):
            if gpus > 1:  # as the Trainer's `no_sync` does
                trainer.model.set_requires_gradient_sync(number == count - 1)
            tracker.enter("forward", f"microbatch {number}")
            loss = trainer.compute_loss(trainer.model, inputs)
            tracker.enter("backward", f"microbatch {number}")
            loss.backward()
            del loss
        tracker.enter("optimizer", "step")
        adam.step()
    for moment, parts in tracker.peaks.items() if explain else ():
        print(moment, {kind: round(size / 2**20) for kind, size in parts.items()}, file=sys.stderr)
    moment, parts = max(tracker.peaks.items(), key=lambda item: item[1].total())
    return {"peak_bytes": parts.total(), "peak_at": " ".join(moment), "peak_parts": dict(parts)}


def record(name, scenario, args, explain=False):
    print(name, file=sys.stderr)
    versions = {library: version(library) for library in LIBRARIES}
    figures = measure(scenario, args, explain)
    return json.dumps({"name": name, "scenario": scenario, **figures, "versions": versions}) + "\n"


if __name__ == "__main__":
    cuda_kernels.install()
    with TemporaryDirectory() as folder:
        args = trl.DPOConfig(folder, use_cpu=True)
    if len(sys.argv) > 1:
        for entry in jobs():
            if re.search(sys.argv[1], entry[0]):
                print(record(*entry, args, explain=True), end="", flush=True)
    else:
        path = Path(__file__).parents[1] / "dpo-memory.jsonl"
        path.write_text("".join(record(*entry, args) for entry in jobs()))
