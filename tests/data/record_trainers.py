"""Writes trainers.jsonl: what the Trainer and TRL's SFTTrainer do when they are left alone.

It needs torch, transformers, accelerate, peft and trl, and no GPU. Each trainer takes a real step
with a tiny bf16 checkpoint, which shows its defaults. A three-layer model at full width then takes
a step on fake tensors with those defaults, which gives the peak.
"""

import json
import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl
from trl.kernels import chunked_logprob
from trl.trainer import utils

sys.path.insert(0, str(Path(__file__).with_name("record_memory")))
import cuda_kernels
import with_transformers
from step import measure

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
TINY |= {"num_hidden_layers": 1, "num_key_value_heads": 2}
NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}
SIZES = [("llama3.1-8b", 4096), ("llama3.1-8b", 32768), ("qwen3-4b", 16384)]


def trainer_of(framework, has_lora, folder):
    """A trainer as its quick start makes it, with bf16 on."""
    hf.LlamaForCausalLM(hf.LlamaConfig(**TINY)).bfloat16().save_pretrained(folder)
    data = datasets.Dataset.from_dict({"input_ids": [[3, 4, 5, 6]], "labels": [[3, 4, 5, 6]]})
    keys = {"output_dir": folder, "bf16": True, "use_cpu": True, "max_steps": 1}
    keys |= {"save_strategy": "no", "disable_tqdm": True}
    lora = peft.LoraConfig(task_type="CAUSAL_LM") if has_lora else None
    if framework == "trl":
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 2}, "<eos>"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
        more = {"train_dataset": data, "processing_class": tokenizer, "peft_config": lora}
        return trl.SFTTrainer(folder, trl.SFTConfig(**keys), **more)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(model, lora) if lora else model
    return hf.Trainer(model, hf.TrainingArguments(**keys), train_dataset=data)


def defaults(framework, has_lora):
    """What one real step shows."""
    with TemporaryDirectory() as folder:
        trainer, heads, layers = trainer_of(framework, has_lora, folder), [], []
        model = trainer.model
        model.get_output_embeddings().register_forward_hook(lambda *_: heads.append(1))
        model.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_: layers.append(1))
        trainer.train()
    (trained,) = {NAMES[w.dtype] for w in model.parameters() if w.requires_grad}
    (moments,) = {NAMES[state["exp_avg"].dtype] for state in trainer.optimizer.state.values()}
    mixtral = hf.MixtralForCausalLM(hf.MixtralConfig(**TINY))
    experts = mixtral.model.layers[0].mlp.experts.modules()
    tile = [chunked_logprob.TOKEN_CHUNK_SIZE, utils._CHUNKED_LOGPROB_CHUNK_SIZE]
    return {
        "trained": trained,
        "table": NAMES[model.get_input_embeddings().weight.dtype],
        "moments": moments,
        "fused_adam": bool(trainer.optimizer.defaults["fused"]),
        "recomputes": len(layers) == 2,
        "loss_tile": None if heads else tile,
        "experts_are_linear": any(isinstance(each, torch.nn.Linear) for each in experts),
    }


def build(job, mesh):
    """The Trainer's model, with TRL's loss where the job has tiles."""
    model, layers, (norm, head), forward = with_transformers.build(job, mesh)
    if not job["loss_tile"]:
        return model, layers, [norm, head], forward
    start = torch.nn.Identity()  # it marks where the loss starts, since the head is never called

    def tiled(tokens):
        with torch.autocast("cpu", torch.bfloat16):
            states = start(model.get_decoder()(input_ids=tokens).last_hidden_state).flatten(0, 1)
            operands = states.clone(), head.weight, None, tokens.flatten()  # its mask copies them
            return chunked_logprob.ChunkedLogProbFunction.apply(
                *operands, 1.0, job["loss_tile"][1]
            )[0].sum()

    return model, layers, [norm, start], tiled


def peak_bytes(scenario, found):
    training = scenario["training"] | {"master_dtype": found["trained"]}
    training["recompute"] = "full" if found["recomputes"] else "none"
    if "lora" in training:
        training["lora"] = training["lora"] | {"base": found["table"]}
    job = scenario | {"training": training, "loss_tile": found["loss_tile"]}
    stack = SimpleNamespace(
        mesh_of=with_transformers.mesh_of, build=build, step_context=lambda _: nullcontext()
    )
    # On a GPU these kernels work in place.
    in_place = dict.fromkeys(("_forward_tile", "_backward_tile", "_addmm_fp32"), lambda *_, **__: 0)
    with patch.multiple(chunked_logprob, **in_place):
        return measure(job, stack, "fused" if found["fused_adam"] else "foreach", False)[
            "peak_bytes"
        ]


def rows(observed):
    versions = {name: version(name) for name in ("torch", "transformers", "peft", "trl")}
    for (framework, has_lora), found in observed.items():
        lora = {"lora": {"rank": 8, "targets": ["q", "v"]}} if has_lora else {}
        for preset, seq_len in SIZES:
            scenario = {
                "model": {"preset": preset, "layers": 3},
                "cluster": {"preset": "dgx-h100", "gpus": 1},
                "batch": {"global": 1, "micro": 1, "seq_len": seq_len},
                "parallel": {},
                "training": {"framework": framework, **lora},
            }
            name = f"{framework} {preset} {seq_len}{' lora' * has_lora}"
            figures = {"defaults": found, "peak_bytes": peak_bytes(scenario, found)}
            yield {"name": name, "scenario": scenario, **figures, "versions": versions}


if __name__ == "__main__":
    cases = [(name, has_lora) for name in ("transformers", "trl") for has_lora in (False, True)]
    observed = {case: defaults(*case) for case in cases}
    cuda_kernels.install()
    text = "".join(json.dumps(row) + "\n" for row in rows(observed))
    Path(__file__).with_name("trainers.jsonl").write_text(text)
