"""A DeepSpeed config as a scenario. It holds no model, sequence length or number of GPUs."""

import re
from collections.abc import Mapping
from typing import Any

from simulator.importers.deepspeed.json_text import Config, read_config
from simulator.importers.draft import Draft, Imported, finish, missing, start
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.model import resolve_model

_TOTAL, _MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
_STEPS = "gradient_accumulation_steps"
_ZERO = "zero_optimization."
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "bfp16": "bf16"}
_KNOWN = re.compile(r"train_|gradient_acc|zero_optimization|b?fp?16|bfloat16|optimizer\.")
_HARMLESS = re.compile(
    r"(optimizer\.params|scheduler|tensorboard|wandb|comet|csv_monitor|flops_profiler"
    r"|comms_logger|checkpoint|fp16|bf16|bfloat16)\..*|steps_per_print|wall_clock_breakdown"
    r"|gradient_clipping|dump_state|prescale_gradients|gradient_predivide_factor|memory_breakdown"
    r"|zero_allow_untested_optimizer|.*on_model_save|.*\.pin_memory|.*ignore_unused_parameters"
)
# What the simulator does anyway.
_USUAL = ("contiguous_gradients", "reduce_scatter", "allgather_partitions")


def import_deepspeed(
    text: str, source: str, overrides: Mapping[str, Any] | None = None
) -> Imported:
    """Turn a DeepSpeed config's text into a scenario. `source` names the text in messages."""
    config = read_config(text, source)
    if not any(map(_KNOWN.match, config.values)):
        cause = "has no DeepSpeed keys, such as train_batch_size or zero_optimization"
        raise config.refusal("", cause, "give the file that --deepspeed_config names")
    draft = start(source, overrides or {})
    if not draft.setting("model"):
        draft.put("model", lambda: missing("a preset, or the path of a Hugging Face config"))
    _put_layout(draft, config)
    _put_batch(draft, config)
    _put_training(draft, config)
    _put_zero(draft, config)
    _sort_rest(draft, config)
    return finish(draft)


def _put_layout(draft: Draft, config: Config) -> None:
    def put_degree(axis: str, key: str) -> bool:
        degree = 1 if config.is_auto(key) else config.whole(key, least=0)
        draft.put(f"parallel.{axis}", lambda: degree if degree > 1 else None, key)
        return degree > 1

    if put_degree("tp", "tensor_parallel.autotp_size"):
        draft.put("parallel.sequence_parallel", lambda: False, "AutoTP has none")
    if put_degree("cp", "sequence_parallel_size"):
        draft.put("parallel.cp_style", lambda: "ulysses", "sequence_parallel_size")
    put_degree("pp", "pipeline.stages")


