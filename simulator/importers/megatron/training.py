"""The `training` keys that Megatron-LM's flags imply, as megatron-core 0.16 to 0.21 read them."""

from typing import Any

from simulator.importers.draft import Draft, Put, missing
from simulator.importers.flags import Flags
from simulator.importers.megatron.other_flags import dropout_rates

RECOMPUTED = {"core_attn": "attention", "layernorm": "norm", "moe_act": "activation"}
RECOMPUTED |= {"mla_up_proj": "mla"} | {name: name for name in ("mlp", "moe", "shared_experts")}
_OPTIMIZERS = {"adam": None, "sgd": "sgd", "muon": "muon", "dist_muon": "muon"}
_GRANULARITIES = {"": "none", "selective": "selective", "full": "full"}
_BACKENDS = dict.fromkeys(("auto", "flash", "fused")) | dict.fromkeys(("unfused", "local"), True)
_FP8_RECIPES = {"delayed": "tensor", "tensorwise": "tensor", "blockwise": "block"}
_FP8_RECIPES |= {"mxfp8": "", "custom": "tensor"}
_DISPATCHERS = {"allgather": "all-gather", "alltoall": "all-to-all", "alltoall_seq": "all-to-all"}
_DISPATCHERS |= {"flex": "flex"}
_FLEX_BACKENDS = {"deepep": "deepep", "deepepv2": "deepep", "hybridep": "hybridep"}
_FLEX_BACKENDS |= {"ncclep": "deepep"}
_DTYPES = {"auto": None} | {name: name for name in ("fp32", "bf16", "fp16")}
_GRAPH_SCOPES = {"attn": "attention", "mlp": "mlp", "mamba": "mamba", "full_iteration": "step"}
_GRAPH_SCOPES |= {"moe_router": "router", "moe_preprocess": "router"}


