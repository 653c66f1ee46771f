"""The `--deepspeed_config` of a Megatron-DeepSpeed launch, which overrules some of its flags."""

import re
from collections.abc import Mapping

from simulator.errors import ScenarioError
from simulator.importers.deepspeed.config import import_deepspeed
from simulator.importers.draft import Draft, leaves
from simulator.importers.flags import Flags
from simulator.importers.shell.interpreter import read_script
from simulator.importers.shell.unknowns import MARK
from simulator.scenario.schema.fields import GAP

_FLAG = "deepspeed-config"
_KEYS = ["parallel.zero", "parallel.bucket_size", "parallel.shard_group", "training.overlap.dp"]
_KEYS += [f"training.{name}_dtype" for name in ("grad", "reduce", "master", "moment")]
_KEYS += ["training.offload"]
_CAT = re.compile(r"[ \t]*+cat\b[^<]*+<<-? *+(['\"]?)(\w+)")
_TARGET = re.compile(r"(?<!>)> *+([^\s<>]+)")
_WRITES = "writes_here_document"
_SET_BY_FLAGS = re.compile(r'\s*"(train_\w+|gradient_accumulation_steps|steps_per_print)"[^{}]*')


def put_config(draft: Draft, flags: Flags, script: str, variables: Mapping[str, str]) -> None:
    """Set the keys of a config that the script writes in a here-document. Warn of any other."""
    if _FLAG not in flags.given:
        return
    flags.asked.append(_FLAG)
    precision = draft.values["training.precision"]
    known = {"training.precision": precision} if precision != GAP else {}
    try:
        text = _written(script, "".join(flags.given[_FLAG][:1]), variables)
        config = import_deepspeed(text, draft.source, known)
    except ScenarioError:
        note = "the --deepspeed_config file, which may set the ZeRO stage, buckets and offload"
        draft.not_modelled.append(note)
        return
    found = dict(leaves(config.scenario, ""))
    for key in _KEYS:
        if draft.setting(key) is not None or (key == "training.offload" and key not in found):
            continue
        draft.values.pop(key, None)
        draft.gaps.pop(key, None)
        if key in found:
            draft.values[key], draft.comments[key] = found[key], "--deepspeed_config"
        if key in config.gaps:
            draft.gaps[key] = config.gaps[key]
    draft.assumed = [note for note in draft.assumed if not note.startswith("parallel.zero")]
    draft.assumed += [note for note in config.assumed if note.startswith("parallel.zero")]
    draft.not_modelled += config.not_modelled


def _written(script: str, path: str, variables: Mapping[str, str]) -> str:
    """What the script's one `cat` to this path writes, or nothing if that is not certain."""
    code, lines = [], iter(script.split("\n"))
    for line in lines:
        if (cat := _CAT.match(line)) and (target := _TARGET.search(line)):
            # As a quoted word, the document is expanded with the variables of that moment.
            body = "\n".join(iter(lambda: next(lines, cat[2]).strip(), cat[2]))
            escaped = re.sub(r'["$`\\]' if cat[1] else '"', r"\\\g<0>", body)
            line = f'{_WRITES} {target[1]} "{escaped}"'
        code.append(line)
    calls = read_script("\n".join(code), "", variables, passes_exits=True).calls
    texts = [call.words[-1] for call in calls if call.words[:2] == [_WRITES, path]]
    kept = [line for line in "".join(texts).split("\n") if not _SET_BY_FLAGS.fullmatch(line)]
    return "\n".join(kept) if len(texts) == 1 and MARK not in "".join(kept) else ""
