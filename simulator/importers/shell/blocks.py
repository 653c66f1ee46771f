"""Branches, loops and groups. Every path that may be taken is followed, and the paths merged."""

import re
from collections.abc import Callable

from simulator.importers.shell import words as expand
from simulator.importers.shell.conditions import Truth, any_of, matches, negated
from simulator.importers.shell.scope import Variables, mentioned
from simulator.importers.shell.state import Call, ShellState
from simulator.importers.shell.syntax import Block, Command, Node
from simulator.importers.shell.unknowns import MARK, unknown, unset

MAX_ROUNDS = 16  # of a loop, followed one by one; what changes after that is unknown

_HAS_ARGUMENTS = re.compile(
    r"(test )?(\$#( (-gt|-ne|>|!=) 0| (-ge|>=) 1| -gt 1)?|(-n )?\$1( ?:-| !=)?)|getopts \S+ \w+"
)

Run = Callable[[list[Node]], Truth]


def run_block(shell: ShellState, block: Block, run: Run) -> Truth:
    """Follow a block, using `run` for the commands in it, and tell whether it succeeds."""
    scope, kind, body = shell.scope, block.kind, block.arms[0][1] if block.arms else []
    if kind == "{":
        return run(body)
    if kind == "!":
        return negated(run(body))
    if kind == "((":
        return _is_nonzero(expand.number(scope, block.head[0]))
    if kind == "function":
        if block not in shell.functions:
            shell.functions.append(block)
        scope.spend(len(shell.functions))
        scope.variables[f"function {block.head[0]}"] = [str(shell.functions.index(block))]
        return True
    if kind in ("(", "|", "&"):
        for part in [body] if kind == "(" else [[node] for node in body]:
            with shell.subshell():
                run(part)
    elif kind in ("if", "case"):
        _branches(shell, block, run)
    elif kind == "redirections":
        forms = re.findall(r"\$\{\w+:?=|\$(?:\(\(|\[).*", " ".join(block.head))
        names = [name for form in forms if expand.ASSIGNS.search(form) for name in mentioned(form)]
        scope.forget(names, f"may be set by a redirection on line {shell.line}")
    elif kind == "unparsed":
        shell.unread.append(f"line {shell.line} could not be parsed")
        why = f"may be set after line {shell.line}, which could not be parsed"
        scope.lost |= dict.fromkeys([*shell.touched_by(block.head[0]), "@", "#"], why)
        shell.passes_exits = True  # any that follows may be under a condition
    elif kind == "flags":
        value = unknown(f"line {shell.line} could not be parsed")
        shell.calls.append(Call([value, *(f"{f}={value}" for f in block.head)], shell.line, {}))
    else:
        _loop(shell, block, run)
    return None


def _is_nonzero(value: str) -> Truth:
    return None if MARK in value else value != "0"


def _branches(shell: ShellState, block: Block, run: Run) -> None:
    scope, why = shell.scope, f"depends on the `{block.kind}` on line {shell.line}"
    subject = expand.text(scope, block.head[0]) if block.head else ""
    outcomes: list[Variables] = []
    falling: list[Variables] = []  # from an arm that ends in `;&`
    is_certain = True
    for (test, body), end in zip(block.arms, block.head[1:] or [";;"] * len(block.arms)):
        if block.kind == "if":
            taken = run(test)
        else:
            patterns = [word for node in test if isinstance(node, Command) for word in node.words]
            scope.spend(len(subject) * len(patterns))
            taken = any_of(matches(subject, expand.pattern(scope, word)) for word in patterns)
        is_certain = shell.is_certain = is_certain and taken is not None
        others = [] if taken else shell.path()
        shell.join(falling + ([] if taken is False else shell.path()), why)
        run(body)
        falling = shell.path() if end == ";&" else []
        outcomes += shell.path() if end == ";;" else []
        shell.join(others + (shell.path() if end == ";;&" else []), why)
    shell.join(outcomes + falling + shell.path(), why)


def _rounds(shell: ShellState, block: Block, run: Run, why: str) -> Callable[[int | None], Truth]:
    """Make the function that starts round n of a loop, or any round, and says if there is one."""
    scope, head = shell.scope, block.head
    if block.kind in ("while", "until"):
        test = block.arms[0][0]
        return lambda _: run(test) if block.kind == "while" else negated(run(test))
    if block.kind == "for ((":
        expand.number(scope, head[0])
        return lambda _: _is_nonzero(expand.number(scope, "".join(head[1:2]).strip() or "1"))
    items = [
        word for raw in (head[2:] if head[1:] else ['"$@"']) for word in expand.words(scope, raw)
    ]
    is_known = block.kind == "for" and not re.search(rf"[{MARK}*?\[]", "".join(items))

    def start(number: int | None) -> Truth:
        if number is None or not is_known:
            scope.forget([head[0]], why)
            return None
        if number < len(items):
            scope.set(head[0], [items[number]])
        return number < len(items)

    return start


def _is_over_no_arguments(shell: ShellState, block: Block) -> bool:
    """Whether a loop goes through the script's own arguments, and it was given none."""
    if shell.scope.get("@") not in (None, [unset("@")]):
        return False
    if block.kind == "for":
        return "".join(block.head[1:]).replace('"', "") in ("", "in$@", "in${@}", "in$*")
    test = re.sub(r'[][(){}";]', " ", block.head[0].replace("${", "$"))
    return block.kind == "while" and bool(_HAS_ARGUMENTS.fullmatch(" ".join(test.split())))


def _loop(shell: ShellState, block: Block, run: Run) -> None:
    """Follow a loop round by round while its test is known, and then until nothing changes."""
    scope, why = shell.scope, f"depends on the loop on line {shell.line}"
    if _is_over_no_arguments(shell, block):
        return
    shell.loops += 1
    place, start = f"{shell.level} {shell.loops}", _rounds(shell, block, run, why)
    ends: list[Variables] = []

    def one_round(number: int | None) -> Truth:
        goes_on = start(number)
        ends.extend([] if goes_on else shell.path())
        shell.is_live &= goes_on is not False
        shell.is_certain = bool(goes_on)
        run(block.arms[0][1])
        shell.join(shell.path() + shell.landed(f"continue {place}"), why)
        if block.kind == "for ((" and shell.is_live:
            expand.number(scope, block.head[-1])
        return goes_on

    number = 0
    while shell.is_live and number < MAX_ROUNDS and one_round(number):
        number += 1
    calls, number = len(shell.calls), 0
    while shell.is_live:
        del shell.calls[calls:]  # the last round stands for them all
        before = scope.snapshot()
        one_round(None)
        shell.join([before, *shell.path()], why)
        after = scope.variables
        changed = [k for k in after if after[k] != before.get(k) and k not in scope.lost]
        shell.is_live, number = bool(changed), number + 1
        if number > MAX_ROUNDS:
            scope.lost |= dict.fromkeys(changed, why)
    shell.join(ends + shell.landed(f"break {place}"), why)
    shell.loops -= 1