def put_precision(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the framework, the precision and what goes with a quantized one."""

    def recipe() -> Any:
        if flags.text("fp8-recipe") == "custom":
            draft.not_modelled.append("--fp8-recipe custom: simulated as tensorwise")
        return flags.choice("fp8-recipe", "delayed", _FP8_RECIPES)

    def precision() -> str:
        half = "bf16" if flags.on("bf16") else "fp16" if flags.on("fp16") else "fp32"
        if half == "fp32" and flags.given.get("attention-backend") == ["flash"]:
            missing("flash attention has no fp32, but there is no --bf16 or --fp16")
        if flags.text("fp4-format"):
            if flags.text("fp4-recipe", "nvfp4") != "nvfp4":
                draft.not_modelled.append("a custom --fp4-recipe: simulated as nvfp4")
            return "nvfp4"
        return half if not flags.text("fp8-format") else "fp8" if recipe() else "mxfp8"

    def bf16_layers() -> int | None:
        if not flags.on("first-last-layers-bf16"):
            return None
        first, last = (flags.whole(f"num-layers-at-{x}-in-bf16", 1, 0) for x in ("start", "end"))
        if first:
            draft.assumed.append(f"the {first + last} layers that stay in bf16 are all at the end")
        return first + last

    put("training.framework", lambda: "deepspeed" if flags.on("deepspeed") else "megatron")
    put("training.precision", precision)
    if "fp8-format" in flags.given:
        put("training.fp8_scaling", lambda: "block" if recipe() == "block" else None)
    if flags.given.keys() & {"fp8-format", "fp4-format"}:
        put("training.fp8_gather", lambda: flags.on("fp8-param-gather", "fp4-param-gather") or None)
        in_fp8 = "fp8-dot-product-attention", "fp8-multi-head-attention"
        put("training.fp8_attention", lambda: flags.on(*in_fp8) or None)
        put("training.bf16_layers", bf16_layers)


def put_model_state(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the optimizer, and the dtypes of the gradients and of its state."""

    def gradients() -> str:
        if kept := flags.choice("megatron-fsdp-main-grads-dtype", "auto", _DTYPES):
            flags.asked += ["accumulate-allreduce-grads-in-fp32", "grad-reduce-in-bf16"]
            return str(kept)
        if flags.on("accumulate-allreduce-grads-in-fp32"):
            return "fp32"
        if flags.on("grad-reduce-in-bf16") or flags.text("main-grads-dtype") == "bf16":
            return "bf16"
        return "fp16" if draft.get("training.precision") == "fp16" else "fp32"

    def moments() -> str | None:
        first, second = (flags.text(f"exp-avg{part}-dtype", "fp32") for part in ("", "-sq"))
        if first != second:
            draft.not_modelled.append(f"--exp-avg-sq-dtype {second}: both moments are {first}")
        return first if flags.on("use-precision-aware-optimizer") else None

    def master() -> str | None:
        """Return the master weights' dtype. Beside bf16 weights, two more bytes make an fp32."""
        is_short = flags.text("main-params-dtype", "fp32") != "fp32"
        if not flags.on("use-precision-aware-optimizer"):
            return None
        has_remainders = flags.on("bf16") and not flags.on("optimizer-cpu-offload")
        return "bf16" if is_short or has_remainders else "fp32"

    def optimizer() -> str | None:
        name = flags.text("optimizer", "adam")
        if name not in _OPTIMIZERS:
            missing(f"--optimizer {name[:40]} is not modelled")
        return _OPTIMIZERS[name]

    put("training.grad_dtype", gradients)
    on_wire = "megatron-fsdp-grad-comm-dtype"
    put("training.reduce_dtype", lambda: flags.choice(on_wire, "auto", _DTYPES))
    put("training.master_dtype", master)
    put("training.moment_dtype", moments)
    put("training.optimizer", optimizer)


def put_kernels(put: Put, draft: Draft, flags: Flags, environment: Flags) -> None:
    """Set the attention kernel, dropout, the loss and CUDA graphs."""

    def attention() -> str | None:
        local = flags.text("transformer-impl") == "local" and not flags.on("use-flash-attn")
        unfused = flags.choice("attention-backend", "auto", _BACKENDS) or local
        if unfused or draft.get("training.precision") == "fp32":
            return "unfused"
        kernels = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"
        if [environment.text(name) for name in kernels] == ["0", "0"]:
            note = f"attention is unfused, by {' and '.join(kernels)}"
            draft.assumed.append(f"{note}; 0.21 also needs --attention-backend unfused")
            return "unfused"
        version = flags.whole("flash-attention-version", 0)
        return None if not version else "flash2" if version == 2 else "flash3"

    def fusions() -> list[str] | None:
        if "model.experts" not in draft.values or not flags.on("use-transformer-engine-op-fuser"):
            return None
        if environment.text("NVTE_CUTEDSL_FUSED_GROUPED_MLP", "0") in ("", "0"):
            draft.assumed.append("experts are not fused without NVTE_CUTEDSL_FUSED_GROUPED_MLP=1")
            return None
        return ["experts"]

    def loss() -> str | None:
        # Only Transformer Engine's kernel does without the fp32 copy of the logits.
        kernel = flags.text("cross-entropy-fusion-impl", "native")
        if kernel not in ("native", "te"):
            draft.not_modelled.append(f"--cross-entropy-fusion-impl {kernel}: simulated as native")
        return "fused" if kernel == "te" and flags.on("cross-entropy-loss-fusion") else None

    def cuda_graphs() -> list[str] | None:
        how = flags.text("cuda-graph-impl", "none")
        if how == "full_iteration":
            return ["step"]
        if how not in ("none", "local", "transformer_engine"):
            draft.not_modelled.append(f"--cuda-graph-impl {how}")
            return None
        if not flags.on("enable-cuda-graph", "external-cuda-graph") and how == "none":
            return None
        scopes = _listed(flags, "cuda-graph-modules") or _listed(flags, "cuda-graph-scope")
        if scopes in ([], ["full"]):  # the whole of each layer
            is_sparse = "model.experts" in draft.values
            has_mlp = not is_sparse or draft.get("model.dense_layers")
            scopes = ["attn"] + ["mlp"] * bool(has_mlp) + ["moe"] * is_sparse
            scopes += ["mamba"] * ("model.mamba.heads" in draft.values)
        if "moe" in scopes:
            draft.not_modelled.append("CUDA graphs of whole expert layers: only routers have them")
        names = ["moe_router" if name == "moe" else name for name in scopes]
        draft.not_modelled += [f"--cuda-graph-scope {n}" for n in names if n not in _GRAPH_SCOPES]
        return list(dict.fromkeys(_GRAPH_SCOPES[n] for n in names if n in _GRAPH_SCOPES)) or None

    put("training.attention", attention)
    put("training.dropout", lambda: any(dropout_rates(flags)))
    put("training.fusions", fusions)
    put("training.loss", loss)
    put("training.cuda_graphs", cuda_graphs)


def put_recomputation(put: Put, draft: Draft, flags: Flags) -> None:
    """Set what is recomputed, and what is offloaded."""

    def granularity() -> Any:
        if flags.on("recompute-activations", "moe-layer-recompute"):
            return "selective"
        if flags.on("checkpoint-activations"):
            return "full"
        return flags.choice("recompute-granularity", "", _GRANULARITIES)

    def modules() -> list[str] | None:
        names = _listed(flags, "recompute-modules")
        if flags.on("moe-layer-recompute"):  # the older flag adds to the list, or to its default
            names = [*(names or ["core_attn"]), "moe"]
        if not names or draft.get("training.recompute") != "selective":
            return None
        draft.not_modelled += [f"--recompute-modules {n}" for n in names if n not in RECOMPUTED]
        return list(dict.fromkeys(RECOMPUTED[name] for name in names if name in RECOMPUTED))

    def layers(method: str) -> int | None:
        applies = flags.text("recompute-method") == method
        if not applies or draft.get("training.recompute") != "full":
            return None
        return flags.whole("recompute-num-layers", 1, least=int(method == "uniform"))

    def offloaded_layers() -> int | None:
        return flags.whole("cpu-offloading-num-layers", 0, least=0) or None

    def offload() -> list[str] | None:
        share = flags.number("optimizer-offload-fraction", 1) * flags.on("optimizer-cpu-offload")
        if 0 < share < 1:
            draft.not_modelled.append(f"--optimizer-offload-fraction {share:g}: simulated as 1")
        kept = {"activations": offloaded_layers(), "optimizer": share}
        return [name for name, is_kept in kept.items() if is_kept] or None

    put("training.recompute", granularity)
    put("training.recompute_modules", modules)
    put("training.recompute_layers", lambda: layers("block"))
    put("training.recompute_every", lambda: layers("uniform"))
    put("training.offload", offload)
    put("training.offload_layers", offloaded_layers)


def put_dispatcher(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the dispatcher."""

    def dispatcher() -> Any:
        kind = flags.choice("moe-token-dispatcher-type", "alltoall", _DISPATCHERS)
        if "moe-token-dispatcher-type" not in flags.given:
            draft.assumed.append("the dispatcher is all-to-all, as in 0.21; 0.16 had all-gather")
        if flags.text("moe-flex-dispatcher-backend") in ("deepepv2", "ncclep"):
            draft.not_modelled.append("this --moe-flex-dispatcher-backend: simulated as deepep")
        backend = flags.choice("moe-flex-dispatcher-backend", "deepep", _FLEX_BACKENDS)
        if flags.on("moe-enable-deepep") and (kind, backend) != ("flex", "deepep"):
            cause = "needs the flex dispatcher, with its deepep backend"
            fix = "give --moe-token-dispatcher-type flex, as Megatron would ask, or remove it"
            raise flags.refusal("moe-enable-deepep", cause, fix)
        if kind == "flex" and flags.given.get("moe-router-dtype") == ["fp32"]:
            flags.asked.append("moe-router-dtype")  # which those backends need
        return backend if kind == "flex" else kind

    put("training.dispatcher", dispatcher)


def put_capacity(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the experts' capacity, where it decides how many tokens they compute."""

    def capacity() -> float | None:
        factor = flags.number("moe-expert-capacity-factor", 0)
        if not flags.on("moe-pad-expert-input-to-capacity") and factor > 1:
            note = f"--moe-expert-capacity-factor {factor:g} without padding: no token is dropped"
            draft.not_modelled.append(note)
            return None
        return factor if factor > 0 else None

    put("training.capacity_factor", capacity)


def _listed(flags: Flags, name: str) -> list[str]:
    """The names that a flag lists, with spaces or commas between them."""
    names = " ".join(flags.words(name, 20) or ()).replace(",", " ").split()
    return [name.strip("[]") for name in names]
