"""A Megatron-LM launch as a scenario."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from simulator.importers.deepspeed.config import sharded_stage
from simulator.importers.draft import GAP, Draft, Imported, assume_cluster, finish, missing, start
from simulator.importers.flags import Flags, Launch, read_launch
from simulator.importers.megatron import pipeline as megatron_pipeline
from simulator.importers.megatron import training
from simulator.importers.megatron.model import Put, put_model
from simulator.importers.megatron.other_flags import classify_unused_flags
from simulator.importers.shell.unknowns import MARK

_CP_STYLES = {"p2p": "ring", "all_gather": "all-gather", "allgather": "all-gather"}
_CP_STYLES |= {"a2a": "ulysses", "a2a+p2p": "ring"}
_SHARDING = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_FSDP = ("use-megatron-fsdp", "use-custom-fsdp")


def import_megatron(
    text: str,
    source: str,
    overrides: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Imported:
    """Turn a Megatron-LM launch script or its flags into a scenario.

    `source` names the text in messages, and `variables` stand for the script's environment.
    """
    launch = read_launch(text, source, variables or {})
    draft, flags = start(source, overrides or {}), launch.flags

    def put(key: str, find: Callable[[], Any]) -> None:
        """With the flags that were consulted as the key's comment."""
        before = len(flags.asked)
        draft.put(key, find)
        used = [f"--{name}" for name in dict.fromkeys(flags.asked[before:]) if name in flags.given]
        draft.comments[key] = ", ".join(used) or "Megatron's default"

    for axis, name in (("tp", "tensor-model"), ("cp", "context"), ("pp", "pipeline-model")):
        put(f"parallel.{axis}", _degree(flags, name))
    put("cluster.gpus", lambda: _gpus(draft, launch))
    if not any(name in flags.given for name in ("nproc-per-node", "num-gpus")):
        draft.comments["cluster.gpus"] = "the tasks of Slurm or mpirun"
    put_model(put, draft, flags)
    put("batch.micro", lambda: flags.whole("micro-batch-size"))
    put("batch.global", lambda: _global_batch(draft, flags))
    put("batch.seq_len", lambda: flags.whole("encoder-seq-length", 0) or flags.whole("seq-length"))
    training.put_precision(put, draft, flags)
    if draft.values["training.precision"] in ("mxfp8", "nvfp4"):
        assume_cluster(draft, "dgx-b200")  # the first with those precisions
    training.put_model_state(put, draft, flags)
    training.put_kernels(put, draft, flags)
    _put_layout(put, draft, flags)
    training.put_recomputation(put, draft, flags)
    if _may_exceed_one(draft, "parallel.ep"):
        training.put_dispatcher(put, flags)
    if "parallel.ep" in draft.values:
        training.put_capacity(put, draft, flags)
    _put_overlap(put, draft, flags)
    draft.unresolved += launch.unresolved
    if any("is not set" in why for why in draft.gaps.values()):
        draft.unresolved.append("give the script's variables with --var NAME=VALUE")
    if taken := [f"{k}={v}" for k, v in launch.defaults.items() if MARK not in v and len(v) < 40]:
        draft.assumed.append(f"unset variables take their defaults: {', '.join(taken)}")
    classify_unused_flags(draft, flags)
    return finish(draft)


def _degree(flags: Flags, name: str) -> Callable[[], int]:
    return lambda: flags.whole(f"{name}-parallel-size", 1)


def _may_exceed_one(draft: Draft, key: str) -> bool:
    value = draft.values.get(key, 1)
    return bool(value == GAP or value > 1)


