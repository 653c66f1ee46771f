"""torchtitan's precision, kernels, optimizer and recomputation as `training` keys."""

from collections.abc import Callable
from typing import Any

from simulator.importers.draft import Draft, Put, missing
from simulator.importers.torchtitan.layout import model_keys
from simulator.importers.torchtitan.settings import TYPE, Settings

# The regions of a layer whose outputs `training.keep` names. Q, K and V come from one GEMM.
REGIONS = {
    "attention.qkv_linear.*": ("q", "k", "v"),
    "attention.inner_attention*": ("attention",),
    "attention.wo.*": ("out",),
    "feed_forward.w2.*": ("mlp_out",),
}
BESIDE_ROUTER = ["attention", "feed_forward.w", "shared_experts"]  # a layer's other dense GEMMs
LORA_TARGETS = {"wqkv": ("q", "k", "v"), "wo": ("out",), "w13": ("mlp",), "w2": ("mlp",)}
DISPATCHERS = {
    "AllToAllTokenDispatcher": "all-to-all",
    "DeepEPTokenDispatcher": "deepep",
    "HybridEPTokenDispatcher": "hybridep",
}
_EXPERTS_FIRST_GEMM = "*routed_experts.w13.*"
_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}
_FP8 = ("float8", "quantize.linear.float8")
_MX = ("mx", "quantize.linear.mx")
_GROUPED = ("quantize.grouped_mm.float8", "quantize.grouped_mm.mx")


def put_training(put: Put, draft: Draft, settings: Settings) -> None:
    """Set every `training` key that the settings speak of."""
    is_current = settings.era == "current"
    draft.put("training.framework", lambda: "torchtitan" if is_current else "torchtitan-0.2")
    _put_precision(put, draft, settings)
    _put_model_state(put, draft, settings)
    (_put_kernels if is_current else _put_older_kernels)(put, draft, settings)
    _put_recomputation(put, draft, settings)
    _put_overlap_and_dispatch(put, draft, settings)
    _put_lora(put, draft, settings)


def _has(settings: Settings, transform: str) -> bool:
    return bool(settings.get(f"transforms.{transform}.{TYPE}"))


def _put_precision(put: Put, draft: Draft, settings: Settings) -> None:
    def quantized() -> str | None:
        if settings.era == "current":
            kinds = {"MXFP8": "mxfp8", "NVFP4": "nvfp4"}
            found = [
                precision
                for name, precision in kinds.items()
                for part in ("Linear", "GroupedLinear")
                if settings.get(f"model.converters.{name}{part}Converter.{TYPE}")
                or _has(settings, f"{name}{part}Transform")
            ]
        else:
            if settings.under("model_converters.converters"):
                missing("the classes of model_converters, which are not given")
            older = ["float8"] * settings.on("float8.enable_float8_linear")
            names = settings.names("model.converters") or older
            others = [name for name in names if name not in (*_FP8, *_MX, *_GROUPED)]
            draft.not_modelled.extend(f"model.converters: {name[:60]}" for name in others)
            found = ["fp8" if "float8" in n else "mxfp8" for n in names if n not in others]
        if len(set(found)) > 1:
            draft.not_modelled.append(f"a mix of precisions, which is simulated as {found[0]}")
        elif len(found) == 1 and "model.preset" not in draft.gaps and _has_experts(draft):
            draft.not_modelled.append("only some GEMMs are quantized: it is simulated as all")
        return found[0] if found else None

    def precision() -> str:
        mixed = settings.choice("training.mixed_precision_param", "bfloat16", _DTYPES)
        stored = settings.choice("training.dtype", "float32", _DTYPES)
        is_split = draft.may_exceed_one("tp") or draft.may_exceed_one("pp")
        if settings.era == "toml" and is_split and draft.values["parallel.zero"] == 0:
            mixed = stored  # without FSDP, nothing casts the weights
        return quantized() or str(mixed)

    def float8(name: str) -> str:
        """Releases before 0.2 had the table at the top."""
        return f"float8.{name}" if settings.under("float8") else f"quantize.linear.float8.{name}"

    def gathers() -> bool | None:
        is_on = settings.on(float8("enable_fsdp_float8_all_gather"))
        return (is_on and not settings.get(float8("recipe_name"))) or None

    put("training.precision", precision)
    if draft.values["training.precision"] == "fp8":
        scalings = {"tensorwise": None, "rowwise": "row", "rowwise_with_gw_hp": "row"}
        recipe = float8("recipe_name")
        put("training.fp8_scaling", lambda: settings.choice(recipe, "tensorwise", scalings))
        put("training.fp8_gather", gathers)
        if settings.values.get(recipe) == "rowwise_with_gw_hp":
            draft.not_modelled.append(f"{recipe}: weight gradients are simulated in fp8 too")
        if settings.values.get(float8("emulate")):
            draft.not_modelled.append(f"{float8('emulate')}: true")
    if draft.values["training.precision"] in ("fp8", "mxfp8"):
        for key in (float8("filter_fqns"), "quantize.linear.mx.filter_fqns"):
            value = settings.values.get(key) or []
            names = map(str, value) if isinstance(value, list) else str(value).split(",")
            if others := [name for name in names if name not in ("output", "router.gate")]:
                draft.not_modelled.append(f"{key}: {', '.join(others)[:80]}")
    for key in settings.under("model.converters") + settings.under("transforms"):
        if key.endswith(".fqns") and settings.values[key] in (["layers."], BESIDE_ROUTER):
            settings.asked.append(key)  # which is what is simulated


