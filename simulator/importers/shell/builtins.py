"""Assignments, and the built-in commands that change variables."""

import re

from simulator.importers.shell import words as expand
from simulator.importers.shell.scope import NAME, Scope
from simulator.importers.shell.syntax import array_items
from simulator.importers.shell.unknowns import MARK, unknown

ASSIGNMENT = re.compile(rf"({NAME})(\[[^\]]*\])?(\+?)=(.*)", re.S)
DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
# Commands that assign to the names among their words, and to these.
_READERS = {
    "read": ["REPLY"],
    "mapfile": ["MAPFILE"],
    "readarray": ["MAPFILE"],
    "getopts": ["OPTARG", "OPTIND"],
    "wait": [],
}
_NEVER_SET = [MARK]  # saved for a local variable that hides none


def assigned(scope: Scope, word: str) -> tuple[str, list[str]]:
    """Work out the name and the new items of an assignment, without making it."""
    parts = ASSIGNMENT.fullmatch(word)
    assert parts
    name, index, appends, raw = parts.groups()
    # `ARGS="$ARGS --flag"` starts from nothing if ARGS is unset.
    extends = "--" in raw and re.search(rf"\$\{{?{name}(\}}|\[@\]\}}|)[ \n\"]", raw)
    if extends and scope.get(name) is None:
        scope.variables[name] = []
    unfollowed = [unknown(f"${name} is assigned in a way that is not followed")]
    if index or raw.startswith("("):
        scope.variables[f"array {name}"] = ["yes"]
    if raw.startswith("("):
        scope.spend(5 * len(raw))
        inside = array_items(raw)
        if inside is None or any(re.match(r"\[[^\]]*\]\+?=", item) for item in inside):
            return name, unfollowed + [f"{f}={unfollowed[0]}" for f in re.findall(r"--[\w-]+", raw)]
        new = [item for each in inside for item in expand.words(scope, each)]
        return name, (scope.get(name) or []) + new if appends else new
    value, old = expand.text(scope, raw), scope.get(name) or []
    place = expand.number(scope, index[1:-1]) if index else "0"
    at = int(place) if place.isdecimal() else len(old) + 1
    if at > len(old) or (at and MARK in "".join(old)):
        return name, unfollowed
    if len(old) == 1 and MARK in old[0] and f"array {name}" in scope.variables:
        old = old + unfollowed  # it may have more items, which stay
    return name, [*old[:at], "".join(old[at : at + 1] if appends else []) + value, *old[at + 1 :]]


def declare(scope: Scope, program: str, raw: list[str], level: int, where: str) -> None:
    """Follow `export`, `local` and the like, in a function `level` calls deep."""
    options = ""
    found: list[tuple[str, list[str] | None]] = []
    for word in raw:  # all are expanded before any is assigned
        if ASSIGNMENT.fullmatch(word):
            found.append(assigned(scope, word))
            continue
        for text in expand.words(scope, word):
            name, equals, value = text.partition("=")
            if text.startswith(("-", "+")):
                options += text
            elif MARK in name:
                scope.forget_all(where)
            elif name.isidentifier() and not value.startswith("("):
                found.append((name, [value] if equals else None))
            else:
                scope.forget(re.findall(NAME, name)[:1], f"is set by {where}")
    if set(options) & set("fFp"):
        return
    is_local = level and program in ("local", "declare", "typeset") and "g" not in options
    for name, items in found:
        variables, saved = scope.variables, f"local {level} {name}"
        is_hidden = "g" in options and any(
            f"local {n + 1} {name}" in variables for n in range(level)
        )
        if program == "export" and "n" in options:
            variables[f"export {name}"] = []
        elif set(options) - set("-agrx") or is_hidden:  # integers, references, maps and so on
            targets = (items or [MARK]) if "n" in options else []
            for target in [name, *targets]:
                scope.lost["*" if MARK in target else target.partition("[")[0]] = (
                    f"is changed by {where}"
                )
        if is_local and saved not in variables:
            variables[saved] = variables.get(name, _NEVER_SET)
            variables[f"local {level} export {name}"] = variables.get(f"export {name}", _NEVER_SET)
            is_plain = any(word.startswith(f"{name}=") for word in raw)
            if items is None and not variables.get(f"export {name}"):
                items = []
            elif not is_plain or items is None:
                items = [unknown(f"${name} is declared by {where}")]
            elif not any(word.startswith(f"{name}=(") for word in raw):
                items = items[:1]
        if items is not None:
            scope.set(name, items)
        if (program == "export" and "n" not in options) or "x" in options:
            variables[f"export {name}"] = ["yes"]
        if (program == "readonly" or "r" in options) and not is_local:
            variables[f"readonly {name}"] = ["yes"]