def _replicas(draft: Draft) -> int:
    tp, cp, pp = (draft.get(f"parallel.{axis}") for axis in ("tp", "cp", "pp"))
    return max(1, int(draft.get("cluster.gpus") // (tp * cp * pp)))


def _global_batch(draft: Draft, flags: Flags) -> int:
    if schedule := flags.words("step-batch-size-schedule", 1000):
        if not (last := re.search(r":([0-9]{1,9})\W*$", schedule[-1][-40:])):
            cause, fix = "is not a schedule", 'write it like "0:768 250B:1536"'
            raise flags.refusal("step-batch-size-schedule", cause, fix)
        draft.assumed.append("the batch is the last one of --step-batch-size-schedule")
        return int(last[1])
    return flags.whole("global-batch-size", 0) or int(draft.get("batch.micro")) * _replicas(draft)


def _gpus(draft: Draft, launch: Launch) -> int:
    flags, slurm = launch.flags, launch.slurm
    if name := next((n for n in ("nproc-per-node", "num-gpus") if n in flags.given), None):
        flags.asked += ["nnodes", "num-nodes"]
        if flags.text(name) in ("gpu", "auto"):
            missing(f"--{name} {flags.text(name)} depends on the machine")
        if ":" in flags.text("nnodes"):
            missing(f"--nnodes {flags.text('nnodes')} is a range")
        if "hostfile" in flags.given and "num-nodes" not in flags.given:
            missing("the nodes are in the --hostfile")
        per_node = flags.whole(name)
        nodes = flags.whole("nnodes", 0) or flags.whole("num-nodes", 1)
    elif {"nodes", "ntasks-per-node"} <= slurm.given.keys():
        nodes, per_node = slurm.whole("nodes"), slurm.whole("ntasks-per-node")
        if per_node == 1:  # that one task is a launcher, which starts a process a GPU
            per_node = slurm.whole("gpus-per-node", 1)
    elif "ntasks" in slurm.given:
        nodes, per_node = 1, slurm.whole("ntasks")
    elif {"nodes", "gpus-per-node"} <= slurm.given.keys():
        nodes, per_node = slurm.whole("nodes"), slurm.whole("gpus-per-node")
    else:
        return int(missing("no torchrun --nproc_per_node, and no tasks of Slurm or mpirun"))
    if nodes > 1 and per_node != 8:
        draft.put("cluster.gpus_per_node", lambda: per_node, "processes a node")
    return nodes * per_node


def _put_layout(put: Put, draft: Draft, flags: Flags) -> None:
    def zero() -> Any:
        if flags.on("use-torch-fsdp2"):
            return 3
        if flags.on(*_FSDP):
            return flags.choice("data-parallel-sharding-strategy", "optim_grads_params", _SHARDING)
        is_sharded = flags.on("use-distributed-optimizer") or flags.text("optimizer") == "dist_muon"
        stage = flags.whole("zero-stage", int(is_sharded), least=0)
        return sharded_stage(draft, stage) if flags.on("deepspeed") else stage

    def shard_group() -> int | None:
        copies = flags.whole("num-distributed-optimizer-instances", 1)
        return _replicas(draft) * draft.get("parallel.cp") // copies if copies > 1 else None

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

    if "model.experts" in draft.values or draft.setting("model.preset"):
        put("parallel.ep", _degree(flags, "expert-model"))
    if "model.experts" in draft.values:
        put("parallel.expert_tp", expert_tp)
    if _may_exceed_one(draft, "parallel.tp"):
        put("parallel.sequence_parallel", lambda: flags.on("sequence-parallel"))
    if _may_exceed_one(draft, "parallel.cp"):
        put("parallel.cp_style", cp_style)
    put("parallel.zero", zero)
    put("parallel.shard_group", shard_group)
    put("parallel.bucket_size", bucket_size)
    put("parallel.order", lambda: "tp-cp-pp-dp" if flags.on("use-tp-pp-dp-mapping") else None)
    if _may_exceed_one(draft, "parallel.pp"):
        put("parallel.virtual_stages", virtual_stages)
        put("parallel.schedule", lambda: "interleaved" if _interleaves(draft) else "1f1b")
        draft.comments["parallel.schedule"] = ""
        put("parallel.layer_split", lambda: megatron_pipeline.layer_split(draft, flags))
        put("parallel.mtp_stage", lambda: megatron_pipeline.mtp_stage(flags))
        group = "microbatch-group-size-per-virtual-pipeline-stage"
        put("parallel.microbatch_group", lambda: flags.whole(group, 0) or None)


def _interleaves(draft: Draft) -> bool:
    return bool(draft.get("parallel.virtual_stages", 1) > 1)


def _put_overlap(put: Put, draft: Draft, flags: Flags) -> None:
    put("training.overlap.dp", lambda: flags.on("overlap-grad-reduce", "use-torch-fsdp2", *_FSDP))
    if draft.values.get("parallel.sequence_parallel"):
        put("training.overlap.tp", lambda: flags.on("tp-comm-overlap"))
    if _may_exceed_one(draft, "parallel.pp"):
        put(
            "training.overlap.pp",
            lambda: not flags.on("no-overlap-p2p-communication") and _interleaves(draft),
        )
    if _may_exceed_one(draft, "parallel.ep"):
        put("training.overlap.ep", lambda: flags.on("overlap-moe-expert-parallel-comm"))
