"""The `training` keys of a fine-tuning job: its precision, adapters, kernels and optimizer."""

from simulator.importers.deepspeed.json_text import Config
from simulator.importers.draft import Draft, Put, missing
from simulator.importers.trainer.arguments import Arguments, is_on
from simulator.importers.trainer.layout import uses_fsdp
from simulator.importers.trainer.lora import put_lora
from simulator.scenario.schema import fields

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# PyTorch's sdpa takes the GPU's best kernel, which is a scenario's default.
_ATTENTION = {
    **dict.fromkeys(("", "auto", "sdpa")),
    **dict.fromkeys(("eager", "disabled"), "unfused"),
    **dict.fromkeys(("flash_attention_2", "fa2", "kernels-community/flash-attn2"), "flash2"),
    **dict.fromkeys(("flash_attention_3", "fa3", "kernels-community/flash-attn3"), "flash3"),
    "kernels-community/vllm-flash-attn3": "flash3",
}
_UNFUSED_ADAMS = ("adamw_torch", "adamw_hf", "paged_adamw_32bit")
_OPTIMIZERS = {
    **dict.fromkeys(("", "adamw_torch_fused", "adamw_apex_fused", *_UNFUSED_ADAMS)),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"), "adam8bit"),
    **{"adamw_torch_8bit": "adam8bit", "sgd": "sgd", "muon": "muon"},
}
_KNOWN_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin")


def put_training(draft: Draft, put: Put, args: Arguments, engine: Config | None) -> None:
    """Set all that the trainer's own arguments say of `training`."""
    first = args.files[0].tool
    framework = (
        draft.get("post_training.method") and first.post_training_framework
    ) or first.framework
    draft.put("training.framework", lambda: framework, f"from {first.title}'s config")
    draft.put("training.sharding", lambda: "deepspeed" if engine else None)
    put("training.precision", lambda: _precision(args, engine))
    put("training.fp8_gather", lambda: (args.on("fp8_gather") and args.on("fp8")) or None)
    put_lora(draft, put, args, None if engine else _loaded)
    if not engine:
        put("training.master_dtype", lambda: _master_dtype(draft, args))
    args.asked += ["dtype", "pure_bf16"]
    if not (engine and "optimizer.type" in engine.values):  # which would replace the trainer's
        put("training.optimizer", lambda: _optimizer(draft, args))
    put("training.attention", lambda: _attention(draft, args))
    put(
        "training.compile",
        lambda: args.on("compile", "auto") or is_on(args.raw("compiler")) or None,
    )
    _put_fusions(draft, put, args)
    _put_recomputation(draft, put, args)


def _loaded(args: Arguments) -> str:
    """The dtype in which the weights are loaded. `auto` is the checkpoint's, of 16 bits."""
    return args.read("dtype", lambda name: fields.choose(name, ("auto",), _DTYPES), "auto")


def _precision(args: Arguments, engine: Config | None) -> str:
    half, launched = args.on("fp16"), args.word("mixed_precision")
    brain = args.on("bf16", "auto", "full")
    tf32 = args.on("tf32", "auto")
    if half and args.given("bf16") and brain and args.word("bf16") != "auto":
        raise args.refusal("fp16", "is true, and so is bf16", "keep one of them")
    if args.on("fp8") or launched == "fp8":
        return "fp8"
    if half or brain or args.on("pure_bf16"):
        return "fp16" if half else "bf16"
    if launched in ("bf16", "fp16"):
        return launched
    for name in ("bf16", "fp16"):
        if engine and not engine.is_auto(f"{name}.enabled") and engine.on(f"{name}.enabled"):
            return name
    if _loaded(args) == "auto":
        missing("neither bf16 nor fp16 is on, so it is the dtype in which the model is loaded")
    return "tf32" if tf32 and _loaded(args) == "fp32" else _loaded(args)


def _master_dtype(draft: Draft, args: Arguments) -> str | None:
    """The optimizer updates the weights as loaded, unless FSDP or the tool makes them fp32."""
    if draft.values.get("training.lora.rank") or draft.get("training.precision") != "bf16":
        return None
    is_upcast = args.raw("pure_bf16") is not None and not args.on("pure_bf16")
    if is_upcast or _loaded(args) == "fp32":
        return "fp32"
    return None if uses_fsdp(args) or not args.has_trainer else "none"


def _optimizer(draft: Draft, args: Arguments) -> str | None:
    name = "muon" if args.on("muon") else args.word("optimizer")
    if any(is_on(file.values[key]) for file, key in args.places("other_optimizer")):
        args.asked.append("other_optimizer")
        missing(f"the optimizer of {args.cite(['other_optimizer'])} is not modelled")
    if name not in _OPTIMIZERS:
        missing(f"{args.quote('optimizer')} is not modelled")
    if name in _UNFUSED_ADAMS and not args.given("deepspeed"):
        draft.not_modelled.append(f"{args.quote('optimizer')}; it is simulated as the fused AdamW")
    return _OPTIMIZERS[name]


def _attention(draft: Draft, args: Arguments) -> str | None:
    older = {"flash": "flash_attention_2", "sdpa": "sdpa", "eager": "eager"}  # axolotl's switches
    name = args.word("attention") or next((v for k, v in older.items() if args.on(k)), "")
    if name not in _ATTENTION:
        draft.not_modelled.append(args.quote("attention"))
    return _ATTENTION.get(name)


def _put_fusions(draft: Draft, put: Put, args: Arguments) -> None:
    plugins = [each.rpartition(".")[2] for each in args.words("plugins")]
    draft.not_modelled += [f"plugins: {each}" for each in plugins if each not in _KNOWN_PLUGINS]

    def is_fused(part: str) -> bool:
        return args.on("liger") or ("LigerPlugin" in plugins and args.on(f"fused_{part}"))

    def fusions() -> list[str] | None:
        if is_fused("norm"):  # with which the activation is fused too
            is_fused("activation")
        return [part for part in ("norm", "rotary") if is_fused(part)] or None

    def loss() -> str | None:
        if draft.get("post_training.method"):  # whose loss is the trainer's, not the model's
            return None
        if is_fused("head") or ("CutCrossEntropyPlugin" in plugins and args.on("cut_loss")):
            return "fused-linear"
        return "fused" if is_fused("loss") else None

    put("training.fusions", fusions)
    put("training.loss", loss)


def _put_recomputation(draft: Draft, put: Put, args: Arguments) -> None:
    offloading = ("offload", "unsloth")  # older values of axolotl's gradient_checkpointing

    def recompute() -> str:
        if not args.has_trainer and not args.on("fsdp_recompute"):
            draft.assumed.append("no gradient checkpointing. For it, set training.recompute=full")
        asked = [
            args.on("recompute", *offloading, "offload_disk"),
            args.on("fsdp_recompute") and uses_fsdp(args),
            args.raw("no_recompute") is not None and not args.on("no_recompute"),
        ]
        return "full" if any(asked) else "none"

    def offload() -> list[str] | None:
        activations = is_on(args.raw("offload_activations")) or args.word("recompute") in offloading
        state = (args.on("fsdp_offload") or "offload" in args.words("fsdp")) and uses_fsdp(args)
        return ["activations"] * activations + ["optimizer", "parameters"] * state or None

    put("training.recompute", recompute)
    put("training.offload", offload)
    for name in ("recompute", "offload_activations"):
        if "disk" in args.word(name):
            draft.not_modelled.append(args.quote(name))
