"""The truth of a script's conditions: True, False, or None where the script cannot say."""

import operator
import re
from collections.abc import Iterable

from simulator.importers.shell.unknowns import MARK, reasons

Truth = bool | None

_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]
}


def negated(truth: Truth) -> Truth:
    """Return the logical not of a truth value. Unknown stays unknown."""
    return None if truth is None else not truth


def any_of(truths: Iterable[Truth]) -> Truth:
    """Return the logical or: true if any is true, and otherwise unknown if any is unknown."""
    found = set(truths)
    return True if True in found else None if None in found else False


def all_of(truths: Iterable[Truth]) -> Truth:
    """Return the logical and: false if any is false, and otherwise unknown if any is unknown."""
    return negated(any_of(map(negated, truths)))


def matches(text: str, pattern: str) -> Truth:
    """Tell whether a word matches a shell pattern made of plain text and `*`."""
    if pattern == "*":
        return True
    if MARK in text + pattern or re.search(r"[?\[]", pattern):
        return None
    first, *rest = pattern.split("*")
    if not rest or not text.startswith(first):
        return text == pattern
    position = len(first)
    for part in rest[:-1]:
        if (found := text.find(part, position)) < 0:
            return False
        position = found + len(part)
    return text[position:].endswith(rest[-1])


def holds(words: list[str]) -> Truth:
    """Evaluate the words inside `[ ... ]` or `[[ ... ]]`, which are already expanded."""
    if "(" in words:
        return None
    return any_of(
        all_of(map(_simple, _parts(either, ("-a", "&&")))) for either in _parts(words, ("-o", "||"))
    )


def _parts(words: list[str], separators: tuple[str, ...]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word in separators:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def _simple(words: list[str]) -> Truth:
    match words:
        case ["!", *rest] if len(rest) <= 3:
            return negated(_simple(rest))
        case ["-z", text]:
            return _is_empty(text)
        case ["-n", text] | [text]:
            return negated(_is_empty(text))
        case [left, "=" | "==", right]:
            return matches(left, right)
        case [left, "!=", right]:
            return negated(matches(left, right))
        case [left, test, right] if test in _COMPARISONS:
            if all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (left, right)):
                return bool(_COMPARISONS[test](int(left), int(right)))
    return None


def _is_empty(text: str) -> Truth:
    """Testing an unset variable for emptiness is the long way to write `${NAME:-default}`."""
    if MARK not in text:
        return not text
    is_unset = text[0] == text[-1] == MARK and all(r.endswith("is not set") for r in reasons(text))
    return True if is_unset else None
