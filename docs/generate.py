"""Rewrite the key reference, the gallery and the pictures. `--check` only compares the text."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, get_args

from gallery import draw_pictures, gallery
from pydantic.fields import FieldInfo

from simulator.scenario.schema import fields
from simulator.scenario.schema.fields import Reads, Section, all_keys, section_in
from simulator.scenario.schema.sections import Scenario

MARK = re.compile(r"<!-- The rest is written by `make docs`.*-->\n")

# Their keys are those of the top level, of `faults` and of `model`.
_REPEATS = ("jobs.", "reliability.slowdowns.fault.", "post_training.teacher.")
_QUANTITIES = {
    get_args(getattr(fields, alias))[1]: word
    for word, aliases in {
        "time": "Time Duration",
        "size": "Size Capacity",
        "bandwidth": "Bandwidth",
        "FLOP/s": "Flops",
        "count": "Amount",
    }.items()
    for alias in aliases.split()
}
_OWN_READERS = {
    "cluster.graph": "path",
    "faults.bandwidth": "share or bandwidth",
    "faults.sigma": "share",
    "cost_model": "Python class",
    "reliability.tokens": "count",
    "reliability.checkpoint.interval": "time",
    "reliability.recovery.spares": "integer",
}
_WORDS = {"boolean": "true or false", "string": "text", "array": "list"}


def _reader(annotation: Any) -> Reads | None:
    if isinstance(annotation, Reads):
        return annotation
    return next(filter(None, map(_reader, get_args(annotation))), None)


def _takes(name: str, field: FieldInfo) -> str:
    if name in _OWN_READERS:
        return _OWN_READERS[name]
    listed = "list[" in str(field.annotation)
    if section_in(field.annotation):
        return "tables" if listed else "table"
    reads = next(filter(None, map(_reader, (*field.metadata, field.annotation))))
    schema = reads.__get_pydantic_json_schema__()
    if names := schema.get("enum") or schema.get("examples"):
        return "any of " * listed + ", ".join(f"`{each}`" for each in names)
    kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    if kinds[1:] == ["string"] and kinds[0] != "array":
        kinds = kinds[:1]  # the text is only the number with its unit
    word = _QUANTITIES.get(reads) or " or ".join(_WORDS.get(kind, kind) for kind in kinds)
    return ("time" if name.endswith("_mtbf") else word) + ", or a list" * listed


def _row(name: str, field: FieldInfo) -> str:
    meaning, default, takes = field.description or "", field.default, _takes(name, field)
    if field.is_required():
        shown = "required"
    elif section_in(field.annotation) or isinstance(default, tuple):
        shown = ""
    elif default is None:
        # A default that depends on other keys closes the description, in brackets.
        match = re.fullmatch(r"(.*?) ?\(((?:[^()]|\([^()]*\))*)\)", meaning)
        meaning, shown = match.groups() if match else (meaning, "")
    elif takes == "bandwidth":
        shown = f"`{default / 1e9:g}GB/s`"
    else:
        unit = "s" if takes == "time" and default else ""
        shown = f"`{default}{unit}`".lower().replace("'", "")
    return f"| `{name}` | {takes} | {shown} | {meaning} |"


def reference(root: type[Section] = Scenario) -> str:
    sections: dict[str, list[str]] = {"Top level": []}
    for name, field in all_keys(root).items():
        if not name.startswith(_REPEATS):
            title = f"`{name.partition('.')[0]}`" if "." in name else "Top level"
            sections.setdefault(title, []).append(_row(name, field))
    head = "| key | takes | default | meaning |\n|---|---|---|---|\n"
    return "".join(
        f"\n### {title}\n\n{head}" + "\n".join(rows) + "\n" for title, rows in sections.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    checks = parser.parse_args().check
    for name, write in (("scenario.md", reference), ("gallery.md", gallery)):
        page = Path(__file__).with_name(name)
        old = page.read_text(encoding="utf-8")
        new = old[: next(MARK.finditer(old)).end()] + write()
        if not checks:
            page.write_text(new, encoding="utf-8")
        elif new != old:
            sys.exit(f"docs/{name} is out of date: run `make docs`")
    if not checks:
        draw_pictures()


if __name__ == "__main__":
    main()
