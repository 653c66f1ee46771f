"""An imported scenario as commented YAML, and as a JSON document."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from simulator.errors import printable
from simulator.importers.draft import Imported
from simulator.scenario.schema.fields import GAP

_WIDTH = 100
_COMMENT_COLUMN = 32
_BARE = re.compile(r"(?!(?:true|false|null|yes|no|on|off|y|n)$)(?:[a-z][\w.-]*|1f1b)", re.I | re.A)


def document(imported: Imported) -> dict[str, Any]:
    """Return an import as the mapping that `clustersim import --json` prints."""
    return {key: value for key, value in asdict(imported).items() if key != "comments"}


def yaml_text(imported: Imported) -> str:
    """Write an import as a scenario file, with its gaps and assumptions as comments."""
    gaps = [f"{key}: {why}" for key, why in imported.gaps.items()]
    lines = [f"# Imported from {printable(imported.source)}"]
    lines += _notes(f"Gaps. Replace each {GAP}, or import again with --set KEY=VALUE:", gaps)
    lines += _notes("Could not be resolved, and may hold more settings:", imported.unresolved)
    lines += _notes("`clustersim run` will refuse this as it stands:", imported.problems)
    lines += ["", *_table(imported.scenario, imported.comments, ""), ""]
    lines += _notes("Assumed:", imported.assumed)
    ignored = [", ".join(imported.ignored)] if imported.ignored else []
    lines += _notes("Ignored, with no bearing on a step's time or memory:", ignored)
    return "\n".join(lines).rstrip() + "\n"


def _notes(title: str, notes: list[str]) -> Iterator[str]:
    if notes:
        yield f"# {title}"
    for note in notes:
        text = printable(note[:2000])
        lines = textwrap.wrap(text, _WIDTH - 6, break_on_hyphens=False)
        yield from (f"#   {'  ' if number else '- '}{line}" for number, line in enumerate(lines))


def _table(table: Mapping[str, Any], comments: Mapping[str, str], prefix: str) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{name}:"
            yield from _table(value, comments, f"{prefix}{name}.")
        elif prefix + name == "not_modelled" and isinstance(value, list) and value:
            yield f"{name}:  # these may affect speed or memory, so every run warns of them"
            yield from (f"  - {_value(each)}" for each in value)
        else:
            line, comment = f"{indent}{name}: {_value(value)}", comments.get(prefix + name)
            yield f"{line:{_COMMENT_COLUMN}}  # {printable(comment)}" if comment else line


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(k)}: {_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str):
        return value if _BARE.fullmatch(value) else json.dumps(printable(value), ensure_ascii=False)
    return json.dumps(value)
