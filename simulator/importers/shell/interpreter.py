"""The commands that a bash script would run, found by reading it. Nothing is executed.

Whatever is not followed makes the variables that it may touch unknown.
"""

import re
from collections.abc import Mapping

from simulator.errors import refuse_file
from simulator.importers.shell import builtins
from simulator.importers.shell import words as expand
from simulator.importers.shell.blocks import run_block
from simulator.importers.shell.builtins import ASSIGNMENT, DECLARATIONS
from simulator.importers.shell.conditions import Truth, all_of, any_of, holds, negated
from simulator.importers.shell.quoting import MAX_DEPTH, ShellError, too_deep
from simulator.importers.shell.scope import BLANKS, Scope
from simulator.importers.shell.state import Call, ShellState
from simulator.importers.shell.syntax import Block, Node, parse
from simulator.importers.shell.unknowns import MARK, is_flag, readable, unset

__all__ = ["Call", "ShellState", "read_script"]

_SHELLS = ("bash", "sh", "zsh")
# Code that sets up Python or the machine, and is taken to leave the job's settings alone.
_SETUP = re.compile(
    r"[ /]activate |conda\.sh|(conda|mamba)'? '?shell|/\.(bashrc|bash_profile|profile) | /etc/"
    r"|Ascend/\S*set_env\.sh|/setvars\.sh|[mM]odules/init"
)


def read_script(
    text: str, name: str, variables: Mapping[str, str], passes_exits: bool = False
) -> ShellState:
    """Follow a bash script from the given variables, and collect the commands that it would run.

    With `passes_exits`, go on past an `exit` that is certain, such as one for a missing path.
    """
    scope = Scope({"IFS": [BLANKS]}, frozenset(variables))
    for key in filter(str.isidentifier, variables):
        scope.variables |= {key: [variables[key]], f"export {key}": ["yes"]}
    if count := max((n for n in range(1, 100) if str(n) in variables), default=0):
        given = [variables.get(str(n + 1), unset(n + 1)) for n in range(count)]
        builtins.set_arguments(scope, given, True)
    shell = ShellState(scope, passes_exits)
    try:
        scope.spend(len(text))
        _run(shell, parse(text), 0)
    except ShellError as error:
        line = shell.line or error.line
        where = f"{name}:{line}" if line else name
        raise refuse_file(where, error.cause, error.fix) from None
    return shell


def _run(shell: ShellState, nodes: list[Node], depth: int, line: int = 0) -> Truth:
    """Whether the last command succeeds. `line` stands in for those of text that is evaluated."""
    if depth > MAX_DEPTH:
        raise too_deep()
    status: Truth = True
    for node in nodes:
        runs = {"&&": status, "||": negated(status)}.get(node.after, True)
        if runs is False or not shell.is_live:
            continue
        shell.line = line or node.line
        shell.scope.spend(0)
        why, was_certain = f"depends on the test on line {shell.line}", shell.is_certain
        skipped = [] if runs else shell.path()
        shell.is_certain = bool(runs) and (was_certain or bool(node.after))
        if isinstance(node, Block):
            own = run_block(shell, node, lambda inner: _run(shell, inner, depth + 1, line))
        else:
            own = _command(shell, node.words, depth + 1)
        shell.is_certain = was_certain
        if skipped:
            shell.join(skipped + shell.path(), why)
        status = own if runs else (all_of if node.after == "&&" else any_of)([status, own])
    return status


