"""Choices that can be simulated under any framework, but are advised only under some."""

from schedules.stack import Framework

_MEGATRON = {"megatron", "deepspeed", "hai-llm", "textbook"}  # with its layers, or ones like them
_PYTORCH = {"pytorch", "torchtitan", "transformers"}

# Assumed, and on the safe side: a framework that is left out may have the choice through a plug-in.
_ONLY_UNDER = {
    "ZeRO-1": _MEGATRON | {"pytorch"},
    "ep": _MEGATRON | {"pytorch", "torchtitan", "maxtext"},
    "expert_tp": _MEGATRON | {"pytorch", "torchtitan"},
    "selective": _MEGATRON,
    "per-op": {"pytorch", "torchtitan"},
    "recompute_layers": _MEGATRON,
    "fused-linear": {"pytorch", "transformers", "deepspeed"},
    "optimizer offload": _MEGATRON | {"maxtext"},  # FSDP offloads it only with the weights
    "nf4": {"pytorch", "transformers", "deepspeed", "textbook"},
    "compile": _PYTORCH,
    # accelerate's state.py raises an error for context parallelism without FSDP2
    "cp without FSDP": _MEGATRON | {"pytorch", "torchtitan", "maxtext"},
    "cuda_graphs": {"megatron"},
    "tp overlap": {"megatron", "hai-llm", "textbook"},
    "ep overlap": {"megatron", "hai-llm", "textbook"},
    "all-gather": {"megatron"},
    "deepep": {"megatron", "hai-llm", "torchtitan"},
    "hybridep": {"megatron"},
    "fused loss": {"megatron", "hai-llm"},
    # Megatron has these only in a fork.
    **{name: _PYTORCH | {"hai-llm", "textbook"} for name in ("zb-h1", "zb-h2", "zb-v")},
    "order": {"megatron", "textbook"},
}


def offers(framework: Framework, choice: str) -> bool:
    """Whether a framework's users can be told to make this choice."""
    return choice not in _ONLY_UNDER or framework.name in _ONLY_UNDER[choice]
