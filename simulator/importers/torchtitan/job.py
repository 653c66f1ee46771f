"""A torchtitan job as a scenario."""

import re
from collections.abc import Mapping
from typing import Any

from simulator.importers.draft import (
    Draft,
    Imported,
    Put,
    assume_cluster,
    citing,
    finish,
    missing,
    start,
)
from simulator.importers.flags import Launch
from simulator.importers.shell.unknowns import MARK, FromUnset
from simulator.importers.torchtitan.flavors import FLAVORS
from simulator.importers.torchtitan.forms import RESOLVE, read_any
from simulator.importers.torchtitan.layout import put_batch, put_degrees, put_layout
from simulator.importers.torchtitan.settings import TYPE, Settings, Unknown
from simulator.importers.torchtitan.training import put_training

_VARIANT = re.compile(r"_(flex(_attn)?|varlen(_attn)?|irope)$")
_OF_A_FLAVOR = re.compile(
    r"model\.(name|flavor|layers$|num_mtp|max_context|local_compile|converters|attn_back|\w+_path"
    r"|print_after|norm_type)"
)
_HARMLESS = re.compile(
    r"(job|profiling|profiler|metrics|lr_scheduler|optim\.lr_scheduler|checkpoint|checkpointer"
    r"|validation|validator|tokenizer|dataloader|training\.dataloader|garbage_collector"
    r"|quantize|float8|mx|memory_estimation)(\..*)?"  # quantize counts only with a converter
    r"|comm\.(?!mode|backend).*|fault_tolerance\.(?!enable).*|(.*\.)?(hf_assets|tokenizer)_path"
    r"|dump_folder|training\.(dataset.*|steps|max_norm|gc_.*|seed|warmup_steps)|optim\.max_norm"
    r"|optim.*\.(lr|betas?\d?|eps|weight_decay|pattern)|.*\.(global_vocab_size|alpha|debug)"
    r"|debug\.(seed|distinct.*|print_config|save_config_file|enable_structured.*)"
    r"|activation_\w+\.(preserve_rng_state|determinism_check|per_op.*|early_stop|memory_budget)"
    r"|model\.(print_after.*|max_context_length)|.*\.(save_parallelism_folder|num_max_tokens.*)"
    r"|transforms\.(DisableMoELoadBalancingTransform|\w+\.(kwargs\.)?(pad_mult|linears_sav)).*"
    r"|transforms\.AsyncTensorParallelTransform\..*"
    # These are read wherever their axis is in use.
    r"|parallelism\.(num_pp_|context_parallel_(rot|load)|expert_parallel_comm|enable_(seq|async)"
    r"|module_fqns|pipeline_parallel_(sched|module|layers|first|last|expert|microbatch_size)).*"
)
# Values that ask for nothing that is not simulated anyway.
_USUAL: tuple[Any, ...] = (
    None,
    False,
    "",
    [],
    "default",
    "auto",
    "inductor",
    "parameter",
    "varlen",
    "flex",
)