def _command(shell: ShellState, raw: list[str], depth: int) -> Truth:
    scope = shell.scope
    count = next((i for i, word in enumerate(raw) if not ASSIGNMENT.fullmatch(word)), len(raw))
    assignments, rest = raw[:count], raw[count:]
    program = rest[0] if rest else ""
    if program == "[[":
        return _double_test(shell, rest[1:-1])
    if program in DECLARATIONS:
        scope.forget([re.split(r"\W", word)[0] for word in assignments], f"precedes `{program}`")
        builtins.declare(scope, program, rest[1:], shell.level, _where(shell, program))
        return True
    each = [expand.words(scope, word) for word in rest]
    words = [word for expanded in each for word in expanded]
    is_counted = all(
        MARK not in "".join(expanded) or re.fullmatch(r'"[^"@]*"', word)
        for word, expanded in zip(rest, each)
    )
    before: dict[str, list[str] | None] = {}
    for word in assignments:
        name, items = builtins.assigned(scope, word)
        for key in (name, f"export {name}") if words else ():
            before.setdefault(key, scope.variables.get(key))
        scope.set(name, items)
        scope.variables |= {f"export {name}": ["yes"]} if words else {}
    if not words:
        return None if re.search(r"\$\((?!\()|`", "".join(raw)) else True
    during = {key: scope.variables[key] for key in before}
    jumps, line = len(shell.jumps), shell.line
    touched = shell.touched_by(program) if before else []
    status = _call(shell, words, is_counted, depth)
    for key, old in before.items():
        is_changed = scope.variables.get(key) != during[key] or key in touched
        builtins.restore(scope, key, old)
        why = f"is assigned before the command on line {line}, which may keep it"
        if len(shell.jumps) > jumps or (program == "eval" and shell.level):
            scope.lost[key] = why
        elif is_changed and key.isidentifier():
            scope.forget([key], why)
    return status


def _where(shell: ShellState, program: str) -> str:
    return f"the `{program}` on line {shell.line}"


def _double_test(shell: ShellState, raw: list[str]) -> Truth:
    if re.search(r"\$\{\w+:?=|\+\+|--\W|\(\(.*=", code := " ".join(raw)):
        shell.scope.forget(shell.touched_by(code), f"may be set by {_where(shell, '[[')}")
        return None
    words = [
        (expand.pattern if before in ("=", "==", "!=") else expand.text)(shell.scope, word)
        for before, word in zip(["", *raw], raw)
    ]
    # Operators count only where they are written, not where a variable holds one.
    is_plain = all(w == r or not re.fullmatch(r"[!(]|&&|\|\|", w) for w, r in zip(words, raw))
    return holds(words, True) if is_plain else None


def _call(shell: ShellState, words: list[str], is_counted: bool, depth: int) -> Truth:
    scope, program = shell.scope, words[0]
    where = _where(shell, readable(program))
    if defined := scope.variables.get(f"function {program}"):
        if defined[0].isdecimal():
            return _function(shell, shell.functions[int(defined[0])], words, is_counted, depth)
        scope.forget(shell.touched_by(program), f"may be set by {where}")
    while program in ("command", "builtin") and words[1:] and not words[1].startswith("-"):
        program, words = words[1], words[1:]
    if MARK in program and shell.functions:
        scope.forget(shell.touched_by(shell.functions[0].head[0]), f"may be set by {where}")
    if program in ("true", "false", ":", "echo"):
        return program != "false"
    if program in ("[", "test"):
        inside = words[1:-1] if program == "[" else words[1:]
        is_sound = (is_counted or "-n" not in inside) and (program != "[" or words[-1] == "]")
        return holds(inside, False) if is_sound else None
    if program == "let":
        values = [expand.number(scope, word) for word in words[1:]] or ["0"]
        return None if MARK in values[-1] else values[-1] != "0"
    if program == "eval":
        return _evaluate(shell, " ".join(words[1:]), depth)
    if program in DECLARATIONS:
        quoted = ["'" + word.replace("'", "'\\''") + "'" for word in words[1:]]
        builtins.declare(scope, program, quoted, shell.level, where)
    elif program in ("exit", "return", "break", "continue"):
        _jump(shell, program, "".join(words[1:2]))
    elif program in ("source", "."):
        _not_followed(shell, " ".join(words[:2]))
    elif program == "trap":
        if {"DEBUG", "RETURN", "ERR"} & {word.upper() for word in words[2:]}:
            scope.lost |= dict.fromkeys(shell.touched_by(words[1]), f"may be set by {where}")
    elif is_flag(program) and shell.calls:  # pasted without its backslashes
        shell.calls[-1].words.extend(words)
    elif not builtins.change_variables(scope, words, shell.level, where) and program != "printf":
        _external(shell, words, depth)
    return None


