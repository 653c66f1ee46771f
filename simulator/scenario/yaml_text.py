"""YAML or JSON text as plain data, with the line of every key."""

import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from simulator.errors import Problem, ScenarioError

MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases expanded


def parse(text: str, name: str) -> tuple[Any, dict[str, int]]:
    """The data, and the line of each dotted key. `name` stands for the text in messages."""
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        with warnings.catch_warnings(action="ignore"):
            root = YAML(typ="safe", pure=True).compose(text)
    except RecursionError:
        raise ScenarioError(Problem("", "is nested too deeply", "flatten it", name)) from None
    except (YAMLError, ValueError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = str(getattr(error, "problem", None) or str(error).partition("\n")[0])
        fix = _fix(text, cause)
        where = f"{name}:{mark.line + 1}" if mark else name
        raise ScenarioError(Problem("", f"is not valid YAML: {cause}", fix, where)) from None
    reader = _Reader(name)
    data = None if root is None else reader.read(root, "", 0)
    if reader.problems:
        raise ScenarioError(*reader.problems)
    return data, reader.lines


def _fix(text: str, cause: str) -> str:
    if re.search(r"^\s*```", text, re.M):
        return "remove the ``` lines"
    if re.search(r"(^|\s)(//|/\*)", text):
        return "start comments with #"
    return (
        "indent with spaces" if "'\\t'" in cause else "check the indentation, brackets and colons"
    )


class _Reader:
    def __init__(self, name: str) -> None:
        self.lines: dict[str, int] = {}
        self.problems: list[Problem] = []
        self._name, self._values = name, 0

    def read(self, node: Node, key: str, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            cause = f"nests over {MAX_DEPTH} deep, or expands to over {MAX_VALUES:,} values"
            raise ScenarioError(Problem("", cause, "remove aliases that repeat", self._at(node)))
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
            if name in table:
                cause = f"is given twice, first on line {self.lines[path]}"
                self.problems.append(Problem(path, cause, "keep one of them", self._at(label)))
            self.lines[path] = label.start_mark.line + 1
            table[name] = self.read(item, path, depth + 1)
        return merged | table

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
