"""A DeepSpeed config as a scenario. It holds no model, sequence length or number of GPUs."""

import re
from collections.abc import Mapping
from typing import Any

from schedules.training import activation_dtype_of
from simulator.errors import refuse
from simulator.importers.context import KEY
from simulator.importers.deepspeed.foreign import check_is_deepspeeds
from simulator.importers.deepspeed.json_text import Config, read_config
from simulator.importers.draft import Draft, Imported, finish, missing, start
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import validated

_TOTAL, _MICRO = "train_batch_size", "train_micro_batch_size_per_gpu"
_STEPS = "gradient_accumulation_steps"
_ZERO = "zero_optimization."
_MICS = f"{_ZERO}mics_shard_size"
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "bfp16": "bf16"}
_BF16 = ("bf16", "bfloat16")  # the two names of its section
# In other sections, such as `pipeline` and `expert_parallel`, "auto" is DeepSpeed's own value.
_BY_TRAINER = re.compile(
    r"train_|gradient_|zero_optimization|b?fp?16|bfloat16|optimizer\.|scheduler\."
)
_HARMLESS = re.compile(
    r"(optimizer\.params|scheduler|tensorboard|wandb|comet|csv_monitor|flops_profiler"
    r"|comms_logger|checkpoint|fp16|bf16|bfloat16)\..*|steps_per_print|wall_clock_breakdown"
    r"|gradient_clipping|dump_state|prescale_gradients|gradient_predivide_factor|memory_breakdown"
    r"|zero_allow_untested_optimizer|.*on_model_save|.*ignore_unused_parameters"
    r"|zero_force_ds_cpu_optimizer|.*load_from_fp32_weights"
    r"|expert_parallel\.(autoep_size|preset_model|comm_max_tokens_per_rank)"
)
# These switches are on by default, and are simulated so. Any other is simulated as off.
_USUAL = (
    *("contiguous_gradients", "reduce_scatter", "allgather_partitions", "compute_grad_norm"),
    *("use_multi_rank_bucket_allreduce", "memory_efficient_linear", "override_module_apply"),
    *("pin_memory", "pipe_partitioned", "grad_partitioned", "managed_gradient_accumulation"),
)
_DEFAULT_SIZES = {
    "allgather_bucket_size": 5e8,
    "reduce_bucket_size": 5e8,
    "sub_group_size": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
}


