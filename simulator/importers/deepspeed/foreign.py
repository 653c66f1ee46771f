"""Tells a DeepSpeed config from other files that share a key or two with one."""

from simulator.importers.context import KEY
from simulator.importers.deepspeed.json_text import WRONG_FILE_FIX, Config

# A config has one of these, and the sections among them are tables.
_MAIN_KEYS = {"train_batch_size", "train_micro_batch_size_per_gpu", "zero_optimization"}
_MAIN_SECTIONS = {"fp16", "bf16", "bfloat16"}
_SECTIONS = {*_MAIN_SECTIONS, "optimizer", "scheduler"}
# The usual others of DeepSpeed 0.20's top-level keys.
_OTHER_KEYS = {
    *("gradient_accumulation_steps", "gradient_clipping", "gradient_predivide_factor", "amp"),
    *("prescale_gradients", "communication_data_type", "seq_parallel_communication_data_type"),
    *("data_types", "torch_autocast", "activation_checkpointing", "pipeline", "tensor_parallel"),
    *("expert_parallel", "sequence_parallel_size", "compile", "checkpoint", "aio", "elasticity"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "sparse_gradients"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "autotuning"),
    *("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "comms_logger"),
    *("hybrid_engine", "curriculum_learning", "data_efficiency", "compression_training", KEY),
}


def check_is_deepspeeds(config: Config) -> None:
    """Refuse a trainer's arguments, its saved state, and the like."""
    names = {key.partition(".")[0] for key in config.values}
    foreign = sorted(names - _MAIN_KEYS - _SECTIONS - _OTHER_KEYS)
    if names.isdisjoint(_MAIN_KEYS | _MAIN_SECTIONS):
        cause = "has no DeepSpeed keys, such as train_batch_size or zero_optimization"
    elif flat := sorted(_SECTIONS & config.values.keys()):
        cause = f"is not a DeepSpeed config, in which {flat[0]} is a table"
    elif 2 * len(foreign) >= len(names) and "zero_optimization" not in names:
        cause = f"is not a DeepSpeed config: it has keys such as {foreign[0]!r}"
    else:
        return
    raise config.refusal("", cause, WRONG_FILE_FIX)
