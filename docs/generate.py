"""Rewrite the key reference, the gallery and the pictures. `--check` only compares the text."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, get_args

from gallery import draw_pictures, gallery
from pydantic.fields import FieldInfo

from simulator.scenario.schema import fields
from simulator.scenario.schema.fields import Reads, all_keys, section_in
from simulator.scenario.schema.sections import Scenario

MARK = re.compile(r"<!-- The rest is written by `make docs`.*-->\n")
COMMON_TABLE = re.compile(r"(?<=<!-- This table is written by `make docs`. -->\n\n)(\|.*\n)+")

COMMON = (
    *("model", "cluster.preset", "cluster.gpus", "cluster.gpu", "cluster.nic_bandwidth"),
    *("batch.global", "batch.micro", "batch.seq_len"),
    *("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep", "parallel.zero"),
    *("parallel.shard_group", "parallel.schedule", "parallel.virtual_stages"),
    *("training.framework", "training.precision", "training.recompute", "training.loss"),
    *("training.optimizer", "training.offload", "training.compile", "training.lora"),
    "post_training.method",
)
# Their keys are those of the top level, of `faults` and of `model`.
_REPEATS = ("jobs.", "reliability.slowdowns.fault.", "post_training.teacher.")
# A Hugging Face config fills these tables in, so their keys are only named.
_FROM_A_CONFIG = ("mla", "dsa", "mamba", "deltanet", "layer_embedding", "full_attention")
# `clustersim list` prints these keys' choices.
_LISTED = ("cluster.preset", "cluster.gpu.name")
_TIMES = (get_args(fields.Time)[1], get_args(fields.Duration)[1])


def _reader(annotation: Any) -> Reads | None:
    if isinstance(annotation, Reads):
        return annotation
    return next(filter(None, map(_reader, get_args(annotation))), None)


def _choices(name: str, field: FieldInfo) -> str:
    if section_in(field.annotation) or name in _LISTED:
        return ""
    reads = next(filter(None, map(_reader, (*field.metadata, field.annotation))))
    schema = reads.__get_pydantic_json_schema__()
    names = ", ".join(f"`{each}`" for each in schema.get("enum") or schema.get("examples") or ())
    return f"any of {names}" if names and "list[" in str(field.annotation) else names


def _parts(name: str, field: FieldInfo) -> tuple[str, str]:
    """A key's meaning with its choices, and its default."""
    meaning, default = field.description or "", field.default
    if default is None:
        meaning = re.sub(r" \(arXiv:.*\)", "", meaning)
        # A default that depends on other keys closes the description, in brackets.
        match = re.fullmatch(r"(.*?) ?\(((?:[^()]|\([^()]*\))*)\)", meaning)
        meaning, shown = match.groups() if match else (meaning, "")
    elif not isinstance(default, str | int | float):
        shown = ""
    elif "bandwidth" in name:
        shown = f"{default / 1e9:g}GB/s"
    elif default and any(each in _TIMES for each in field.metadata):
        shown = f"{default / 3600:g}h" if default >= 3600 else f"{default}s"
    else:
        shown = str(default).lower()
    return ": ".join(filter(None, (meaning, _choices(name, field)))), shown


def _line(name: str, field: FieldInfo, with_meaning: bool = True) -> str:
    meaning, default = _parts(name, field)
    is_stated = default not in ("", "false", "none", "0", "never", "left out")
    return (
        f"`{name}`" + f" ({default})" * is_stated + f": {meaning}" * bool(meaning and with_meaning)
    )


def common_keys() -> str:
    keys = all_keys(Scenario)
    rows = [f"| `{name}` | {' | '.join(_parts(name, keys[name]))} |\n" for name in COMMON]
    return "| key | meaning | default |\n|---|---|---|\n" + "".join(rows)


def reference() -> str:
    sections: dict[str, list[str]] = {"Top level": []}
    for name, field in all_keys(Scenario).items():
        parent = name.rpartition(".")[0]
        if name in COMMON or name.startswith(_REPEATS):
            continue
        lines = sections.setdefault(f"`{name.partition('.')[0]}`" if parent else "Top level", [])
        if parent.removeprefix("model.") in _FROM_A_CONFIG:
            joint = ", " if " Keys: " in lines[-1] else ". Keys: "
            lines[-1] += joint + _line(name.removeprefix(f"{parent}."), field, with_meaning=False)
        else:
            lines.append(f"- {_line(name, field)}")
    return "".join(
        f"\n### {title}\n\n" + "\n".join(rows) + "\n" for title, rows in sections.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    checks = parser.parse_args().check
    for name, write in (("scenario.md", reference), ("gallery.md", gallery)):
        page = Path(__file__).with_name(name)
        old = page.read_text(encoding="utf-8")
        new = COMMON_TABLE.sub(common_keys(), old[: next(MARK.finditer(old)).end()]) + write()
        if not checks:
            page.write_text(new, encoding="utf-8")
        elif new != old:
            sys.exit(f"docs/{name} is out of date: run `make docs`")
    if not checks:
        draw_pictures()


if __name__ == "__main__":
    main()
