"""How bad input is refused, and how a user's text is made safe to show."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, NamedTuple

# A key has no effect in this job; its framework cannot run it; it is no key; or anything else.
Kind = Literal["idle", "framework", "unknown", "other"]

# Control characters, and the others that steer a terminal or that XML cannot hold.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escaped(text: str) -> str:
    r"""Spell out each control character in a user's text, as Python would.

    >>> print(escaped("red\x1b[31m"))
    red\x1b[31m
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    r"""Replace the control characters in a user's text, which would steer a terminal, with spaces.

    >>> printable("red\x1b[31m\nline")
    'red [31m line'
    """
    return "".join(letter if letter.isprintable() else " " for letter in text)


class Problem(NamedTuple):
    """One thing that is wrong or doubtful in the input: where it is, why, and how to fix it."""

    key: str  # dotted; empty if it concerns the whole input
    cause: str
    fix: str = ""
    where: str = ""  # file and line
    kind: Kind = "other"  # code that must tell problems apart asks this, and never reads `cause`
    item: str = ""  # the value or list item that is meant, where the rest of the key counts
    meant: str = ""  # the key that an unknown one probably stands for

    def __str__(self) -> str:
        text = ": ".join(filter(None, (self.where, self.key, self.cause)))
        text = f"{text}\n  fix: {self.fix}" if self.fix else text
        return "\n".join(map(escaped, text.split("\n")))


class ScenarioError(ValueError):
    """Input that cannot be simulated. The message says where, what, and how to fix it."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


@contextmanager
def restating(change: Callable[[Problem], Problem]) -> Iterator[None]:
    """Change each problem that is raised inside, such as to say where it is."""
    try:
        yield
    except ScenarioError as error:
        raise ScenarioError(*map(change, error.problems)) from None


@contextmanager
def collecting(problems: list[Problem]) -> Iterator[None]:
    """Add the problems that are raised inside to a list, and go on."""
    try:
        yield
    except ScenarioError as error:
        problems += error.problems


def idle(key: str, reason: str, fix: str = "", item: str = "") -> Problem:
    """Make the warning that a key, or one `item` of its value, has no effect.

    >>> print(idle("cluster.nics_per_node", "on a torus"), idle("seed", ": nothing is drawn"))
    cluster.nics_per_node: has no effect on a torus seed: has no effect: nothing is drawn
    """
    cause = f"{item} has no effect{'' if reason.startswith(':') else ' '}{reason}"
    return Problem(key, cause.strip(), fix, kind="idle", item=item)


def refuse(key: str, cause: str, fix: str = "") -> ScenarioError:
    """Make the error for one problem with a key. The caller raises it."""
    return ScenarioError(Problem(key, cause, fix))


def refuse_file(where: Path | str, cause: str, fix: str) -> ScenarioError:
    """Make the error for a file, or for a line given as `file:line`. The caller raises it."""
    return ScenarioError(Problem("", cause, fix, str(where)))


def nearest(given: str, known: Iterable[str]) -> str:
    """Return the known name that is most like the given one, or nothing if none is near."""
    return "".join(get_close_matches(given.lower(), list(known), n=1))


def suggest(given: str, known: Iterable[str]) -> str:
    """Word a fix that offers the nearest known name, or lists them all if none is near."""
    near = nearest(given, names := list(known))
    return f"did you mean {near}?" if near else f"use one of {', '.join(names)}"
