"""Builds a job's model with transformers and peft, and runs it as the Trainer does."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import transformers as hf
from cuda_kernels import power
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.initialization import no_init_weights
from transformers.integrations.sdpa_attention import sdpa_attention_forward

LIBRARIES = "torch", "transformers", "peft"
PRESETS = json.loads(
    (Path(__file__).parents[3] / "simulator/scenario/huggingface/presets.json").read_text()
)
TARGETS = {"q": ["q_proj"], "k": ["k_proj"], "v": ["v_proj"], "out": ["o_proj"]}
TARGETS["mlp"] = ["gate_proj", "up_proj", "down_proj"]


def flash(module, q, k, v, mask, softcap=None, **options):
    """FlashAttention applies windows and soft caps in the kernel, so it has no mask."""
    return sdpa_attention_forward(module, q, k, v, None, **options)


hf.AttentionInterface.register("unmasked", flash)


def mesh_of(job):
    return init_device_mesh("cpu", (job["cluster"]["gpus"],))


def model_of(job):
    training = job["training"]
    mixed = training["master_dtype"] == "fp32"
    base = training["lora"].get("base") if "lora" in training else "fp32"
    config = hf.AutoConfig.for_model(**PRESETS[job["model"]["preset"]])
    config.num_hidden_layers, config.use_cache = job["model"]["layers"], False
    config.attn_pdrop = config.resid_pdrop = config.embd_pdrop = 0.0  # GPT-2's
    with no_init_weights():
        model = hf.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32 if mixed and base == "fp32" else torch.bfloat16,
            attn_implementation="eager" if training.get("attention") == "unfused" else "unmasked",
        )
    model.tie_weights()
    if training["recompute"] == "full":
        model.gradient_checkpointing_enable()
    return model


def parts_of(model):
    """The embedding, the layers, and the last norm with the head."""
    model = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    body = model.base_model
    layers, norm = (body.h, body.ln_f) if hasattr(body, "h") else (body.layers, body.norm)
    return model.get_input_embeddings(), list(layers), [norm, model.lm_head]


def adapted(model, training):
    if not (lora := training.get("lora")):
        return model
    names = [name for target in lora["targets"] for name in TARGETS[target]]
    # Module.to cannot swap fake parameters, so it is told to replace them.
    with patch.object(torch.nn.Module, "_apply", convert_parameters):
        return peft.get_peft_model(model, peft.LoraConfig(r=lora["rank"], target_modules=names))


def shard(model, mesh):
    embedding, layers, head = parts_of(model)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    is_tied = embedding.weight is head[1].weight  # the root then holds both ends
    for module in layers if is_tied else [*layers, embedding]:  # as accelerate wraps them
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    if not is_tied:
        fully_shard(head, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def build(job, mesh):
    """The model, its layers, its last norm and head, and a function from tokens to the loss."""
    training = job["training"]
    mixed, lora = training["master_dtype"] == "fp32", training.get("lora")
    model = adapted(model_of(job), training)
    if job["parallel"].get("zero") == 3:
        shard(model, mesh)
    model.train()

    def forward(tokens):
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=mixed or not lora)
        with autocast, patch.object(torch, "pow", power):
            return model(input_ids=tokens, labels=tokens).loss

    return model, *parts_of(model)[1:], forward


def convert_parameters(module, convert, recurse=True):
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            new = torch.nn.Parameter(convert(weight.detach()), weight.requires_grad)
            part._parameters[name] = new
    return module


def step_context(job):
    return nullcontext()
