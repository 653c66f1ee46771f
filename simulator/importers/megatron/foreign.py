"""Tells a YAML file of Megatron-LM's flags from another program's config with some like keys."""

from collections.abc import Iterator
from typing import Any

from simulator.errors import refuse_file
from simulator.importers.shell.unknowns import is_flag
from simulator.scenario.read.foreign import refuse_trainers_config

# Keys at the top of each program's config, none of which is a flag of Megatron-LM's or ms-swift's.
_PROGRAMS = {
    "Primus": ("work_group", "modules"),
    "NeMo": ("exp_manager", "trainer"),
    "MaxText": ("base_emb_dim", "ici_fsdp_parallelism", "max_target_length"),
    "GPT-NeoX": ("pipe_parallel_size", "train_micro_batch_size_per_gpu"),
}
# Other programs' names for what Megatron's flags would say.
_OTHER_NAMES = {
    *("gradient_accumulation_steps", "per_device_train_batch_size", "fsdp", "zero_optimization"),
    *("gradient_checkpointing", "activations_checkpoint_granularity", "extends", "defaults"),
    *("precision", "mixed_precision", "dtype", "params_dtype", "_target_"),
}


def refuse_other_programs(document: Any, source: str) -> None:
    """Refuse the config of a program whose keys and defaults are not read."""
    top = {key.replace("-", "_") for key in document} if isinstance(document, dict) else set()
    refuse_trainers_config(top, source, "Megatron-LM's flags")
    for program, keys in _PROGRAMS.items():
        if found := [key for key in keys if key in top]:
            cause = f"has {found[0]}, as a config of {program} does, and is not Megatron-LM's flags"
            raise refuse_file(
                source, cause, "describe the job in a scenario, or give a launch script"
            )


def is_foreign(document: Any) -> bool:
    """Whether a YAML document has keys that are not written as flags, and may be any program's."""
    if not isinstance(document, dict) or "MODEL_ARGS" in document:
        return False
    keys = set(_keys(document))
    if any(map(is_flag, keys)):
        return False
    names = {key.replace("-", "_") for key in keys}
    return bool(names & _OTHER_NAMES) or not {"hidden_size", "num_attention_heads"} <= names


def _keys(table: dict[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield key
        if isinstance(value, dict):
            yield from _keys(value)
        elif isinstance(value, list):
            yield from (item for item in value if isinstance(item, str) and is_flag(item))
