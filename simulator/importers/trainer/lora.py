"""A job's LoRA adapters, and how its frozen weights are stored."""

import re
from collections.abc import Callable

from simulator.importers.draft import Draft, Put, missing
from simulator.importers.trainer.arguments import Arguments, is_on

_ALL = ("q", "k", "v", "out", "gate", "up", "down")
_MLP = {"gate", "up", "down"}
# The projections that each of transformers' module names holds.
_MODULES = {
    **dict.fromkeys(("all", "all-linear"), _ALL),
    **{f"{name}_proj": (name,) for name in ("q", "k", "v", *_MLP)},
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn"), ("q", "k", "v")),
    **dict.fromkeys(("q_a_proj", "q_b_proj"), ("q",)),
    **dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), ("k", "v")),
    **dict.fromkeys(("o_proj", "out_proj", "dense"), ("out",)),
    **dict.fromkeys(("gate_up_proj", "fc1", "dense_h_to_4h"), ("gate", "up")),
    **dict.fromkeys(("fc2", "dense_4h_to_h"), ("down",)),
}
_ENDS = ("embed_tokens", "lm_head")


def put_lora(
    draft: Draft, put: Put, args: Arguments, loaded: Callable[[Arguments], str] | None
) -> None:
    """Set `training.lora`, if the job has adapters. `loaded` reads the weights' dtype, if used."""
    kind = args.word("adapter")
    has_adapter = kind not in ("full", "false") and is_on(kind)
    if has_adapter and kind not in ("lora", "qlora", "true", "yes", "on", "1"):
        fix = "only the training of a whole model, or of LoRA, is simulated"
        raise args.refusal("adapter", f"{args.text('adapter')} is not simulated", fix)
    if not has_adapter and not draft.setting("training.lora"):
        args.asked += ["rank", "targets", "all_linear"]
        return

    def base() -> str | None:
        bits = args.count("bits") or (8 if args.on("8bit") else 0)
        if args.on("4bit") or bits == 4 or (kind == "qlora" and not bits):
            return "nf4"
        if bits:
            missing(f"frozen weights of {bits} bits are not modelled; nf4 has 4 and bf16 has 16")
        return ("fp32" if loaded(args) == "fp32" else "bf16") if loaded else None

    put("training.lora.rank", lambda: args.count("rank") or missing("the adapters' rank"))
    put("training.lora.targets", lambda: _targets(draft, args))
    put("training.lora.base", base)


def _modules(target: str) -> list[str]:
    """The modules that a target names. Only the commonest form of pattern is understood."""
    path, _, name = target.rpartition(".")
    if re.search(r"\d", path):
        missing(f"{target[:80]} picks layers by number, and here every layer has adapters")
    if choice := re.fullmatch(r"\(([a-z|]+)\)_proj", name):
        return [f"{each}_proj" for each in choice[1].split("|")]
    return [name]


def _targets(draft: Draft, args: Arguments) -> list[str]:
    names = [name for each in args.words("targets") for name in _modules(each)]
    if args.on("all_linear"):
        names = ["all", *(each for each in names if each in _ENDS)]
    if not names:
        draft.assumed.append("adapters on q and v, as peft has them for most families")
        return ["q", "v"]
    if unknown := [each for each in names if each not in _MODULES and each not in _ENDS]:
        missing(f"the module or pattern {unknown[0][:60]} is not known")
    draft.not_modelled += [f"an adapter on {each}" for each in names if each in _ENDS]
    parts = {part for each in names for part in _MODULES.get(each, ())}
    if parts & _MLP and not parts >= _MLP:
        draft.not_modelled.append("adapters on a part of the MLP; all of it has them here")
    targets = [each for each in _ALL if each in parts - _MLP] + ["mlp"] * bool(parts & _MLP)
    return targets or missing("no projection of the layers has an adapter")
