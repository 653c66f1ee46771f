"""The kinds of launch file that can be imported."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from simulator.errors import restating
from simulator.importers.context import KEY, context_in
from simulator.importers.deepspeed.config import import_deepspeed
from simulator.importers.draft import Imported
from simulator.importers.megatron.launch import import_megatron
from simulator.importers.torchtitan.job import import_torchtitan
from simulator.scenario.read.source import SHORTHANDS

# It takes the text, its name in messages, the overrides, and the variables of a script.
Importer = Callable[[str, str, Mapping[str, Any], Mapping[str, str]], Imported]

IMPORTERS: Mapping[str, Importer] = {
    "megatron": import_megatron,
    "torchtitan": import_torchtitan,
    "deepspeed": import_deepspeed,
}
# Where it is more than a scenario's. torchtitan saves every module of every layer.
MAX_BYTES: Mapping[str, int] = {"torchtitan": 2**25}


def import_launch(
    kind: str,
    text: str,
    source: str,
    overrides: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
) -> Imported:
    """Import a file with the context that it carries. The user's overrides take precedence."""
    overrides = overrides or {}
    # A new preset or graph replaces all that the context says of that section.
    replaced = tuple(
        f"{name}."
        for name, short in SHORTHANDS.items()
        if overrides.keys() & {name, f"{name}.{short}", f"{name}.graph"}
    )
    context = {
        key: value
        for key, value in context_in(text, source).items()
        if key not in overrides and not f"{key}.".startswith(replaced)
    }
    where = f"{source}, after `{KEY}`"
    with restating(lambda each: each._replace(where=where) if each.key in context else each):
        imported = IMPORTERS[kind](text, source, {**context, **overrides}, variables or {})
    if not context:
        return imported
    note = f"{kind} does not read what follows `{KEY}`, which gave {', '.join(context)}"
    carried = tuple(f"{key}." for key in context)
    comments = {k: "" if f"{k}.".startswith(carried) else v for k, v in imported.comments.items()}
    return replace(imported, comments=comments, assumed=[note, *imported.assumed])
