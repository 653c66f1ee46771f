"""A Megatron-LM launch as a scenario."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from simulator.importers.draft import (
    Draft,
    Imported,
    Put,
    assume_cluster,
    citing,
    finish,
    leaves,
    missing,
    start,
)
from simulator.importers.flags import Flags, Launch, read_launch
from simulator.importers.megatron import layout, training, wrappers
from simulator.importers.megatron.deepspeed_config import put_config
from simulator.importers.megatron.dialects import (
    MEGATRON_LM,
    MODEL_DEFAULTS,
    MS_SWIFT,
    UNKNOWN,
    UNKNOWN_CONFIG,
    Dialect,
    dialect_of,
    entry_script,
    translate,
)
from simulator.importers.megatron.environment import put_remaining_variables, variables_of
from simulator.importers.megatron.foreign import refuse_other_programs
from simulator.importers.megatron.model import put_model
from simulator.importers.megatron.other_flags import classify_unused_flags
from simulator.importers.shell.unknowns import MARK, FromUnset
from simulator.scenario.read.source import load
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.schema.fields import GAP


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
    refuse_other_programs(launch.document, source)
    environment = variables_of(launch.environment, source)
    flags, dialect, overrides = launch.flags, dialect_of(launch), dict(overrides or {})
    written = translate(flags, dialect)
    has_shape = "hidden-size" in flags.given or any(k.split(".")[0] == "model" for k in overrides)
    named = wrappers.preset_named(flags) if dialect is MS_SWIFT and not has_shape else None
    draft = start(source, {"model": named, **overrides} if named else overrides)
    if named:
        draft.assumed.append(f"the model is the preset {named}, by its checkpoint's name")
    put = _putter(draft, flags, dialect, written)
    _note_dialect(draft, launch, dialect)

    for axis, name in (("tp", "tensor-model"), ("cp", "context"), ("pp", "pipeline-model")):
        put(f"parallel.{axis}", layout.degree(flags, name))
    put("cluster.gpus", lambda: _gpus(draft, launch, dialect))
    if not any(name in flags.given for name in ("nproc-per-node", "num-gpus")):
        by_variables = dialect is MS_SWIFT and "NPROC_PER_NODE" in launch.environment
        where = "$NPROC_PER_NODE, $NNODES" if by_variables else "the tasks of Slurm or mpirun"
        draft.comments["cluster.gpus"] = where
    put_model(put, draft, flags, entry_script(launch))
    if draft.setting("model.preset"):
        _take_preset(draft)
    put("batch.micro", lambda: flags.whole("micro-batch-size"))
    put("batch.global", lambda: _global_batch(draft, flags))
    put("batch.seq_len", lambda: flags.whole("encoder-seq-length", 0) or flags.whole("seq-length"))
    training.put_precision(put, draft, flags)
    if draft.values["training.precision"] in ("mxfp8", "nvfp4"):
        assume_cluster(draft, "dgx-b200")  # the first with those precisions
    training.put_model_state(put, draft, flags)
    wrappers.put_lora(put, draft, flags)
    training.put_kernels(put, draft, flags, environment)
    if "training.fusions" in draft.values:
        assume_cluster(draft, "dgx-b200")  # fused experts need Blackwell
    layout.put_layout(put, draft, flags)
    training.put_recomputation(put, draft, flags)
    if draft.may_exceed_one("ep"):
        training.put_dispatcher(put, draft, flags)
    if "parallel.ep" in draft.values:
        training.put_capacity(put, draft, flags)
    layout.put_overlap(put, draft, flags)
    put_config(draft, flags, text, variables or {})
    draft.unresolved += launch.unread
    draft.note_unknown_flags(launch.strays)
    if any(isinstance(why, FromUnset) for why in draft.gaps.values()):
        draft.unresolved.append("give the script's variables with --var NAME=VALUE")
    if taken := [f"{k}={v}" for k, v in launch.defaults.items() if MARK not in v and len(v) < 40]:
        draft.assumed.append(f"unset variables take their defaults: {', '.join(taken)}")
    wrappers.wrapper_notes(draft, flags, dialect, launch.command)
    classify_unused_flags(draft, flags, dialect, written)
    put_remaining_variables(draft, environment)
    if draft.setting("model.preset") or (dialect is MS_SWIFT and not has_shape):
        draft.values = {k: v for k, v in draft.values.items() if not k.startswith("model.")}
        if not draft.setting("model.preset"):
            draft.put("model", lambda: missing("a preset, or the path of the checkpoint's config"))
    imported = finish(draft)
    return replace(imported, comments=imported.comments | {"model": ""}) if named else imported


def _putter(draft: Draft, flags: Flags, dialect: Dialect, written: dict[str, str]) -> Put:
    """Make the function that sets a key, or leaves a gap if no flag or default gives it."""

    def cite(asked: list[str]) -> str:
        names = [name for name in asked if name in flags.given or name in written]
        return ", ".join(f"--{own}" for name in names if (own := written.get(name, name)))

    def if_sure(key: str, find: Callable[[], Any]) -> Any:
        before = len(flags.asked)
        value = find()
        if cite(flags.asked[before:]):
            return value
        if key in dialect.unsure:
            missing(f"no flag gives it, and the default of {dialect.name} is not known")
        if key in MODEL_DEFAULTS and flags.on("use-checkpoint-args"):
            missing("--use-checkpoint-args takes it from the checkpoint")
        return value

    put = citing(draft, flags.asked, cite, f"{dialect.name}'s default")
    return lambda key, find: put(key, partial(if_sure, key, find))


def _note_dialect(draft: Draft, launch: Launch, dialect: Dialect) -> None:
    entry = entry_script(launch)[:60]
    if dialect in (UNKNOWN, UNKNOWN_CONFIG):
        draft.assumed.append("the launcher is not known, and its flags mean what Megatron's do")
    elif dialect is not MEGATRON_LM:
        draft.assumed.append(f"the flags and their defaults are those of {dialect.name}")
    elif entry and not entry.startswith("pretrain_"):
        draft.assumed.append(f"{entry} has Megatron-LM's defaults")
        if not launch.flags.given.keys() & {"bf16", "fp16"}:
            draft.not_modelled.append(f"any precision that {entry} sets itself: no flag gives one")
    if re.match(r"pretrain_(bert|t5|vlm|vision|retro|ict|mimo)", entry):
        draft.not_modelled.append(f"the model of {entry}: simulated as a decoder of text")


def _take_preset(draft: Draft) -> None:
    """Put the user's model in place of the flags', so that the layout's flags are read against it.

    Multi-token prediction is a choice of the launch, and so is kept.
    """
    mtp_layers = draft.values.get("model.mtp_layers")
    source = load({}, draft.overrides)
    with source.locating():
        model = resolve_model(draft.settings.model, source, [])
    if (mtp_layers or model.mtp_layers) and mtp_layers != GAP:
        draft.overrides.setdefault("model.mtp_layers", mtp_layers or 0)
    draft.values = {k: v for k, v in draft.values.items() if not k.startswith("model.")}
    draft.gaps = {k: v for k, v in draft.gaps.items() if not k.startswith("model.")}
    draft.values |= {key: value for key, value in leaves(model.keys, "model.") if value}


def _global_batch(draft: Draft, flags: Flags) -> int:
    if schedule := flags.words("step-batch-size-schedule", 1000):
        if not (last := re.search(r":([0-9]{1,9})\W*$", schedule[-1][-40:])):
            cause, fix = "is not a schedule", 'write it like "0:768 250B:1536"'
            raise flags.refusal("step-batch-size-schedule", cause, fix)
        draft.assumed.append("the batch is the last one of --step-batch-size-schedule")
        return int(last[1])
    return flags.whole("global-batch-size", 0) or int(draft.get("batch.micro")) * layout.replicas(
        draft
    )


def _gpus(draft: Draft, launch: Launch, dialect: Dialect) -> int:
    flags, slurm = launch.flags, launch.slurm
    if dialect is MS_SWIFT and "NPROC_PER_NODE" in launch.environment:  # which it gives torchrun
        names = {"NPROC_PER_NODE", "NNODES"} & launch.environment.keys()
        given = {name.lower().replace("_", "-"): [launch.environment[name]] for name in names}
        flags = Flags(flags.source, given)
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