def _has_experts(draft: Draft) -> bool:
    return bool(model_keys(draft).get("experts"))


def _put_model_state(put: Put, draft: Draft, settings: Settings) -> None:
    prefix = "optim.optimizer.optimizers"
    groups = settings.under(prefix)

    def is_pure() -> bool:
        return bool(settings.choice("training.dtype", "float32", _DTYPES) == "bf16")

    def reduced() -> str:
        return str(settings.choice("training.mixed_precision_reduce", "float32", _DTYPES))

    def optimizer() -> str | None:
        settings.choice("optimizer.name", "AdamW", {"Adam": None, "AdamW": None})
        settings.get(prefix)
        return "muon" if any("Muon" in key or "ns_steps" in key for key in groups) else None

    def moments() -> str | None:
        dtypes = {str(settings.get(key)) for key in groups if key.endswith(".moment_dtype")}
        if len(dtypes) > 1:
            missing("the optimizers differ in moment_dtype")
        kinds = dict.fromkeys(("fused", "foreach", "for-loop", "fused_opt_states_bf16"))
        kind = settings.choice("optimizer.implementation", "fused", {k: k for k in kinds})
        if kind in ("foreach", "for-loop") or any(
            key.endswith(".fused") and not settings.get(key) for key in groups
        ):
            draft.not_modelled.append("an optimizer that is not fused: it is simulated as fused")
        return "bf16" if dtypes == {"bfloat16"} or kind.endswith("bf16") else None

    def offload() -> list[str] | None:
        if not settings.on("training.enable_cpu_offload"):
            return None
        if draft.get("parallel.zero") == 3:
            return ["optimizer", "parameters"]
        draft.not_modelled.append("training.enable_cpu_offload: only the optimizer's is simulated")
        return ["optimizer"]

    put("training.master_dtype", lambda: "none" if is_pure() else None)
    put("training.grad_dtype", lambda: "bf16" if reduced() == "bf16" and not is_pure() else None)
    put("training.reduce_dtype", lambda: "fp32" if reduced() == "fp32" and is_pure() else None)
    put("training.optimizer", optimizer)
    put("training.moment_dtype", moments)
    put("training.offload", offload)
    in_backward = "optimizer.early_step_in_backward"
    put("training.optimizer_in_backward", lambda: settings.on(in_backward) or None)


def _put_older_kernels(put: Put, draft: Draft, settings: Settings) -> None:
    def compiled() -> list[str]:
        parts = settings.names("compile.components", ("model", "loss"))
        return parts if settings.on("compile.enable") or settings.on("training.compile") else []

    put("training.compile", lambda: "model" in compiled() or None)
    if not draft.values.get("training.compile"):
        note = "RMSNorm is eager, as before PyTorch 2.9"
        draft.assumed.append(f"{note}. For a later one, add norm to training.fusions")
    _put_loss(put, draft, settings, lambda: "loss" in compiled())


def _put_kernels(put: Put, draft: Draft, settings: Settings) -> None:
    def compiles_loss() -> bool:
        key, usual = "model.local_compile_regions", ("loss", "fused_binary_activation", "rope")
        regions = settings.names(key, usual)
        if eager := [name for name in usual[1:] if name not in regions]:
            draft.not_modelled.append(f"an uncompiled {' and '.join(eager)}")
        return "loss" in regions

    _put_loss(put, draft, settings, compiles_loss)
    disables = "training.disable_cuda_graphs"
    put("training.cuda_graphs", lambda: [] if settings.on(disables) else ["step"])
    if not draft.setting("batch.documents"):
        draft.assumed.append(
            "each sequence is one document. torchtitan masks attention between packed ones,"
            " so give their lengths in batch.documents"
        )


def _put_loss(put: Put, draft: Draft, settings: Settings, is_compiled: Callable[[], bool]) -> None:
    def loss() -> str | None:
        whole = "fused" if is_compiled() else "plain"
        if settings.get("loss.num_chunks") or settings.get(f"loss.{TYPE}") == "ChunkedLossWrapper":
            return "chunked"
        return whole if settings.era != "current" or settings.under("loss") else None

    put("training.loss", loss)
    if draft.values.get("training.loss") == "chunked":
        put("training.loss_chunks", lambda: settings.whole("loss.num_chunks", 8))


