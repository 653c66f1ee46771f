"""Tells a job's files apart, and finds the others that they name."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from simulator.errors import ScenarioError, refuse_file
from simulator.importers.deepspeed.foreign import check_is_deepspeeds
from simulator.importers.deepspeed.json_text import Config, read_config
from simulator.importers.draft import Draft, leaves
from simulator.importers.trainer.arguments import Arguments, File, check
from simulator.importers.trainer.tables import matching, tool, tool_of
from simulator.scenario.read import yaml_text
from simulator.scenario.read.files import read_text

Text = tuple[str, str]  # a file's text, and its name in messages
_ADAPTER = "adapter_config.json"
# accelerate repeats a section's name in its keys, and the others allow that.
_REPEATED = re.compile(r"^(fsdp_config\.)fsdp_|^(parallelism_config\.)parallelism_config_")


def gather(
    draft: Draft, texts: Sequence[Text], trainer: str | None
) -> tuple[Arguments, Config | None]:
    """Read the files that were given: the job's arguments, and any DeepSpeed config.

    `trainer` names one of TRL's trainers, if the user has.
    """
    found: dict[str, File] = {}
    engines = []
    for text, source in texts:
        if engine := _as_deepspeed(text, source):
            engines.append(engine)
            continue
        file = _parsed(text, source)
        if not (name := tool_of(file.values)):
            cause = (
                "is not a config of the Trainer, TRL, accelerate, axolotl, LLaMA-Factory or peft"
            )
            raise refuse_file(source, cause, "give the YAML or JSON file of the job's arguments")
        if name == "trainer" and (trainer or draft.setting("training.framework") == "trl"):
            name = "trl"
        role = name if name in ("accelerate", "peft") else "trainer"
        if role in found:
            cause = f"is a second {role} config, after {found[role].source}"
            raise refuse_file(source, cause, "import one job at a time")
        found[role] = replace(file, tool=tool(name))
        if name == "trl":
            found[role] = _with_trainer(draft, found[role], trainer)
        elif name == "trainer":
            draft.assumed.append("the plain Trainer. If it is TRL's, set training.framework=trl")
    if len(engines) > 1:
        raise refuse_file(engines[1].source, "is a second DeepSpeed config", "give one of them")
    if not found:
        fix = "give the trainer's config too, or use `clustersim import deepspeed`"
        raise refuse_file(engines[0].source, "is only a DeepSpeed config", fix)
    files = [found[role] for role in ("trainer", "peft", "accelerate") if role in found]
    args = Arguments(files, "trainer" in found)
    _add_fsdp_file(args)
    if "peft" not in found:
        _add_adapter(draft, args)
    elif args.has_trainer:
        _put_adapter_first(args, found["peft"])
    for file in args.files:
        check(file)
    return args, next(iter(engines), None)


def _as_deepspeed(text: str, source: str) -> Config | None:
    try:
        config = read_config(text, source)
        check_is_deepspeeds(config)
    except ScenarioError:
        return None
    return config


def _parsed(text: str, source: str, prefix: str = "") -> File:
    data, lines = yaml_text.parse(text, source)
    if not isinstance(data, dict):
        cause = "is empty" if data is None else "is not a table of arguments"
        raise refuse_file(source, cause, "give a YAML or JSON config; scripts are not read")

    def plain(table: Any) -> dict[str, Any]:
        return {_REPEATED.sub(r"\1\2", key): value for key, value in leaves(table, prefix)}

    return File(source, tool("trainer"), plain(data), plain(lines))


def _with_trainer(draft: Draft, file: File, name: str | None) -> File:
    """TRL's command line names the trainer, so its config only hints at it."""
    trainers = file.tool.trainers
    if not name:
        named = f"{Path(file.source).name} {file.values.get('output_dir')}".lower()
        hinted = [each for each in trainers if each in re.split("[^a-z]+", named)]
        marked = [each for each in trainers if matching(file.values, trainers[each]["marks"])]
        # Every preference trainer has DPO's marks.
        name = [*(each for each in marked if each != "dpo"), *hinted[:1], *marked, "sft"][0]
        if marked == ["dpo"] and name == "sft":
            name = "dpo"
        draft.assumed.append(f"TRL's {name} trainer. If it is another, add --var TRAINER=NAME")
    own = file.tool.extended(trainers[name]).extended({"defaults": {"method": name}})
    return replace(file, tool=own)


def beside(args: Arguments, name: str, path: str, is_exact: bool = False) -> Path | None:
    """Find a path that a setting gives. The job may be launched from any folder above its file.

    Unless the path must be exact, a file of its last name beside the config will do.
    """
    file = next(args.places(name), (args.files[0],))[0]
    folder = Path(file.source).parent
    above = Path(os.path.abspath(folder)).parents
    tried = [folder / path, Path(path), *(each / path for each in above)]
    tried += [] if is_exact else [folder / Path(path).name]
    return next((each for each in tried if os.path.exists(each)), None)


def named_deepspeed(args: Arguments) -> Config | None:
    """The DeepSpeed config that the arguments hold or name, if it is there."""
    file = args.files[0]
    if keys := matching(file.values, "deepspeed.*"):
        values = {key.partition(".")[2]: file.values.pop(key) for key in keys}
        return Config(file.source, {k: v for k, v in values.items() if v is not None})
    if not (args.raw("deepspeed") and (path := beside(args, "deepspeed", args.text("deepspeed")))):
        return None
    config = read_config(read_text(path), str(path))
    check_is_deepspeeds(config)
    return config


def _add_fsdp_file(args: Arguments) -> None:
    if not (name := args.text("fsdp_file")):
        return
    if path := beside(args, "fsdp_file", name):
        args.files[0].values.update(_parsed(read_text(path), str(path), "fsdp_config.").values)
    else:
        raise args.refusal("fsdp_file", f"{name} was not found", "put it beside this file")


def _add_adapter(draft: Draft, args: Arguments) -> None:
    """Add the adapter that the job resumes, or the one beside a config that is silent on LoRA."""
    path = None
    if folder := args.text("adapter_folder"):
        if args.files[0].values.get("create_new_adapter"):
            return
        if not (path := beside(args, "adapter_folder", f"{folder}/{_ADAPTER}", is_exact=True)):
            draft.unresolved.append(f"{folder}/{_ADAPTER}, whose rank and targets would count")
    elif args.has_trainer:
        source = args.files[0].source
        is_silent = args.raw("adapter") is None and "adapter_folder" not in args.files[0].tool.names
        if is_silent and os.path.isfile(source):
            path = Path(source).with_name(_ADAPTER)
    if path and os.path.isfile(path):
        draft.assumed.append(f"the job trains the adapter in {path}")
        _put_adapter_first(args, replace(_parsed(read_text(path), str(path)), tool=tool("peft")))


def _put_adapter_first(args: Arguments, adapter: File) -> None:
    """A saved adapter keeps its own shape, whatever the trainer's arguments say."""
    trainer = args.files[0]
    for name in ("adapter", "rank", "targets", "all_linear"):
        for key in trainer.tool.names.get(name, "").split():
            if trainer.values.get(key) != "qlora":
                trainer.values.pop(key, None)
    args.files = [trainer, adapter, *(each for each in args.files[1:] if each is not adapter)]
