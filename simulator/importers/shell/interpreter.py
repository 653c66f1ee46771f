"""The commands that a bash script would run, found by reading it. Nothing is executed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from simulator.errors import Problem, ScenarioError
from simulator.importers.shell.conditions import Truth, all_of, any_of, holds, matches, negated
from simulator.importers.shell.syntax import (
    ARRAY,
    MAX_DEPTH,
    Block,
    Command,
    Node,
    ShellError,
    parse,
    tokens,
    too_deep,
)
from simulator.importers.shell.unknowns import MARK, is_flag, merged, readable, unknown
from simulator.importers.shell.words import Scope, split

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\[[^\]]*\])?(\+?)=(.*)", re.ASCII | re.S)
_SUM = re.compile(r"\s*+([A-Za-z_]\w*+)\s*+([-+*/]?)=(?!=)(.*)", re.ASCII | re.S)
_DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_SHELLS = ("bash", "sh", "zsh")


class Call(NamedTuple):
    """A command that the script would run, with its words expanded."""

    words: list[str]
    line: int
    environment: dict[str, str]


@dataclass
class ShellState:
    """The variables, functions and commands that reading a script has found so far."""

    scope: Scope
    calls: list[Call] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # other files that it takes settings from
    functions: dict[str, list[Node]] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    line: int = 0


def read_script(text: str, name: str, variables: Mapping[str, str]) -> ShellState:
    """Follow a bash script from the given variables, and collect the commands that it would run."""
    shell = ShellState(Scope({key: [value] for key, value in variables.items()}))
    shell.exported.update(variables)
    if arguments := [variables[key] for key in map(str, range(1, 100)) if key in variables]:
        shell.scope.variables["@"] = arguments
    try:
        _run(shell, parse(text), 0)
    except ShellError as error:
        line = shell.line or error.line
        where = f"{name}:{line}" if line else name
        raise ScenarioError(Problem("", error.cause, error.fix, where)) from None
    return shell


def _run(shell: ShellState, nodes: list[Node], depth: int, line: int = 0) -> Truth:
    """Whether the last command succeeds. `line` stands in for those of text that is evaluated."""
    if depth > MAX_DEPTH:
        raise too_deep()
    status: Truth = True
    for node in nodes:
        shell.line = line or node.line
        shell.scope.spend(0)
        runs = {"&&": status, "||": negated(status)}.get(node.after, True)
        if runs is False:
            continue
        before = _snapshot(shell) if runs is None else None
        why = f"depends on the test on line {shell.line}"
        if isinstance(node, Command):
            own = _command(shell, node, depth + 1)
        else:
            own = _block(shell, node, depth + 1)
        if before is None:
            status = own
        else:
            shell.scope.variables = _merged_variables(shell, before, shell.scope.variables, why)
            status = (all_of if node.after == "&&" else any_of)([status, own])
    return status


def _snapshot(shell: ShellState) -> dict[str, list[str]]:
    shell.scope.spend(len(shell.scope.variables))
    return dict(shell.scope.variables)


def _merged_variables(
    shell: ShellState, one: dict[str, list[str]], other: dict[str, list[str]], why: str
) -> dict[str, list[str]]:
    """Merge the variables of two branches, either of which may have been taken."""
    shell.scope.spend(len(one) + len(other))
    both = one | other
    for name in both:
        first, second = one.get(name, []), other.get(name, [])
        if first is not second and first != second:
            sides = [split(" ".join(items)) for items in (first, second)]
            words = merged(sides[0], sides[1], f"${name} {why}") or [""]
            shell.scope.spend(sum(len(word) + 20 for word in sides[0] + sides[1] + words))
            both[name] = words if max(len(first), len(second)) > 1 else [" ".join(words)]
    return both


def _block(shell: ShellState, block: Block, depth: int) -> Truth:
    scope, body = shell.scope, block.arms[0][1] if block.arms else []
    if block.kind == "function":
        shell.functions[block.head[0]] = body
    elif block.kind == "{":
        return _run(shell, body, depth)
    elif block.kind == "(":
        before, status = _snapshot(shell), _run(shell, body, depth)
        scope.variables = before
        return status
    elif block.kind in ("if", "case"):
        _branches(shell, block, depth)
    else:
        why, before = f"depends on the loop on line {block.line}", _snapshot(shell)
        items = [word for raw in block.head[2:] for word in scope.words(raw)]
        once = block.kind == "for" and len(items) == 1 and not re.search("[\0{*]", items[0])
        if block.kind == "for" and block.head:
            name = block.head[0]
            given = before.get(name, [unknown(f"${name} {why}")])
            scope.variables[name] = items if once else given
        # A loop over the script's own arguments does nothing unless it was given some.
        if not re.search(r"\$\{?[#@1]|getopts", " ".join(block.head)) or "@" in before:
            _run(shell, body, depth)
        if block.kind != "for":
            scope.variables = _merged_variables(shell, before, scope.variables, why)
    return True


def _branches(shell: ShellState, block: Block, depth: int) -> None:
    """Follows every arm that may be taken, and keeps what they agree on."""
    scope, outcomes = shell.scope, []
    subject = scope.text("".join(block.head))
    for test, body in block.arms:
        if block.kind == "if":
            taken = _run(shell, test, depth)
        else:
            patterns = [w for node in test if isinstance(node, Command) for w in node.words]
            scope.spend(len(subject) * len(patterns))
            taken = any_of(matches(subject, scope.text(pattern)) for pattern in patterns)
        if taken is False:
            continue
        before = _snapshot(shell)
        _run(shell, body, depth)
        if not any(isinstance(node, Command) and node.words[0] == "exit" for node in body):
            outcomes.append(scope.variables)
        scope.variables = before
        if taken:
            break
    else:
        outcomes.append(scope.variables)
    why = f"depends on the `{block.kind}` on line {block.line}"
    if outcomes:
        scope.variables = reduce(lambda a, b: _merged_variables(shell, a, b, why), outcomes)


def _command(shell: ShellState, command: Command, depth: int) -> Truth:
    scope, raw = shell.scope, command.words
    if raw[0] == "!":
        return negated(_run(shell, [Command(raw[1:] or [":"], command.line, "")], depth))
    if raw[0] in ("[", "[[", "test"):
        return holds([scope.text(word) for word in raw[1:] if word not in ("]", "]]")])
    if raw[0].startswith("(("):
        return _sum(scope, raw[0][2:-2])
    if raw[0] == "let":
        return all_of([_sum(scope, scope.text(word)) for word in raw[1:]])
    words: list[str] = []
    for word in raw:
        if (words and words[0] not in _DECLARATIONS) or not _assign(scope, word):
            words += scope.words(word)
    if words and words[0] not in _DECLARATIONS[1:]:
        shell.exported.update(word.partition("=")[0] for word in raw)
    return _call(shell, words, depth) if words else True


def _sum(scope: Scope, expression: str) -> Truth:
    if parts := _SUM.fullmatch(expression):
        name, operator, right = parts.groups()
        value = scope.number(f"{name}{operator}({right})" if operator else right)
        scope.variables[name] = [value]
    else:
        value = scope.number(expression)
    return None if MARK in value else value != "0"


def _assign(scope: Scope, word: str) -> bool:
    if not (parts := _ASSIGNMENT.fullmatch(word)):
        return False
    name, index, appends, raw = parts.groups()
    old = scope.variables.get(name, []) if appends or index else []
    scope.spend(len(word) + sum(len(item) + 1 for item in old))
    # `ARGS="$ARGS --flag"` starts from nothing if ARGS is unset.
    if name not in scope.variables and re.search(rf"\$\{{?{name}(\}}|\[@\]\}}|)[ \n\"]", raw):
        scope.variables[name] = [] if "--" in raw else [unknown(f"${name} is not set")]
    if ARRAY.match(word):
        inside = [token.text for token in tokens(raw[1:-1]) if token.is_word]
        new = old + [item for each in inside for item in scope.words(each)]
    elif index:
        place = scope.number(index[1:-1])
        at = int(place) if place.isdecimal() else len(old)
        new = [*old[:at], scope.text(raw), *old[at + 1 :]]
    else:
        new = ["".join(old[:1]) + scope.text(raw), *old[1:]]
    scope.variables[name] = new
    return True


def _call(shell: ShellState, words: list[str], depth: int) -> Truth:
    program, variables = words[0], shell.scope.variables
    if MARK in program and len(words) == 1:
        return None
    if program in ("true", "false"):
        return program == "true"
    if program in shell.functions:
        outer = {key: variables.pop(key) for key in _snapshot(shell) if _is_argument(key)}
        variables |= {str(n): [word] for n, word in enumerate(words[1:], 1)} | {"@": words[1:]}
        status = _run(shell, shell.functions[program], depth)
        own = _snapshot(shell).items()
        shell.scope.variables = {k: v for k, v in own if not _is_argument(k)} | outer
        return status
    if program == "unset":
        variables |= {name: [] for name in words[1:]}
    elif program in ("source", "."):
        shell.unread.append(f"line {shell.line}: {readable(' '.join(words[:2]))} is not followed")
    elif program == "eval":
        _evaluate(shell, " ".join(words[1:]), depth)
    elif is_flag(program) and shell.calls:  # pasted without its backslashes
        shell.calls[-1].words.extend(words)
    elif program not in ("echo", "printf", *_DECLARATIONS):
        inner = next((i for i in range(2, len(words)) if _is_inline(words, i)), len(words))
        seen = {k: v[0] for k, v in variables.items() if v and k in shell.exported}
        shell.calls.append(Call(words[:inner], shell.line, seen))
        if inner < len(words):
            _evaluate(shell, words[inner], depth)
    else:
        return True
    return None


def _is_argument(name: str) -> bool:
    return name.isdecimal() or name == "@"


def _is_inline(words: list[str], i: int) -> bool:
    """Whether this word is the script of a `bash -c`."""
    is_option = words[i - 1].startswith("-") and words[i - 1].endswith("c")
    return is_option and words[i - 2].rpartition("/")[2] in _SHELLS


def _evaluate(shell: ShellState, text: str, depth: int) -> None:
    shell.scope.spend(5 * len(text))
    _run(shell, parse(text), depth, shell.line)
