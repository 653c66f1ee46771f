"""What launchers around Megatron add: a model by name, LoRA, and data of varying length."""

import re
from collections.abc import Iterator
from contextlib import suppress

from simulator.importers.draft import Draft, Put, missing
from simulator.importers.flags import Flags
from simulator.importers.megatron.dialects import MS_SWIFT, SLIME, Dialect
from simulator.importers.shell.unknowns import Unresolved
from simulator.scenario.huggingface.presets import presets

_TARGETS = {
    "all-linear": "q k v out mlp",
    "linear_qkv": "q k v",
    "linear_proj": "out",
    **{f"{name}_proj": name for name in "qkv"},
    "o_proj": "out",
    **dict.fromkeys(("linear_fc1", "linear_fc2", "gate_proj", "up_proj", "down_proj"), "mlp"),
}
_CHECKPOINTS = ("model", "mcore-model", "hf-checkpoint", "load")


def preset_named(flags: Flags) -> str | None:
    """The preset that has the name of the checkpoint from which a wrapper takes the shape."""
    for name in _CHECKPOINTS:
        folder = "".join(flags.given.get(name, ())[:1]).rstrip("/").rpartition("/")[2].lower()
        plain = re.sub(r"^meta-|(-(instruct|base|chat|it|hf|mcore))+$", "", folder[:100])
        if (plain := plain.replace("llama-", "llama")) in presets():
            return plain
    return None


def put_lora(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the adapters, with ms-swift's defaults, if the launch trains any."""

    def rank() -> int | None:
        usual = "lora" if flags.given.keys() & {"lora-rank", "adapters"} else "full"
        tuner = flags.text("tuner-type", usual)
        if tuner not in ("full", "lora", "lora_llm"):
            missing(f"--tuner_type {tuner[:40]} is not modelled")
        return flags.whole("lora-rank", 8) if tuner != "full" else None

    def targets() -> list[str]:
        names = flags.words("target-modules", 20) or ["all-linear"]
        draft.not_modelled += [f"LoRA on {name}" for name in names if name not in _TARGETS]
        found = [target for name in names for target in _TARGETS.get(name, "").split()]
        return list(dict.fromkeys(found)) or missing("no --target_modules that is modelled")

    put("training.lora.rank", rank)
    if "training.lora.rank" in draft.values:
        put("training.lora.targets", targets)


def wrapper_notes(draft: Draft, flags: Flags, dialect: Dialect, command: list[str]) -> None:
    """Note the work of a launch that is not a plain step on sequences of one length."""
    if dialect is MS_SWIFT:
        flags.asked.append("model")  # which the scenario's model stands for
    with suppress(Unresolved):
        draft.not_modelled += _notes(
            flags, dialect, command, bool(draft.setting("batch.documents"))
        )


def _notes(
    flags: Flags, dialect: Dialect, command: list[str], has_documents: bool
) -> Iterator[str]:
    if "rlhf" in command or (dialect is SLIME and "debug-train-only" not in flags.given):
        yield "rollouts, and the passes of reference or reward models"
    masks = flags.on("dataloader-inter-document-masking", "reset-attention-mask", "packing")
    if has_documents:
        return
    if masks:
        yield "attention within documents, whose lengths batch.documents can give"
    elif dialect in (MS_SWIFT, SLIME):
        yield "samples shorter than batch.seq_len, whose lengths batch.documents can give"