def _put_batch(draft: Draft, config: Config) -> None:
    """Total = micro × accumulation steps × replicas, and any three give the fourth."""
    keys = _TOTAL, _MICRO, _STEPS
    total, micro, steps = (0 if config.is_auto(key) else config.whole(key) for key in keys)
    stated = total, micro, steps
    if not any(key in config.values for key in (_TOTAL, _MICRO)):
        draft.assumed.append(f"the trainer gives the batch: no {_TOTAL} or {_MICRO}")
    total, micro = draft.setting("batch.global") or total, draft.setting("batch.micro") or micro
    replica = 1
    for axis in ("tp", "cp", "pp"):
        replica *= draft.get(f"parallel.{axis}", 1)

    def replicas() -> int:
        return max(1, int(draft.get("cluster.gpus") // replica))

    def accumulation() -> int:
        return config.whole(_STEPS, 1)

    def gpus() -> int:
        if not all(stated):
            missing("the launcher's number of GPUs")
        if stated[0] % (stated[1] * steps):
            cause = f"{stated[0]} is not a multiple of {_MICRO} × {_STEPS} = {stated[1]} × {steps}"
            raise config.refusal(_TOTAL, cause, "remove one of the three")
        return stated[0] // (stated[1] * steps) * replica

    def per_gpu() -> int:
        if micro or config.whole(_MICRO):
            return micro
        if not (total or config.whole(_TOTAL)):
            missing(f"no {_MICRO}")
        return max(1, total // (accumulation() * replicas()))

    draft.put("cluster.gpus", gpus, f"{_TOTAL} over the micro batch and accumulation steps")
    draft.put("batch.micro", per_gpu, _MICRO if micro else f"{_TOTAL} over steps and replicas")
    draft.put(
        "batch.global",
        lambda: total or draft.get("batch.micro") * accumulation() * replicas(),
        _TOTAL if total else "micro × accumulation steps × replicas",
    )
    draft.put("batch.seq_len", lambda: missing("the trainer's sequence length"))
    if steps and not draft.gaps.keys() & {"cluster.gpus", "batch.micro", "batch.global"}:
        taken = draft.get("batch.global") / (draft.get("batch.micro") * replicas())
        if taken != steps:
            draft.assumed.append(f"{_STEPS} is {taken:g}, not {steps}, to suit the GPUs and batch")


def _put_training(draft: Draft, config: Config) -> None:
    def precision() -> str:
        keys = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
        found = {name for key, name in keys.items() if not config.is_auto(key) and config.on(key)}
        if len(found) > 1:
            raise config.refusal("fp16.enabled", "is true, and so is bf16's", "keep one of them")
        if not found:
            any(map(config.on, keys))  # an "auto" leaves it open
        return found.pop() if found else "fp32"

    def gradients() -> str | None:
        keys = "communication_data_type", "data_types.grad_accum_dtype"
        found = [config.choice(key, "", "fp32", "fp16", "bf16", **_DTYPES) for key in keys]
        return found[0] or found[1] or None

    draft.put("training.framework", lambda: "deepspeed")
    draft.put("training.precision", precision, "from fp16.enabled and bf16.enabled")
    draft.put("training.grad_dtype", gradients, "communication_data_type or grad_accum_dtype")
    if not draft.setting("training.recompute"):
        draft.assumed.append(
            "no recomputation: the model's code turns it on, not this file."
            " For gradient checkpointing, set training.recompute=full"
        )


def _put_zero(draft: Draft, config: Config) -> None:
    def stage() -> int:
        old_style = int(config.on("zero_optimization"))
        return config.whole(f"{_ZERO}stage", old_style, least=0, most=3)

    def bucket_size() -> int | None:
        key = f"{_ZERO}reduce_bucket_size"
        is_auto = config.is_auto(key)
        if key not in config.values or draft.get("parallel.zero") == 3:
            config.asked.discard(key)
            return None
        elements = _hidden(draft) ** 2 if is_auto else config.whole(key)
        dtype = draft.get("training.grad_dtype") or draft.get("training.precision")
        return elements * (4 if dtype == "fp32" else 2)

    def shard_group() -> int | None:
        key = f"{_ZERO}mics_shard_size"
        size = 0 if config.is_auto(key) else config.whole(key, least=-1)
        return size if size > 0 else None

    def overlap() -> bool | None:
        key, zero = f"{_ZERO}overlap_comm", draft.get("parallel.zero")
        return (zero == 3 if config.is_auto(key) else config.on(key, zero == 3)) if zero else None

    def offload() -> list[str] | None:
        device = config.choice(f"{_ZERO}offload_optimizer.device", "none", "none", "cpu", "nvme")
        if device == "nvme":
            draft.not_modelled.append(f"{_ZERO}offload_optimizer.device nvme: simulated as cpu")
        kept = {
            "activations": config.on("activation_checkpointing.cpu_checkpointing"),
            "optimizer": config.on(f"{_ZERO}cpu_offload") or device != "none",
        }
        if kept["optimizer"]:
            draft.not_modelled.append("Adam on the CPU: the state streams through the GPU instead")
        return [name for name, is_kept in kept.items() if is_kept] or None

    draft.put("parallel.zero", stage, f"{_ZERO}stage")
    draft.put("parallel.bucket_size", bucket_size, "reduce_bucket_size, from elements to bytes")
    draft.put("parallel.shard_group", shard_group, "mics_shard_size")
    draft.put("training.overlap.dp", overlap, "overlap_comm, by default only at stage 3")
    draft.put("training.offload", offload, "offload_optimizer and cpu_checkpointing")
    if draft.get("parallel.pp", 1) > 1 and draft.values["parallel.zero"] in (2, 3):
        draft.assumed.append("a pipeline with ZeRO 2 or 3, which DeepSpeed itself refuses")


def _hidden(draft: Draft) -> int:
    if not draft.setting("model"):
        missing('reduce_bucket_size is "auto", which follows from the model')
    model = resolve_model(draft.settings.model, Source())
    return model.hidden if model.has_shape else missing("the model has no width")


def _sort_rest(draft: Draft, config: Config) -> None:
    for key, value in config.values.items():
        is_usual = key.removeprefix(_ZERO) in _USUAL
        is_off = (
            value is False or value == "none" or (key.endswith("partition_size") and value == 1)
        )
        is_adam = key == "optimizer.type" and re.fullmatch("(fused|cpu)?adamw?", str(value).lower())
        if key in config.asked or key.endswith("16.enabled"):
            continue
        if _HARMLESS.fullmatch(key) or is_adam or is_off != is_usual:
            draft.ignored.append(key)
        else:
            shown = str(value).lower() if isinstance(value, bool) else str(value)[:60]
            draft.not_modelled.append(f"{key}: {shown}")
