"""YAML or JSON text as plain data, with the line of every key, and plain data as YAML."""

import io
import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from simulator.errors import Problem, ScenarioError, refuse_file

MAX_DEPTH = 20
MAX_VALUES = 20_000  # keys too, with aliases expanded; reading that many takes a second
_LETTERS_A_VALUE = 100  # so that long text counts for what it takes
_PROBLEMS_SHOWN = 50
_COLON = re.compile(r"\s*:")
# A comment, a bracket, or what is roughly one key or value.
_TOKEN = re.compile(r"""#.*|[][{}]|"[^"\n]*"|'[^'\n]*'|[^][{},:\s-][^][{},:#\n]*""")


def parse(text: str, name: str, repeats: list[Problem] | None = None) -> tuple[Any, dict[str, int]]:
    """The data, and the line of each dotted key. `name` stands for the text in messages.

    Keys that are given twice or lack a colon are refused, or else noted in `repeats`.
    """
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        with warnings.catch_warnings(action="ignore"):
            _prescan(text, name)
            root = YAML(typ="safe", pure=True).compose(text)
            reader = _Reader(name, text)
            data = None if root is None else reader.read(root, "", 0)
    except RecursionError:
        cause = f"nests over {MAX_DEPTH} deep"
        raise refuse_file(name, cause, "flatten it") from None
    except ScenarioError:
        raise
    except (YAMLError, ValueError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = str(getattr(error, "problem", None) or str(error).partition("\n")[0])
        fix = _fix(text, cause)
        where = f"{name}:{mark.line + 1}" if mark else name
        raise refuse_file(where, f"is not valid YAML: {cause}", fix) from None
    del reader.problems[_PROBLEMS_SHOWN:]
    if repeats is not None:
        repeats += reader.problems
    elif reader.problems:
        raise ScenarioError(*reader.problems)
    return data, reader.lines


def dump(data: Any, width: int = 100) -> str:
    """Write plain data as YAML, with its keys in their own order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = width
    yaml.dump(data, text)
    return text.getvalue()


def _check_limits(values: int, depth: int, name: str, line: int) -> None:
    if depth > MAX_DEPTH:
        fix = "flatten it, and remove any alias inside its own anchor"
        raise refuse_file(f"{name}:{line}", f"nests over {MAX_DEPTH} deep", fix)
    if values > MAX_VALUES:
        fix = "remove aliases that repeat, or shorten its lists"
        raise refuse_file(f"{name}:{line}", f"expands to over {MAX_VALUES:,} values", fix)


def _prescan(text: str, name: str) -> None:
    """Refuse what is plainly past a limit, which the parser would take seconds to reach."""
    values = depth = 0
    for number, line in enumerate(text.split("\n"), 1):
        for token in _TOKEN.findall(line):
            values += token[0] not in "#]}"
            depth = max(0, depth + (token in "[{") - (token in "]}"))
            _check_limits(values, depth - 1, name, number)


def _fix(text: str, cause: str) -> str:
    if re.search(r"(^|\s)(//|/\*)", text):
        return "start comments with #"
    return (
        "indent with spaces" if "'\\t'" in cause else "check the indentation, brackets and colons"
    )


class _Reader:
    def __init__(self, name: str, text: str) -> None:
        self.lines: dict[str, int] = {}
        self.problems: list[Problem] = []
        self._name, self._text, self._values = name, text, 0

    def read(self, node: Node, key: str, depth: int) -> Any:
        letters = len(key) + (len(node.value) if isinstance(node, ScalarNode) else 0)
        self._values += 1 + letters // _LETTERS_A_VALUE
        _check_limits(self._values, depth, self._name, node.start_mark.line + 1)
        if isinstance(node, ScalarNode):
            return _scalar(node)
        prefix = f"{key}." if key else ""
        if not isinstance(node, MappingNode):
            self.lines |= {f"{prefix}{i}": n.start_mark.line + 1 for i, n in enumerate(node.value)}
            return [self.read(item, f"{prefix}{i}", depth + 1) for i, item in enumerate(node.value)]
        table: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for label, item in node.value:
            name = label.value if isinstance(label, ScalarNode) else "?"
            if name == "<<":
                base = self.read(item, key, depth + 1)
                for each in base if isinstance(base, list) else [base]:
                    merged = (each if isinstance(each, dict) else {name: each}) | merged
                continue
            path = (prefix + name).strip().lower()
            if node.flow_style and not _COLON.match(self._text, label.end_mark.index):
                self.problems.append(self._bare_key(key, name, label))
                continue
            if name in table:
                cause = f"is given twice, also on line {self.lines[path]}"
                self.problems.append(Problem(path, cause, "keep one of them", self._at(label)))
            self.lines[path] = label.start_mark.line + 1
            table[name] = self.read(item, path, depth + 1)
        return merged | table

    def _bare_key(self, key: str, name: str, label: Node) -> Problem:
        """YAML takes `{tp:8}`, and the 024 of `{global: 1,024}`, for keys with no value."""
        fix = "write it as `key: value`, with a space after the colon"
        if name[:1].isdecimal():
            fix = "write numbers with no comma, and put lists in [ ]"
        return Problem(key, f"{name[:60]!r} is read as a key with no value", fix, self._at(label))

    def _at(self, node: Node) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"


def _scalar(node: ScalarNode) -> Any:
    kind, text = str(node.tag).rpartition(":")[2], node.value
    if kind == "null":
        return None
    if kind == "bool":
        return text.lower() in ("true", "yes", "y", "on")
    if kind == "str":  # JSON escapes a character beyond U+FFFF as two, which YAML leaves apart
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    try:
        return {"int": int, "float": float}.get(kind, str)(text)
    except ValueError:
        return text
