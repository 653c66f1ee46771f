"""The `parallel` keys that Megatron-LM's flags imply, and what overlaps."""

from collections.abc import Callable
from typing import Any

from simulator.importers.deepspeed.config import sharded_stage
from simulator.importers.draft import Draft, Put, missing
from simulator.importers.flags import Flags
from simulator.importers.megatron import pipeline as megatron_pipeline

_CP_STYLES = {"p2p": "ring", "all_gather": "all-gather", "allgather": "all-gather"}
_CP_STYLES |= {"a2a": "ulysses", "a2a+p2p": "ring"}
_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_FSDP = ("use-megatron-fsdp", "use-custom-fsdp")


def degree(flags: Flags, name: str) -> Callable[[], int]:
    """A reader of the degree of one kind of parallelism."""
    return lambda: flags.whole(f"{name}-parallel-size", 1)


def replicas(draft: Draft) -> int:
    """The degree of data parallelism."""
    tp, cp, pp = (draft.get(f"parallel.{axis}") for axis in ("tp", "cp", "pp"))
    return max(1, int(draft.get("cluster.gpus") // (tp * cp * pp)))


def put_layout(put: Put, draft: Draft, flags: Flags) -> None:
    """Set the experts' layout, the sharding and the pipeline."""

    def zero() -> Any:
        if flags.on("use-torch-fsdp2"):
            return 3
        if flags.on(*_FSDP):
            return flags.choice("data-parallel-sharding-strategy", "optim_grads_params", _SHARDING)
        if "".join(flags.given.get("deepspeed", ())).endswith(".json"):
            missing("the stage is in DeepSpeed's config, which is not read")
        is_sharded = flags.on("use-distributed-optimizer") or flags.text("optimizer") == "dist_muon"
        stage = flags.whole("zero-stage", int(is_sharded), least=0)
        return sharded_stage(draft, stage) if flags.on("deepspeed") else stage

    def shard_group() -> int | None:
        copies = flags.whole("num-distributed-optimizer-instances", 1)
        return replicas(draft) * draft.get("parallel.cp") // copies if copies > 1 else None

    def bucket_size() -> int | None:
        if not (elements := flags.whole("ddp-bucket-size", 0)):
            return None
        size = 4 if draft.get("training.grad_dtype") == "fp32" else 2
        return elements * size if flags.on("overlap-grad-reduce") else None

    def cp_style() -> Any:
        style = flags.choice("cp-comm-type", "p2p", _CP_STYLES)
        kinds = sorted(set(flags.words("cp-comm-type", 1000) or ()))
        if len(kinds) > 1 or kinds == ["a2a+p2p"]:
            draft.not_modelled.append(f"--cp-comm-type {' '.join(kinds)}: simulated as {style}")
        return style

    def expert_tp() -> Any:
        return flags.whole("expert-tensor-parallel-size", 0) or draft.get("parallel.tp")

    def virtual_stages() -> int | None:
        chunks = megatron_pipeline.chunks(draft, flags)
        return chunks if chunks > 1 else None

    # Without a shape, the model that is yet to be given may have experts.
    is_open = "model.hidden" in draft.gaps and "expert-model-parallel-size" in flags.given
    if "model.experts" in draft.values or is_open:
        put("parallel.ep", degree(flags, "expert-model"))
        put("parallel.expert_tp", expert_tp)
    if draft.may_exceed_one("tp"):
        put("parallel.sequence_parallel", lambda: flags.on("sequence-parallel"))
    if draft.may_exceed_one("cp"):
        put("parallel.cp_style", cp_style)
    put("parallel.zero", zero)
    put("parallel.shard_group", shard_group)
    put("parallel.bucket_size", bucket_size)
    put("parallel.order", lambda: "tp-cp-pp-dp" if flags.on("use-tp-pp-dp-mapping") else None)
    if draft.may_exceed_one("pp"):
        put("parallel.virtual_stages", virtual_stages)
        put("parallel.schedule", lambda: "interleaved" if _interleaves(draft) else "1f1b")
        draft.comments["parallel.schedule"] = ""
        put("parallel.layer_split", lambda: megatron_pipeline.layer_split(draft, flags))
        put("parallel.mtp_stage", lambda: megatron_pipeline.mtp_stage(flags))
        group = "microbatch-group-size-per-virtual-pipeline-stage"
        put("parallel.microbatch_group", lambda: flags.whole(group, 0) or None)


def _interleaves(draft: Draft) -> bool:
    return bool(draft.get("parallel.virtual_stages", 1) > 1)


def put_overlap(put: Put, draft: Draft, flags: Flags) -> None:
    """Set which traffic runs beside compute."""
    put("training.overlap.dp", lambda: flags.on("overlap-grad-reduce", "use-torch-fsdp2", *_FSDP))
    is_own = draft.values["training.framework"] == "megatron" and not flags.given.keys() & _FSDP
    if is_own and draft.values.get("parallel.zero") == 1 and draft.values["training.overlap.dp"]:
        put("training.overlap.weights", lambda: flags.on("overlap-param-gather"))
    if draft.values.get("parallel.sequence_parallel"):
        put("training.overlap.tp", lambda: flags.on("tp-comm-overlap"))
    if draft.may_exceed_one("pp"):
        put(
            "training.overlap.pp",
            lambda: not flags.on("no-overlap-p2p-communication") and _interleaves(draft),
        )
    if draft.may_exceed_one("ep"):
        put("training.overlap.ep", lambda: flags.on("overlap-moe-expert-parallel-comm"))