def import_deepspeed(
    text: str,
    source: str,
    overrides: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Imported:
    """Turn a DeepSpeed config's text into a scenario. `source` names the text in messages."""
    if variables:
        raise refuse("--var", "a DeepSpeed config has no variables", "use --set KEY=VALUE")
    config = read_config(text, source)
    check_is_deepspeeds(config)
    draft = start(source, overrides or {})
    if not draft.setting("model"):
        draft.put("model", lambda: missing("a preset, or the path of a Hugging Face config"))
    put_degrees(draft, config)
    _put_batch(draft, config)
    _put_training(draft, config)
    put_engine(draft, config)
    return finish(draft)


def put_engine(draft: Draft, config: Config) -> None:
    """Set ZeRO, the model state and offload, once the draft has its degrees and precision."""
    if not config.is_auto(_MICS) and config.whole(_MICS, least=-1) > 0:
        cause = "asks for MiCS, which DeepSpeed 0.20 has removed and refuses"
        fix = "remove it; to simulate an older release, add --set parallel.shard_group=N"
        raise config.refusal(_MICS, cause, fix)
    if "parallel.zero" not in draft.gaps:
        _put_stage(draft, config)
    _put_model_state(draft, config)
    _put_zero(draft, config)
    _put_offload(draft, config)
    _sort_rest(draft, config)


def put_degrees(draft: Draft, config: Config) -> None:
    """Set the degrees of parallelism that the config has."""

    def put_degree(axis: str, key: str) -> bool:
        degree = 1 if config.is_auto(key) else config.whole(key, least=0)
        draft.put(f"parallel.{axis}", lambda: degree if degree > 1 else None, key)
        return degree > 1

    if put_degree("tp", "tensor_parallel.autotp_size"):
        draft.put("parallel.sequence_parallel", lambda: False, "AutoTP has none")
    if put_degree("cp", "sequence_parallel_size"):
        draft.put("parallel.cp_style", lambda: "ulysses", "sequence_parallel_size")
    put_degree("pp", "pipeline.stages")
    if config.on("expert_parallel.enabled") and put_degree("ep", "expert_parallel.autoep_size"):
        key = "expert_parallel.comm_backend"
        backend = config.choice(key, "comm", "comm", "deepep")
        draft.put("training.dispatcher", lambda: backend.replace("comm", "all-to-all"), key)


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

    # The Trainer fills in these "auto" values, so such a config runs Hugging Face's layers.
    if any(str(v).lower() == "auto" and _BY_TRAINER.match(k) for k, v in config.values.items()):
        draft.put("training.framework", lambda: "transformers", 'its Trainer fills in "auto"')
        draft.put("training.sharding", lambda: "deepspeed")
    else:
        draft.put("training.framework", lambda: "deepspeed")
    draft.put("training.precision", precision, "from fp16.enabled and bf16.enabled")
    if _offloads_checkpoints(draft, config):
        draft.put("training.recompute", lambda: "full", "cpu_checkpointing implies checkpoints")
    elif not draft.setting("training.recompute"):
        draft.assumed.append(
            "no recomputation: the model's code turns it on, not this file."
            " For gradient checkpointing, set training.recompute=full"
        )


def _offloads_checkpoints(draft: Draft, config: Config) -> bool:
    """`cpu_checkpointing` moves the inputs of DeepSpeed's own checkpoints, and nothing else."""
    key = "activation_checkpointing.cpu_checkpointing"
    if config.is_auto(key) or not config.on(key):
        return False
    if draft.get("training.framework") in ("transformers", "transformers-4", "trl"):
        draft.assumed.append("cpu_checkpointing does nothing: the Trainer uses torch's checkpoints")
        return False
    return draft.setting("training.recompute") in (None, "full")


def sharded_stage(draft: Draft, stage: int) -> int:
    """The ZeRO stage that shards as DeepSpeed's pipeline engine does at this one."""
    if stage or draft.setting("parallel.zero") is not None:
        return stage
    if draft.values["training.precision"] != "bf16":
        return stage
    draft.assumed.append(
        "parallel.zero is 1: at stage 0, the bf16 optimizer of DeepSpeed's pipeline engine"
        " shards its state. Without that engine, set parallel.zero=0"
    )
    return 1


def _stage(config: Config) -> int:
    old_style = int(config.on("zero_optimization"))
    return config.whole(f"{_ZERO}stage", old_style, least=0, most=3)


def _put_stage(draft: Draft, config: Config) -> None:
    def stage() -> int:
        is_piped = draft.get("parallel.pp", 1) > 1
        return sharded_stage(draft, _stage(config)) if is_piped else _stage(config)

    draft.put("parallel.zero", stage, f"{_ZERO}stage")
    if draft.get("parallel.pp", 1) > 1 and draft.values["parallel.zero"] in (2, 3):
        draft.assumed.append("a pipeline with ZeRO 2 or 3, which DeepSpeed itself refuses")


def _put_model_state(draft: Draft, config: Config) -> None:
    def dtype(key: str) -> str:
        return config.choice(key, "", "fp32", "fp16", "bf16", **_DTYPES)

    def reduced() -> str | None:
        """Unless the file says otherwise, gradients travel in the weights' dtype."""
        given = dtype("communication_data_type")
        under_cp = dtype("seq_parallel_communication_data_type") or "fp32"
        if draft.get("parallel.cp", 1) > 1:
            return under_cp
        if given or "training.grad_dtype" not in draft.values:
            return given or None
        return activation_dtype_of(draft.get("training.precision"))

    def in_16_bits(*keys: str) -> str | None:
        """Each of these keys counts only while its section's precision is the job's."""
        sections = [key.partition(".")[0] for key in keys if config.on(key)]
        precisions = [_DTYPES.get(name, name) for name in sections]
        return "bf16" if precisions and draft.get("training.precision") in precisions else None

    def optimizer() -> str | None:
        if str(config.values.get("optimizer.type")).lower() != "muon":
            return None
        config.asked.add("optimizer.type")
        return "muon"

    masters = [f"{x}.{_DTYPES.get(x, x)}_master_weights_and_grads" for x in (*_BF16, "fp16")]
    moments = [f"{section}.bf16_optimizer_states" for section in _BF16]
    kept = "data_types.grad_accum_dtype"
    draft.put("training.grad_dtype", lambda: dtype(kept) or None, kept)
    draft.put("training.reduce_dtype", reduced, "communication_data_type, or its default")
    draft.put("training.master_dtype", lambda: in_16_bits(*masters), "16-bit master weights")
    draft.put("training.moment_dtype", lambda: in_16_bits(*moments), "bf16_optimizer_states")
    draft.put("training.optimizer", optimizer, "optimizer.type")


def _put_offload(draft: Draft, config: Config) -> None:
    def leaves_gpu(what: str, older_key: str, least_stage: int) -> bool:
        key = f"{_ZERO}offload_{what}.device"
        device = config.choice(key, "none", "none", "cpu", "nvme")
        if not config.on(_ZERO + older_key) and device == "none":
            return False
        stage = draft.setting("parallel.zero")
        if (_stage(config) if stage is None else stage) < least_stage:
            draft.assumed.append(f"offload_{what} does nothing below stage {least_stage}")
            return False
        if device == "nvme":
            draft.not_modelled.append(f"{key} nvme: simulated as cpu")
        return True

    def offload() -> list[str] | None:
        already = draft.values.get("training.offload", ())
        kept = {
            "activations": _offloads_checkpoints(draft, config) or "activations" in already,
            "optimizer": leaves_gpu("optimizer", "cpu_offload", 1),
            "parameters": leaves_gpu("param", "cpu_offload_param", 3),
        }
        return [name for name, is_kept in kept.items() if is_kept] or None

    draft.put("training.offload", offload, "offload_optimizer, offload_param, cpu_checkpointing")


def _put_zero(draft: Draft, config: Config) -> None:
    def bucket_size() -> int | None:
        key = f"{_ZERO}reduce_bucket_size"
        is_auto = config.is_auto(key)
        if key not in config.values or draft.get("parallel.zero") == 3:
            config.asked.discard(key)
            return None
        elements = _hidden(draft) ** 2 if is_auto else config.whole(key)
        dtype = draft.get("training.grad_dtype") or draft.get("training.precision")
        return elements * (4 if dtype == "fp32" else 2)

    def overlap() -> bool | None:
        key = f"{_ZERO}overlap_comm"
        zero = draft.get("parallel.zero") if config.values else None  # empty if it was not found
        if not zero:
            return None
        if not (draft.setting("parallel.zero") or _stage(config)):
            return False  # the pipeline's bf16 optimizer reduces after the backward
        return bool(zero == 3) if config.is_auto(key) else config.on(key, zero == 3)

    draft.put("parallel.bucket_size", bucket_size, "reduce_bucket_size, from elements to bytes")
    draft.put("training.overlap.dp", overlap, "overlap_comm, by default only at stage 3")


def _hidden(draft: Draft) -> int:
    if "model" in draft.gaps:
        missing('reduce_bucket_size is "auto", which follows from the model')
    given = draft.setting("model") or validated(schema.Model, {"preset": draft.get("model")})
    model = resolve_model(given, Source(), [])
    return model.hidden if model.has_shape else missing("the model has no width")


def _sort_rest(draft: Draft, config: Config) -> None:
    for key, value in config.values.items():
        is_usual = key.rpartition(".")[2] in _USUAL
        is_off = (
            value is False or value == "none" or (key.endswith("partition_size") and value == 1)
        )
        is_adam = key == "optimizer.type" and re.fullmatch("(fused|cpu)?adamw?", str(value).lower())
        is_read = key in config.asked or key.removesuffix(".enabled") in ("fp16", *_BF16)
        if is_read or key.startswith(f"{KEY}."):
            continue
        # For "auto" the Trainer takes a size near one of a layer's matrices.
        size = _DEFAULT_SIZES.get(key.removeprefix(_ZERO))
        is_default = size is not None and value in (size, "auto")
        is_idle = key.endswith(".pin_memory") and not draft.get("training.offload")
        if _HARMLESS.fullmatch(key) or is_idle or is_adam or is_default or is_off != is_usual:
            draft.ignored.append(key)
        else:
            shown = str(value).lower() if isinstance(value, bool) else str(value)[:60]
            draft.not_modelled.append(f"{key}: {shown}")
