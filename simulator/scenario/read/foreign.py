"""Tells a fine-tuning tool's config from the files that other commands read."""

from collections.abc import Collection

from simulator.errors import refuse_file

_TOOLS = {
    "axolotl": ("base_model", "sequence_len"),
    "LLaMA-Factory": ("finetuning_type", "cutoff_len"),
    "accelerate": ("distributed_type", "compute_environment"),
    "peft": ("peft_type",),
    "the Trainer or TRL": ("model_name_or_path", "per_device_train_batch_size"),
}


def refuse_trainers_config(keys: Collection[object], source: str, expected: str) -> None:
    """Point to `import trainer` if these are the keys of a config that it reads."""
    for tool, marks in _TOOLS.items():
        if found := [key for key in marks if key in keys]:
            cause = f"has {found[0]}, as a config of {tool} does, and is not {expected}"
            raise refuse_file(source, cause, "read it with `clustersim import trainer`")
