"""Writes megatron-defaults.json. Needs megatron-core and torch, and no GPU."""

import json
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path

from megatron.training.arguments import add_megatron_arguments

NAMES = """moe_token_dispatcher_type moe_flex_dispatcher_backend moe_permute_fusion
moe_router_fusion moe_grouped_gemm use_transformer_engine_op_fuser moe_router_topk
moe_aux_loss_coeff moe_router_score_function moe_router_topk_scaling_factor layernorm_epsilon
rotary_base overlap_grad_reduce overlap_param_gather optimizer hidden_dropout normalization"""

parser = add_megatron_arguments(ArgumentParser(allow_abbrev=False))
parsed = vars(parser.parse_args([]))
record = {
    "version": version("megatron-core"),
    "defaults": {name: parsed[name] for name in NAMES.split()},
    "has_fp8_attention": "--fp8-dot-product-attention" in parser.format_usage(),
}
path = Path(__file__).with_name("megatron-defaults.json")
path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
