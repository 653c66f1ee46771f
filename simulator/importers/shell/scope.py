"""A script's variables: reading them, forgetting them, and merging those of two branches."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from simulator.importers.shell.quoting import ShellError
from simulator.importers.shell.unknowns import MARK, FromUnset, is_flag, merged, unknown, unset

MAX_WORK = 3_000_000  # characters; the longest real scripts take a few percent of this
_STEP = 20  # what a step costs beyond its characters
NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
BLANKS = " \t\n"
_SET_BY_BASH = re.compile(
    r"[_?$!0-]|S?RANDOM|SECONDS|LINENO|(OLD)?PWD|PIPESTATUS|FUNCNAME|BASH\w*|E?UID|HOSTNAME|OSTYPE"
)

# Each variable is a list of items, which is empty once it is unset. All else that branches and
# subshells must keep apart is held here too, under keys that no variable can have: the arguments
# ("@", and "#" if their number is known), "function f", "export X", "readonly X", "array X",
# "any other" once code that is not followed may have set any name, and
# "local 1 X" for the value that X gets back when the function at depth 1 returns.
Variables = dict[str, list[str]]


def split(text: str) -> list[str]:
    """Split text at spaces, tabs and newlines, as bash splits an unquoted expansion."""
    return re.findall(r"[^ \t\n]+", text)


def mentioned(text: str) -> list[str]:
    """List the names in some code that it could assign: all but those that it only expands."""
    return re.findall(rf"(?<![\w$-])(?<!\$\{{){NAME}|(?<=\$\{{){NAME}(?=:?=|\[)", text)


@dataclass
class Scope:
    """A script's variables, and the work spent on following it."""

    variables: Variables = field(default_factory=dict)
    given: frozenset[str] = frozenset()  # by the user
    defaults: dict[str, str] = field(default_factory=dict)  # taken because a variable was unset
    lost: dict[str, str] = field(default_factory=dict)  # why a name, or "*", is unknown for good
    work: int = 0

    def spend(self, characters: int) -> None:
        self.work += _STEP + characters
        if self.work > MAX_WORK:
            cause = f"expands to over {MAX_WORK:,} characters"
            raise ShellError(cause, "paste the final command line instead")

    def get(self, name: str) -> list[str] | None:
        """A variable's items, or None if nothing in the script can have set it."""
        if _SET_BY_BASH.fullmatch(name):
            return [unknown(f"${name} is set by bash")]
        items = self._argument(name) if name.isdecimal() else self.variables.get(name)
        self.spend(sum(len(item) + 1 for item in items or []))
        if why := self.lost.get(name) or self.lost.get("*"):
            return _blurred_item(items or [], f"${name} {why}")
        if items is None and "any other" in self.variables and name.isidentifier():
            return [unknown(FromUnset(f"${name} {self.variables['any other'][0]}"))]
        return items

    def _argument(self, name: str) -> list[str] | None:
        items = self.get("@")
        place = int(name[:9])
        is_counted = MARK not in "".join(self.get("#") or [MARK])
        if items and not is_counted and MARK in "".join(items[:place]):
            return [unknown(f"${name} follows an argument that is unknown")]
        item = (items or [])[place - 1 : place]
        return None if item in ([], [unset(name)]) else item

    def set(self, name: str, items: list[str]) -> None:
        if f"readonly {name}" in self.variables:
            items = [unknown(f"${name} is assigned, but is read-only")]
        self.spend(sum(len(item) + 1 for item in items))
        self.variables[name] = items
        if self.variables.get("export *"):
            self.variables[f"export {name}"] = ["yes"]

    def forget(self, names: Iterable[str], why: str) -> None:
        """Make variables unknown until they are next assigned."""
        for name in names:
            self.set(name, _blurred_item(self.variables.get(name, []), f"${name} {why}"))

    def forget_all(self, culprit: str) -> None:
        """Make every variable unknown, set or not, but for those that the user gave."""
        names = [name for name in self.snapshot() if name.isidentifier() and name != "IFS"]
        self.forget([name for name in names if name not in self.given], f"may be set by {culprit}")
        self.variables["any other"] = [f"is not set, unless by {culprit}"]

    def snapshot(self) -> Variables:
        self.spend(len(self.variables))
        return dict(self.variables)

    def environment(self) -> dict[str, str]:
        """The variables that a command would be started with."""
        found = {}
        for key, state in self.snapshot().items():
            name = key.removeprefix("export ")
            if name != key and state and name != "*" and (items := self.get(name)):
                found[name] = items[0] if state == ["yes"] else state[0]
        return found

    def merge(self, one: Variables, other: Variables, why: str) -> Variables:
        """Merge the variables of two branches, either of which may have been taken."""
        self.spend(len(one) + len(other))
        both = one | other
        for name in both:
            first, second = one.get(name), other.get(name)
            if first != second and name != "any other":
                both[name] = either(first or [], second or [], f"${name.split()[-1]} {why}")
                self.spend(sum(len(item) + 20 for item in (first or []) + both[name]))
        return both


def either(first: list[str], second: list[str], why: str) -> list[str]:
    """Make the value that stands for two: the flags that they agree on, and the rest unknown."""
    is_array = max(len(first), len(second)) > 1
    one, other = (
        [
            w
            for item in items
            for w in (split(item) if is_flag(item.lstrip()) or not is_array else [item])
        ]
        for items in (first, second)
    )
    if not any(map(is_flag, one + other)):
        return [unknown(why)]
    words = merged(one, other, why)
    return words if is_array else [f" {' '.join(words)}{' ' * (first + second)[0].endswith(' ')}"]


def blurred(value: str, why: str) -> list[str]:
    """Make a value's words unknown. Its flags stay named, or they would pass for their defaults."""
    flags = [word.partition("=")[0] for word in split(value) if is_flag(word)]
    return [*(f"{flag}={unknown(why)}" for flag in flags), unknown(why)]


def _blurred_item(items: list[str], why: str) -> list[str]:
    return [" ".join(blurred(" ".join(items), why))]
