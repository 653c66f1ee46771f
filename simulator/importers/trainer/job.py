"""A fine-tuning job's configs as a scenario."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from simulator.errors import refuse
from simulator.importers.deepspeed.config import put_engine
from simulator.importers.draft import Imported, citing, finish, missing, start
from simulator.importers.shell.unknowns import Unresolved
from simulator.importers.trainer.arguments import Arguments, sort_rest
from simulator.importers.trainer.batch import method_of, put_batch
from simulator.importers.trainer.files import Text, beside, gather
from simulator.importers.trainer.generation import put_generator
from simulator.importers.trainer.layout import deepspeed_of, put_layout
from simulator.importers.trainer.tables import tool
from simulator.importers.trainer.training import put_training
from simulator.scenario.huggingface import hub
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.schema.fields import argument, choose


def import_trainer(
    texts: Sequence[Text],
    overrides: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Imported:
    """Turn the texts of a job's configs, each with its name in messages, into a scenario."""
    if not texts:
        raise refuse("files", "none was given", "give the job's config")
    draft = start(texts[0][1], overrides or {})
    args, engine = gather(draft, texts, _trainer_named(variables or {}))
    put = citing(draft, args.asked, args.cite, "the default")
    method = method_of(draft, args)
    if not draft.setting("model"):
        put("model", lambda: _model(args, "model"))
    elif not draft.setting("model.preset"):  # the user's keys change the config's model
        with suppress(Unresolved):
            named = {**draft.overrides, "model.preset": _model(args, "model")}
            return import_trainer(texts, named, variables)
    args.asked.append("model")
    draft.put("post_training.method", lambda: method, args.cite(["method"]))
    if method == "distillation" and not draft.setting("post_training.teacher"):
        put("post_training.teacher", lambda: _model(args, "teacher"))
    args.asked.append("teacher")
    engine = deepspeed_of(draft, args, engine)
    put_generator(draft, put, args)
    put_layout(draft, put, args, engine)
    put_batch(draft, put, args, engine)
    put_training(draft, put, args, engine)
    if engine:
        put_engine(draft, engine)
    sort_rest(draft, args)
    return finish(draft)


def _trainer_named(variables: Mapping[str, str]) -> str | None:
    if variables.keys() - {"TRAINER"}:
        raise refuse("--var", "takes only TRAINER, which names TRL's", "use --set KEY=VALUE")
    if "TRAINER" not in variables:
        return None
    names = tool("trl").trainers
    return str(argument("--var TRAINER", lambda name: choose(name, names), variables["TRAINER"]))


def _model(args: Arguments, setting: str) -> str:
    """A model's name or folder, if its shape can be found without a download."""
    if not (name := args.text(setting)):
        missing("a Hugging Face name, a preset, or the path of a config.json")
    is_hubs = hub.NAME.fullmatch(name)
    if path := beside(args, setting, os.path.join(name, "config.json"), is_exact=True):
        return str(path.parent)
    if name in presets() or (is_hubs and (hub.cached_config(name) or hub.preset_named(name))):
        return name
    fix = f"run `hf download {name} config.json` and import again" if is_hubs else "give its path"
    return str(missing(f"the config.json of {name} is not here: {fix}"))
