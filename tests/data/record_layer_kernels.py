"""Writes layer-kernels.jsonl. Needs torch, transformers and peft, and no GPU.

Each row is a forward and a backward of a short model on fake tensors, as the Trainer runs them
under `bf16=True`. It counts the operators that would launch a kernel, and the bytes that those
other than GEMMs and attention read and write. The vocabulary is tiny, so the layers dominate.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import transformers as hf
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers.initialization import no_init_weights

sys.path.insert(0, str(Path(__file__).with_name("record_memory")))
import cuda_kernels
from with_transformers import PRESETS, convert_parameters

TOKENS, LAYERS = 512, 4
DENSE = ["llama3.2-1b", "qwen2.5-1.5b", "qwen3-0.6b", "gemma2-2b", "gemma3-1b", "phi-4"]
DENSE += ["olmo2-7b", "olmo-7b", "gpt2", "gpt-neox-20b"]
GEMMS = {"mm", "addmm", "bmm", "baddbmm"}
NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "device", "lift_fresh", "scalar_tensor")


def extent_bytes(tensor):
    """A broadcast dimension is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride()) if stride]
    return torch.Size(sizes).numel() * tensor.element_size()


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if op.is_view or name.startswith(NO_KERNEL):
            return result
        inputs, outputs = (
            [extent_bytes(x) for x in tree_leaves(each) if isinstance(x, torch.Tensor)]
            for each in (args, result)
        )
        self.totals["operators"] += 1
        if name in ("index", "embedding", "index_select"):
            inputs = outputs
        elif name.startswith(("zeros", "new_zeros", "ones", "fill", "full")):
            inputs = []
        if name not in GEMMS and "attention" not in name:
            self.totals["elementwise_bytes"] += sum(inputs) + sum(outputs)
        return result


def short(preset):
    config = PRESETS[preset] | {"vocab_size": 256, "pad_token_id": None}
    config["n_layer" if "n_layer" in config else "num_hidden_layers"] = LAYERS
    return {k: v[:LAYERS] if k == "layer_types" else v for k, v in config.items()}


def record(preset, weights="bf16", recompute=False, lora=False, eager=False):
    given = short(preset)
    config = hf.AutoConfig.for_model(**given, use_cache=False)
    config.attn_pdrop = config.resid_pdrop = config.embd_pdrop = 0.0  # GPT-2's
    with FakeTensorMode(allow_non_fake_inputs=True):
        with no_init_weights():
            model = hf.AutoModelForCausalLM.from_config(
                config,
                dtype=torch.float32 if weights == "fp32" else torch.bfloat16,
                attn_implementation="eager" if eager else "unmasked",
            )
        model.tie_weights()
        if recompute:
            model.gradient_checkpointing_enable()
        if lora:
            with patch.object(torch.nn.Module, "_apply", convert_parameters):
                model = peft.get_peft_model(
                    model, peft.LoraConfig(r=16, target_modules="all-linear")
                )
        tokens = torch.zeros(1, TOKENS, dtype=torch.long)
        mask = torch.zeros(1, 1, TOKENS, TOKENS, dtype=model.dtype) if eager else None
        with FlopCounterMode(display=False) as flops, Count() as count:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model.train()(input_ids=tokens, labels=tokens, attention_mask=mask).loss
            loss.backward()
    by_op = flops.get_flop_counts()["Global"].items()
    gemm_flops = sum(n for op, n in by_op if op.__name__ in GEMMS)
    training = {"master_dtype": "fp32" if weights == "fp32" or lora else "none"}
    training |= {"recompute": "full"} if recompute else {}
    training |= {"attention": "unfused"} if eager else {}
    training |= {"lora": {"rank": 16, "targets": ["q", "k", "v", "out", "mlp"]}} if lora else {}
    row = {"preset": preset, "config": given, "seq_len": TOKENS, "training": training}
    return row | count.totals | {"gemm_flops": gemm_flops, "transformers": hf.__version__}


def jobs():
    for preset in DENSE:
        yield {"preset": preset, "recompute": True}
        yield {"preset": preset, "weights": "fp32"}
        yield {"preset": preset, "lora": True, "recompute": True}
    yield {"preset": DENSE[0], "eager": True}


cuda_kernels.install()
torch.pow = cuda_kernels.power
with Path(__file__).with_name("layer-kernels.jsonl").open("w", encoding="utf-8") as file:
    for job in jobs():
        print(json.dumps(record(**job)), file=file)
