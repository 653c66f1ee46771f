"""Values that a script alone does not settle. They travel inside words, between NUL marks."""

import re

MARK = "\0"  # which no text file holds
_MARKED = re.compile("\0([^\0]*)\0")


class Unresolved(Exception):
    """A value that the file does not give. The message says why."""


def unknown(why: str) -> str:
    """One word, whatever splitting and quoting it goes through later."""
    return MARK + why.replace(MARK, "")[:160].encode(errors="replace").hex() + MARK


def reasons(text: str) -> list[str]:
    return list(dict.fromkeys(map(_decoded, _MARKED.findall(text))))


def readable(text: str) -> str:
    return _MARKED.sub(lambda found: f"<{_decoded(found[1])}>", text).replace(MARK, "")


def _decoded(digits: str) -> str:
    try:
        return bytes.fromhex(digits).decode(errors="replace")
    except ValueError:
        return "a value that cannot be read"


def is_flag(word: str) -> bool:
    return word.startswith("--") and word[2:3].isalpha()


def merged(one: list[str], other: list[str], why: str) -> list[str]:
    """The words of two alternatives: what both say, with the flags that differ left unknown."""
    first, second = _groups(one), _groups(other)
    shared = set(first) & set(second)
    words: list[str] = []
    for group in first + [group for group in second if group not in shared]:
        if group in shared:
            words += group
        elif is_flag(group[0]):
            words.append(f"{group[0].partition('=')[0]}={unknown(why)}")
        elif words[-1:] != [unknown(why)]:
            words.append(unknown(why))
    return words


def _groups(words: list[str]) -> list[tuple[str, ...]]:
    """Each flag with its values. Words before the first flag, and bare unknowns, stand alone."""
    groups: list[list[str]] = []
    for word in words:
        continues = groups and is_flag(groups[-1][0]) and "=" not in groups[-1][0]
        if continues and not is_flag(word) and not (MARK in word and len(groups[-1]) > 1):
            groups[-1].append(word)
        else:
            groups.append([word])
    return list(map(tuple, groups))
