"""Writes megatron-exports.jsonl.gz: what Megatron makes of the scripts that `export` prints.

    PYTHONPATH=.:tests python tests/data/record_megatron_export.py PYTHON

PYTHON is an interpreter that has megatron-core 0.21 and torch. It needs no GPU. Bash runs each
script, with a `torchrun` that only prints its words. The GPU and Transformer Engine
are stood in for, so the checks that depend on them always pass.
"""

import contextlib
import gzip
import io
import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from unittest.mock import Mock, patch

JOBS = 120
_TORCHRUN = 'torchrun() { printf "%s\\n" "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"; }\n'


def settled(words, gpus):
    """Parse and validate the flags, build the configs, and return some of what follows."""
    from megatron.core.models.hybrid.hybrid_layer_allocation import parse_hybrid_pattern
    from megatron.training import argument_utils as configs
    from megatron.training.arguments import parse_args, validate_args
    from record_megatron import layers_of, parallel_state

    sys.argv = words
    args = parse_args()
    args.world_size = gpus
    args = validate_args(args)
    config = configs.core_transformer_config_from_args(args)
    is_hybrid = words[0] == "pretrain_hybrid.py"
    model = (configs.hybrid_config_from_args if is_hybrid else configs.gpt_config_from_args)(args)
    configs.pretrain_cfg_container_from_args(args, model).validate()
    pp, chunks = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    parallel_state.set_pipeline_model_parallel_world_size(pp)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks)
    if args.hybrid_layer_pattern:
        stages = parse_hybrid_pattern(args.hybrid_layer_pattern).main_pattern.split("|")
        split = list(map(len, stages))
    else:
        each = range(chunks) if chunks else [None]
        split = [layers_of(config, chunk, rank) for chunk in each for rank in range(pp)]
    return {
        "dp": args.data_parallel_size,
        "split": split,
        "fp32_gradients": args.accumulate_allreduce_grads_in_fp32,
        "overlaps_pp": args.overlap_p2p_comm,
    }


def stand_in_for_transformer_engine():
    """Let Megatron find a recent version, with the kernels that its configs look for."""
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils

    def adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad): ...

    sys.modules["transformer_engine.pytorch.optimizers"] = Mock(FusedAdam=adam)
    for module in (rope_utils, moe_utils):
        absent = [k for k, v in vars(module).items() if k.startswith("fused_") and v is None]
        vars(module).update(dict.fromkeys(absent, Mock()))
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and "is_te_min_version" in vars(module):
            module.is_te_min_version = lambda *_, **__: True


def check(rows):
    """Under Megatron's interpreter: add its verdict to each row."""
    from megatron.training import arguments

    # Building the parser takes far longer than all the checks of one launch.
    parser = arguments.add_megatron_arguments(ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser
    stand_in_for_transformer_engine()
    hopper = Mock(major=9, minor=0)
    for row in rows:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"], *words = row.pop("words")
        entry = next(n for n, word in enumerate(words) if word.endswith(".py"))
        try:
            with (
                patch("torch.cuda.get_device_properties", lambda *_: hopper),
                patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                row["megatron"] = settled(words[entry:], int(words[1]) * int(words[3]))
        except (Exception, SystemExit) as error:
            row["refusal"] = f"{type(error).__name__}: {error}"
    return rows


def record(python):
    from megatron_jobs import preset_jobs, random_jobs

    from simulator.exporters.megatron.script import write

    rows = []
    for setup in [*random_jobs(JOBS), *preset_jobs(), *random_jobs(JOBS // 2, runnable=False)]:
        script = write(setup, {}).text
        words = subprocess.check_output(["bash"], input=_TORCHRUN + script, text=True)
        rows.append({"script": script, "words": words.splitlines()})
    checked = subprocess.check_output([python, __file__], input=json.dumps(rows), text=True)
    rows = json.loads(checked.splitlines()[-1])
    for number, row in enumerate(rows):
        if "refusal" in row:
            print(number, row["refusal"])
    text = "".join(json.dumps(row) + "\n" for row in rows)
    path = Path(__file__).with_name("megatron-exports.jsonl.gz")
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    if sys.argv[1:]:
        record(sys.argv[1])
    else:
        print(json.dumps(check(json.load(sys.stdin))))