def _function(
    shell: ShellState, function: Block, words: list[str], is_counted: bool, depth: int
) -> Truth:
    scope, loops, shell.loops = shell.scope, shell.loops, 0
    outer = {key: scope.variables.get(key) for key in "@#"}
    builtins.set_arguments(scope, words[1:], is_counted)
    shell.level += 1
    status = _run(shell, function.arms[0][1], depth)
    returns = shell.landed(f"return {shell.level}")
    shell.join(shell.path() + returns, f"depends on where `{words[0]}` returns")
    builtins.leave_function(scope, shell.level)
    shell.level, shell.loops = shell.level - 1, loops
    for key, items in outer.items():
        builtins.restore(scope, key, items)
    return None if returns else status


def _jump(shell: ShellState, program: str, count: str) -> None:
    if program == "exit":
        shell.is_live = shell.passes_exits and shell.is_certain
    elif program == "return" and shell.level:
        shell.jump(f"return {shell.level}")
    elif program != "return" and shell.loops:
        is_known = re.fullmatch("[1-9]?", count)
        for out in [min(int(count or 1), shell.loops)] if is_known else range(1, shell.loops + 1):
            shell.is_live = True
            shell.jump(f"{program} {shell.level} {shell.loops + 1 - out}")


def _not_followed(shell: ShellState, code: str) -> None:
    note = f"line {shell.line}: {readable(code)} is not followed"
    shell.unread += [] if note in shell.unread else [note]
    if not _SETUP.search(note):
        shell.scope.forget_all(f"`{readable(code)[:60]}` on line {shell.line}")


def _external(shell: ShellState, words: list[str], depth: int) -> None:
    """Record a command, and follow the script that it gives to a `bash -c`."""
    if words == ["exec"] or (MARK in words[0] and len(words) == 1):
        return
    replaces = words[0] == "exec"
    words, environment = words[replaces:], shell.scope.environment()
    if words[0] == "env":
        while words[1:] and (parts := ASSIGNMENT.fullmatch(words[1])):
            environment[parts[1]], words = parts[4], words[1:]
        words = words[1:] or words
    inner = next((i for i in range(2, len(words)) if _is_inline(words, i)), len(words))
    shell.calls.append(Call(words[:inner], shell.line, environment))
    if inner < len(words):
        with shell.subshell():
            kept = {
                k: v
                for k, v in shell.scope.variables.items()
                if k.startswith(("function ", "any "))
            }
            shell.scope.variables = kept | {"IFS": [BLANKS]}
            for name, value in environment.items():
                shell.scope.variables |= {name: [value], f"export {name}": ["yes"]}
            builtins.set_arguments(shell.scope, words[inner + 2 :], False)
            _evaluate(shell, words[inner], depth)
    if replaces:
        _jump(shell, "exit", "")


def _is_inline(words: list[str], i: int) -> bool:
    """Whether this word is the script of a `bash -c`."""
    is_option = words[i - 1].startswith("-") and words[i - 1].endswith("c")
    return is_option and words[i - 2].rpartition("/")[2] in _SHELLS


def _evaluate(shell: ShellState, text: str, depth: int) -> Truth:
    shell.scope.spend(5 * len(text))
    line, status = shell.line, _run(shell, parse(text), depth, shell.line)
    # Where a command or the name of a variable is unknown, so is what it assigns.
    if re.search(f"(^|[;\n])[ \t]*+{MARK}[^{MARK}]*+{MARK}(\\w*+=|[ \t]*+($|[;\n]))", text):
        shell.line = line
        _not_followed(shell, f"eval {text[:400]}")
    return status