def _put_recomputation(put: Put, draft: Draft, settings: Settings) -> None:
    found: dict[str, Any] = {}

    def policy() -> str:
        read = _remat if settings.era == "current" else _checkpointing
        found.update(read(draft, settings))
        return str(found.pop("recompute"))

    put("training.recompute", policy)
    if not draft.setting("training.recompute"):
        for name in found:
            draft.put(f"training.{name}", lambda: found[name])  # noqa: B023 (called at once)


def _checkpointing(draft: Draft, settings: Settings) -> dict[str, Any]:
    key, is_toml = "activation_checkpoint.mode", settings.era == "toml"
    if not is_toml and not settings.get(key):
        missing("the class of activation_checkpoint, which is not given")
    modes = {name: name for name in ("none", "full", "selective", "memory_budget")}
    if (mode := settings.choice(key, "selective", modes)) == "memory_budget":
        missing(f"{key} memory_budget leaves the choice to the compiler")
    key = "activation_checkpoint.selective_ac_option"
    option = settings.get(key, "2" if is_toml else "op")
    if mode != "selective" or option == "op":
        return {"recompute": "per-op" if mode == "selective" else mode}
    if (period := settings.whole(key, 2, least=0)) <= 1:
        return {"recompute": "full"}
    stages = draft.get("parallel.pp") * (draft.get("parallel.virtual_stages") or 1)
    stages *= 2 if draft.get("parallel.schedule") in ("zb-v", "dualpipe-v") else 1
    layers = model_keys(draft)["layers"] // (stages * period)
    return {"recompute": "full", "recompute_layers": layers}


def _remat(draft: Draft, settings: Settings) -> dict[str, Any]:
    key = "activation_remat"
    kind = settings.get(f"{key}.{TYPE}")
    if settings.values.get(key, True) is None:
        return {"recompute": "none"}
    is_default = not kind or str(kind).startswith("Default")
    saved = settings.names(f"{key}.save_regions", ("*",) * is_default)
    again = settings.names(f"{key}.recompute_regions", (_EXPERTS_FIRST_GEMM,) * is_default)
    modelled = {_EXPERTS_FIRST_GEMM} if "*" in saved else set()
    if others := sorted(set(again) - modelled):
        missing(f"{key} computes {others[0][:60]} again, which has no counterpart")
    if "*" in saved:
        if not again and _has_experts(draft):
            draft.not_modelled.append(f"{key} saves the experts' first GEMM too")
        return {"recompute": "selective"}
    if others := [region for region in saved if region not in REGIONS]:
        missing(f"{key} saves {others[0][:60]}, which has no counterpart")
    kept = [name for region in saved for name in REGIONS[region]]
    return {"recompute": "full", "keep": kept or None}


def _put_overlap_and_dispatch(put: Put, draft: Draft, settings: Settings) -> None:
    def is_async() -> bool | None:
        keys = (f"{table}.enable_async_tensor_parallel" for table in ("parallelism", "compile"))
        return any(map(settings.on, keys)) or _has(settings, "AsyncTensorParallelTransform") or None

    def dispatcher() -> str:
        if _has(settings, "TokenDispatcherTransform"):
            key = "transforms.TokenDispatcherTransform.dispatcher"
            return DISPATCHERS.get(str(settings.get(key))) or missing(f"{key} is not known")
        backends = {"standard": "all-to-all", "deepep": "deepep", "hybridep": "hybridep"}
        return str(
            settings.choice("parallelism.expert_parallel_comm_backend", "standard", backends)
        )

    def pairs() -> bool | None:
        schedule = draft.get("parallel.schedule")
        if schedule != "dualpipe-v" and "OVERLAP" not in str(schedule):
            return None
        key = "parallelism.pipeline_parallel_expert_parallel_overlap"
        return settings.on(key, settings.era != "current")

    if draft.may_exceed_one("tp"):
        put("training.overlap.tp", is_async)
    if draft.may_exceed_one("ep"):
        put("training.dispatcher", dispatcher)
        put("training.overlap.ep", pairs)


def _put_lora(put: Put, draft: Draft, settings: Settings) -> None:
    def targets() -> list[str]:
        key = "transforms.LoRATransform.target_modules"
        names = settings.names(key, (*LORA_TARGETS, "lm_head"))
        if others := [name for name in names if name not in LORA_TARGETS]:
            draft.not_modelled.append(f"LoRA on {', '.join(others)[:80]}")
        if ("w13" in names) != ("w2" in names):
            draft.not_modelled.append("LoRA on part of the MLP: it is simulated on all of it")
        found = dict.fromkeys(each for name in names for each in LORA_TARGETS.get(name, ()))
        return list(found) or missing(f"{key} names no projection that is known here")

    if f"transforms.LoRATransform.{TYPE}" in settings.values:
        settings.asked.append(f"transforms.LoRATransform.{TYPE}")
        put("training.lora.rank", lambda: settings.whole("transforms.LoRATransform.rank", 8))
        put("training.lora.targets", targets)
