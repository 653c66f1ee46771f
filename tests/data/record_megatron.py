"""Writes megatron-arguments.jsonl. Needs megatron-core 0.21 and torch, and no GPU."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from random import Random
from unittest.mock import Mock, patch

from megatron.core import parallel_state
from megatron.core.tokenizers.utils.build_tokenizer import vocab_size_with_padding
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.training.argument_utils import core_transformer_config_from_args
from megatron.training.arguments import parse_args, validate_args

GPUS = 64
COMMON = "--hidden-size 1280 --num-attention-heads 16 --seq-length 128 --micro-batch-size 2"
COMMON += " --max-position-embeddings 256 --vocab-size 5001 --no-rope-fusion"
PIPELINE = "--pipeline-model-parallel-size 4 --num-layers"
CHOICES = [
    [
        "--num-layers 4",
        f"{PIPELINE} 8",
        f"{PIPELINE} 24 --num-layers-per-virtual-pipeline-stage 2",
        f"{PIPELINE} 24 --num-virtual-stages-per-pipeline-rank 2",
        f"{PIPELINE} 15 --account-for-embedding-in-pipeline-split",
        f"{PIPELINE} 15 --account-for-loss-in-pipeline-split"
        " --num-layers-per-virtual-pipeline-stage 2",
        f"{PIPELINE} 14 --account-for-embedding-in-pipeline-split"
        " --account-for-loss-in-pipeline-split --num-layers-per-virtual-pipeline-stage 1",
        f"{PIPELINE} 11 --decoder-first-pipeline-num-layers 2",
        f"{PIPELINE} 18 --decoder-first-pipeline-num-layers 4 --decoder-last-pipeline-num-layers 2"
        " --num-virtual-stages-per-pipeline-rank 2",
        f"{PIPELINE} 14 --pipeline-model-parallel-layout Et*3|(tt|)*5,t|L",
    ],
    ["", "--tensor-model-parallel-size 2", "--tensor-model-parallel-size 4 --sequence-parallel"],
    ["", "", "--context-parallel-size 2", "--sequence-parallel"],
    ["", "--global-batch-size 512"],
    ["", "--swiglu", "--ffn-hidden-size 2048", "--quick-geglu"],
    ["", "--num-query-groups 4", "--group-query-attention --num-query-groups 8"],
    ["", "--kv-channels 32"],
    ["", "--disable-bias-linear", "--disable-bias-linear --add-qkv-bias"],
    ["", "--untie-embeddings-and-output-weights"],
    ["", "--position-embedding-type rope", "--use-rotary-position-embeddings"],
    ["", "--make-vocab-size-divisible-by 16"],
    ["", "--fp16", "--bf16", "--bf16 --grad-reduce-in-bf16"],
    ["", "--no-overlap-p2p-communication"],
    ["", "--recompute-activations", "--recompute-granularity selective"],
    ["", "", "--num-experts 8", "--num-experts 8 --expert-model-parallel-size 2"],
]


def layers_of(config, chunk, rank):
    parallel_state.set_pipeline_model_parallel_rank(rank)
    return get_num_layers_to_build(config, chunk, rank)


def settled(flags):
    """What Megatron makes of the flags, under our names."""
    sys.argv = ["pretrain_gpt.py", *flags.split()]
    args = parse_args()
    args.world_size = GPUS
    args = validate_args(args)
    config = core_transformer_config_from_args(args)
    pp, tp = args.pipeline_model_parallel_size, args.tensor_model_parallel_size
    chunks = args.virtual_pipeline_model_parallel_size
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    parallel_state.set_pipeline_model_parallel_world_size(pp)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks)
    unit = args.make_vocab_size_divisible_by
    keys = {
        "model.ffn_hidden": config.ffn_hidden_size,
        "model.gated_mlp": config.gated_linear_unit,
        "model.kv_heads": config.num_query_groups,
        "model.head_dim": config.kv_channels,
        "model.qkv_bias": config.add_qkv_bias,
        "model.mlp_bias": config.add_bias_linear,
        "model.tied_embeddings": not args.untie_embeddings_and_output_weights,
        "model.rotary": args.position_embedding_type == "rope",
        "model.vocab": vocab_size_with_padding(args.vocab_size, unit, tp, False),
        "batch.global": args.global_batch_size,
        "parallel.virtual_stages": chunks or 1,
        "parallel.layer_split": [
            layers_of(config, chunk, rank)
            for chunk in (range(chunks) if chunks else [None])
            for rank in range(pp)
        ],
        "training.precision": precision,
        "training.grad_dtype": "fp32" if args.accumulate_allreduce_grads_in_fp32 else precision,
        "training.recompute": args.recompute_granularity or "none",
    }
    if tp > 1:
        keys["parallel.sequence_parallel"] = args.sequence_parallel
    if pp > 1:
        keys["training.overlap.pp"] = args.overlap_p2p_comm
    if args.num_experts:
        keys["model.top_k"] = config.moe_router_topk
        keys["model.expert_ffn_hidden"] = config.moe_ffn_hidden_size
        keys["parallel.expert_tp"] = args.expert_tensor_parallel_size
    return keys


def rows():
    for seed in range(80):
        random = Random(seed)
        flags = " ".join(" ".join([COMMON, *map(random.choice, CHOICES)]).split())
        try:
            hopper = patch("torch.cuda.get_device_properties", lambda *_: Mock(major=9, minor=0))
            with hopper, contextlib.redirect_stdout(io.StringIO()):
                yield {"gpus": GPUS, "flags": flags, "keys": settled(flags)}
        except (AssertionError, ValueError) as error:
            print(f"refused: {error}", file=sys.stderr)


if __name__ == "__main__":
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows())
    Path(__file__).with_name("megatron-arguments.jsonl").write_text(text)