def import_torchtitan(
    text: str,
    source: str,
    overrides: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Imported:
    """Turn torchtitan's TOML, saved JSON, recipe or launch script into a scenario.

    `source` names the text in messages, and `variables` stand for a script's environment.
    """
    settings, launch = read_any(text, source, variables or {})
    draft = start(source, overrides or {})

    def cite(asked: list[str]) -> str:
        used = [name.removesuffix(f".{TYPE}") for name in asked if name in settings.values]
        return ", ".join(name.rpartition(".")[2] for name in used[:3])

    put = citing(draft, settings.asked, cite, "torchtitan's default")
    _put_model(put, draft, settings)
    put_degrees(put, settings)
    draft.put("cluster.gpus", lambda: _gpus(draft, settings, launch), "the world size")
    put_batch(put, draft, settings)
    put_layout(put, draft, settings)
    put_training(put, draft, settings)
    if draft.values["training.precision"] in ("mxfp8", "nvfp4"):
        assume_cluster(draft, "dgx-b200")  # the first with those precisions
    if settings.unread:
        draft.not_modelled.append(f"{settings.unread}, so what else it sets is left out")
    if settings.era == "current" and draft.gaps.keys() - {"cluster.gpus", "batch.global"}:
        draft.unresolved += [RESOLVE] * ("model.shape" not in settings.values)
    if launch:
        draft.unresolved += launch.unread
        draft.note_unknown_flags(launch.strays)
        draft.not_modelled += [f"--override {w}" for w in launch.flags.given.get("override", [])]
        if taken := [f"{k}={v}" for k, v in launch.defaults.items() if MARK not in v][:20]:
            draft.assumed.append(f"unset variables take their defaults: {', '.join(taken)}")
    if any(isinstance(why, FromUnset) for why in draft.gaps.values()):
        draft.unresolved.append("give the script's variables with --var NAME=VALUE")
    _sort_rest(draft, settings)
    return finish(draft)


def _put_model(put: Put, draft: Draft, settings: Settings) -> None:
    def keys() -> dict[str, Any]:
        if shape := settings.get("model.shape"):
            return dict(shape) if settings.era == "current" else missing("model.shape is not read")
        if changed := [key for key in settings.under("model") if not _OF_A_FLAVOR.match(key)]:
            missing(f"{changed[0][:60]} changes the flavor's shape, and is not followed")
        name = str(settings.get("model.name", "llama3"))
        flavor = str(settings.get("model.flavor", "debugmodel"))
        if not (known := FLAVORS.get(name, {}).get(_VARIANT.sub("", flavor))):
            missing(f"{name[:40]} {flavor[:40]} is not a model and flavor that is known here")
        assert known
        found = dict(known.keys)
        if _VARIANT.search(flavor):
            draft.not_modelled.append(f"the attention kernel and mask of the flavor {flavor}")
        if (name, flavor, settings.era) == ("gpt_oss", "debugmodel", "toml"):
            del found["vocab"]  # which shrank later
        if name == "llama4" and not flavor.endswith("irope"):
            found |= {"sliding_window": 0, "full_attention_layers": []}
        if layers := settings.whole("model.layers", 0, least=0):
            found["layers"] = layers
            if name == "gpt_oss":
                found["full_attention_layers"] = list(range(1, min(layers, 1000), 2))
        if modules := settings.whole("model.num_mtp_layers", 0, least=0):
            found["mtp_layers"] = modules
        return found

    found: dict[str, Any] = {}
    put("model.routing.spread", lambda: 0 if _forces_balance(settings) else None)
    if draft.setting("model.preset") or draft.setting("model.hidden"):
        settings.asked += ["model.name", "model.flavor", "model.shape", "model.layers"]
        return
    put("model.preset", lambda: found.update(keys()) or found.get("preset"))
    for key, value in found.items():
        for name, item in value.items() if isinstance(value, dict) else [("", value)]:
            if key != "preset":
                draft.put(f"model.{key}.{name}".rstrip("."), lambda item=item: item)  # type: ignore[misc]


def _forces_balance(settings: Settings) -> bool:
    tables = ["debug.", *["training.debug_"] * (settings.era != "current")]
    return True in [settings.get(f"{table}moe_force_load_balance") for table in tables]


def _gpus(draft: Draft, settings: Settings, launch: Launch | None) -> int:
    if launch and (size := _launched(launch)):
        nodes, per_node = size
        if nodes > 1 and per_node != 8 and not draft.setting("cluster.graph"):
            draft.put("cluster.gpus_per_node", lambda: per_node, "processes a node")
        return nodes * per_node
    size_ = settings.whole("parallelism.data_parallel_shard_degree", -1, least=-1)
    if size_ < 0:
        missing("the world size, which only the launch gives")
    size_ *= settings.whole("parallelism.data_parallel_replicate_degree", 1)
    for axis in ("tp", "cp", "pp"):
        size_ *= draft.get(f"parallel.{axis}")
    return size_


def _launched(launch: Launch) -> tuple[int, int] | None:
    """The nodes, and the processes of each."""
    flags, slurm = launch.flags, launch.slurm
    if "nproc-per-node" in flags.given:
        if not flags.text("nproc-per-node").isdecimal() or ":" in flags.text("nnodes"):
            missing("torchrun's number of processes depends on the machines")
        return flags.whole("nnodes", 1), flags.whole("nproc-per-node")
    if any(word.endswith("run_train.sh") for word in launch.words):
        count = launch.environment.get("NGPU", "")
        return (1, int(count)) if re.fullmatch("[1-9][0-9]{0,6}", count) else None
    if "ntasks" in slurm.given:
        return 1, slurm.whole("ntasks")
    if {"nodes", "ntasks-per-node"} <= slurm.given.keys():
        return slurm.whole("nodes"), slurm.whole("ntasks-per-node")
    return None


def _sort_rest(draft: Draft, settings: Settings) -> None:
    asked = set(settings.asked)
    for key, value in settings.values.items():
        is_container = key.endswith(TYPE) and not key.startswith(("transforms.", "model.conv"))
        if key in asked or (is_container and not re.search(r"ema\.|runtime\.|replayer\.", key)):
            continue
        if _HARMLESS.fullmatch(key):
            section = key.partition(".")[0]
            draft.ignored.append(section if _HARMLESS.fullmatch(section) else key)
        elif value not in _USUAL:
            shown = value.why if isinstance(value, Unknown) else str(value)
            shown = shown.lower() if isinstance(value, bool) else shown[:80]
            draft.not_modelled.append(f"{key.removesuffix(f'.{TYPE}')[:100]}: {shown}")
