"""Values that a script alone does not settle.

They are embedded in words, between NUL characters.
"""

import re
from collections.abc import Iterable

MARK = "\0"  # which no text file holds
_MARKED = re.compile("\0([^\0]*)\0")


class Unresolved(Exception):
    """A value that the file does not give. The message says why."""


class FromUnset(str):
    """A reason that goes back to a variable which the user could give with `--var`."""


class Unset(FromUnset):
    """The reason of a variable that the script never sets, where bash would find nothing."""


_KINDS: list[type[str]] = [str, FromUnset, Unset]  # a placeholder's first digit says which


def unknown(why: str) -> str:
    """Make a placeholder for an unknown value. It stays one word through splitting and quoting."""
    digits = why.replace(MARK, "")[:160].encode(errors="replace").hex()
    return f"{MARK}{_KINDS.index(type(why))}{digits}{MARK}"


def unset(name: object) -> str:
    """Make the placeholder for a variable that the script never sets."""
    return unknown(Unset(f"${name} is not set"))


def because(why: str, causes: Iterable[str]) -> str:
    """Make a reason that follows from others, and keep whether any has an unset variable."""
    return FromUnset(why) if any(isinstance(cause, FromUnset) for cause in causes) else why


def reasons(text: str) -> list[str]:
    """List why each unknown value in a text is unknown."""
    return list(dict.fromkeys(map(_decoded, _MARKED.findall(text))))


def readable(text: str) -> str:
    """Replace each unknown value in a text with its reason, in angle brackets."""
    return _MARKED.sub(lambda found: f"<{_decoded(found[1])}>", text).replace(MARK, "")


def _decoded(digits: str) -> str:
    try:
        return _KINDS[int(digits[0])](bytes.fromhex(digits[1:]).decode(errors="replace"))
    except (ValueError, IndexError):
        return "a value that cannot be read"


def is_flag(word: str) -> bool:
    """Tell whether a word is a long option, such as `--num-layers`."""
    return word.startswith("--") and word[2:3].isalpha()


def merged(one: list[str], other: list[str], why: str) -> list[str]:
    """Merge the words of two branches: keep what they agree on, and mark other flags as unknown."""
    first, second = _groups(one), _groups(other)
    # The last of a repeated flag counts, so that is the one on which they must agree.
    last, other_last = ({g[0].partition("=")[0]: g for g in side} for side in (first, second))
    shared = {group for name, group in last.items() if other_last.get(name) == group}
    named: set[str] = set()
    words: list[str] = []
    for group in first + [group for group in second if group not in shared]:
        name = group[0].partition("=")[0]
        if group in shared:
            words += group
        elif is_flag(name):
            if name not in named and last.get(name) not in shared:
                words.append(f"{name}={unknown(why)}")
            named.add(name)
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
