"""The truth of a script's conditions: True, False, or None where the script cannot say."""

import glob
import operator
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from simulator.importers.shell.unknowns import MARK, Unset, reasons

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
    """Tell whether a word matches a pattern, as `words.pattern` gives it."""
    if pattern == "*":
        return True
    return None if MARK in text + pattern or len(pattern) > 400 else fnmatchcase(text, pattern)


def holds(words: list[str], is_double: bool) -> Truth:
    """Evaluate the expanded words inside `[ ... ]`, or inside `[[ ... ]]` if `is_double`."""
    if "(" in words or not words:
        return None if words else False
    both, either = ("&&", "||") if is_double else ("-a", "-o")
    return any_of(
        all_of(_simple(test, is_double) for test in _parts(part, both))
        for part in _parts(words, either)
    )


def _parts(words: list[str], separator: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word == separator:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def _simple(words: list[str], is_double: bool) -> Truth:
    match words:
        case ["!", *rest] if 1 <= len(rest) <= 3 and rest[0] not in ("=", "==", "!="):
            return negated(_simple(rest, is_double))
        case ["-z", text]:
            return _is_empty(text)
        case ["-n", text] | [text]:
            return negated(_is_empty(text))
        case [left, "=" | "==" | "!=" as test, right]:
            is_same = matches(left, right if is_double else glob.escape(right))
            return negated(is_same) if test == "!=" else is_same
        case [left, test, right] if test in _COMPARISONS:
            if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", side) for side in (left, right)):
                return bool(_COMPARISONS[test](int(left), int(right)))
    return None


def _is_empty(text: str) -> Truth:
    """Testing an unset variable for emptiness is the long way to write `${NAME:-default}`."""
    if MARK not in text:
        return not text
    is_bare = not "".join(text.split(MARK)[::2])
    all_unset = is_bare and all(isinstance(why, Unset) for why in reasons(text))
    return True if all_unset else None