def leave_function(scope: Scope, level: int) -> None:
    """Give back the values that a function's local variables hid."""
    for key in scope.snapshot():
        if key.startswith(f"local {level} "):
            name, items = key.split(" ", 2)[2], scope.variables.pop(key)
            restore(scope, name, None if items == _NEVER_SET else items)


def restore(scope: Scope, name: str, items: list[str] | None) -> None:
    """Put back an earlier value of a variable. None means that it had never been set."""
    if items is None:
        scope.variables.pop(name, None)
    else:
        scope.variables[name] = items


def set_arguments(scope: Scope, items: list[str], is_counted: bool) -> None:
    """Set `$1`, `$2` and so on. `is_counted` says that each unknown item is exactly one word."""
    is_counted = is_counted or MARK not in "".join(items)
    count = str(len(items)) if is_counted else unknown("the number of arguments is unknown")
    scope.variables |= {"@": items, "#": [count]}


def change_variables(scope: Scope, words: list[str], level: int, where: str) -> bool:
    """Follow a built-in command that changes variables. Return False for any other command."""
    program, arguments, why = words[0], words[1:], f"is set by {where}"
    if program in _READERS or (program == "printf" and "".join(arguments).startswith("-v")):
        names = arguments[:2] if program == "printf" else arguments
        if program != "wait" and any(name[:1] == MARK for name in names[-1:]):
            scope.forget_all(where)
        found = (re.fullmatch(rf"(?:-\w*?[av])?({NAME})(\[.*)?", name) for name in names)
        names = [name[1] for name in found if name]
        scope.forget(names + _READERS.get(program, []), why)
        if program in ("mapfile", "readarray") or re.search(r"(^| )-\w*a", " ".join(arguments)):
            scope.variables |= {f"array {name}": ["yes"] for name in names}
    elif program == "unset":
        _unset(scope, arguments, level, where)
    elif program == "shift":
        _shift(scope, "".join(arguments) or "1", where)
    elif program == "set":
        _set(scope, arguments)
    elif program == "shopt" and {"lastpipe", "nocasematch", "expand_aliases"} & set(arguments):
        scope.lost["*"] = f"depends on {where}"
    else:
        return False
    return True


def _unset(scope: Scope, arguments: list[str], level: int, where: str) -> None:
    for word in arguments:
        name = word.partition("[")[0]
        if MARK in name:
            scope.forget_all(where)
        elif "-f" in arguments or (
            scope.get(name) is None and f"function {name}" in scope.variables
        ):
            scope.variables.pop(f"function {name}", None)
        elif any(f"local {outer} {name}" in scope.variables for outer in range(level)):
            scope.lost[name] = f"is uncovered by {where}"
        elif name != word:
            scope.forget([name], f"is changed by {where}")
        elif name.isidentifier():
            scope.set(name, [])
            scope.variables.pop(f"export {name}", None)


def _shift(scope: Scope, by: str, where: str) -> None:
    items, count = scope.get("@"), "".join(scope.get("#") or [MARK])
    if items is None:
        return
    if not re.fullmatch("[0-9]{1,9}", by) or (MARK in count and MARK in "".join(items[: int(by)])):
        scope.forget("@#", f"is shifted by {where}")
    elif int(by) <= len(items):
        set_arguments(scope, items[int(by) :], MARK not in count)
    elif MARK in count:
        scope.forget("@#", f"is shifted by {where}")


def _set(scope: Scope, arguments: list[str]) -> None:
    rest = list(arguments)
    while rest and rest[0].startswith(("-", "+")) and rest[0] != "--":
        option = rest.pop(0)
        name = rest.pop(0) if option.endswith("o") and rest else ""
        if "a" in option or name == "allexport":
            scope.variables["export *"] = ["yes"] if option[0] == "-" else []
    if rest:
        set_arguments(scope, rest[rest[0] == "--" :], False)
