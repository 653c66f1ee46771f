"""Quotes, variables and arithmetic in a script's words. Commands in them are never run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from simulator.importers.shell import arithmetic
from simulator.importers.shell.syntax import MAX_DEPTH, ShellError, closing, too_deep
from simulator.importers.shell.unknowns import MARK, readable, reasons, unknown

MAX_WORK = 3_000_000  # characters; the longest real scripts take a few percent of this
_STEP = 20  # what a step costs beyond its characters

_NAME = r"[A-Za-z_]\w*+"
_VARIABLE = re.compile(rf"\$({_NAME}|[\d@*#?$!])", re.ASCII)
_BRACED = re.compile(rf"(#?)({_NAME}|\d+|[@*])(?:\[([^\]]*)\])?(?:(:?)([-=+?])(.*)|(.*))", re.S)
_LITERAL = re.compile(r"[^\\'\"`$]+|.", re.S)
_CALCULATOR = re.compile(r"expr (.*)|echo ([^|]*)\| ?bc", re.S)
_CASES = {"^^": str.upper, ",,": str.lower}
_BREAK = None  # between two words


def split(text: str) -> list[str]:
    """Split text at spaces, tabs and newlines, as bash splits an unquoted expansion."""
    return re.findall(r"[^ \t\n]+", text)


@dataclass
class Scope:
    """A script's variables, and the expansion of words. Each variable is a list of items."""

    variables: dict[str, list[str]] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # taken because a variable was unset
    work: int = 0

    def spend(self, characters: int) -> None:
        self.work += _STEP + characters
        if self.work > MAX_WORK:
            cause = f"expands to over {MAX_WORK:,} characters"
            raise ShellError(cause, "paste the final command line instead")

    def words(self, raw: str, depth: int = 0) -> list[str]:
        """What one word of the script becomes as a command's arguments."""
        words: list[list[str]] = [[]]
        for piece in self._pieces(raw, False, True, depth):
            if piece is _BREAK:
                words.append([])
            else:
                words[-1].append(piece)
        return ["".join(pieces) for pieces in words if pieces]

    def text(self, raw: str, depth: int = 0) -> str:
        """What it becomes where nothing is split, as on the right of `=`."""
        pieces = self._pieces(raw, False, False, depth)
        return "".join(" " if piece is _BREAK else piece for piece in pieces)

    def number(self, expression: str, depth: int = 0) -> str:
        """The inside of `$((...))`."""

        def operand(name: re.Match[str]) -> str:
            value = self.number(self._get(name[0])[0] or "0", depth + 1)
            return value if MARK in value else f"({value})"

        text = self.text(expression, depth + 1)
        if MARK not in text:
            text = re.sub(rf"(?<!\w){_NAME}", operand, text)
        if MARK in text:
            return unknown(" and ".join(reasons(text)))
        value = arithmetic.evaluate(text)
        if isinstance(value, int):
            return str(value)
        return unknown(f"$(({expression.strip()[:60]})) cannot be worked out")

    def _get(self, name: str) -> list[str]:
        items = self.variables.get(name, [unknown(f"${name} is not set")])
        self.spend(sum(len(item) + 1 for item in items))
        return items or [""]

    def _pieces(self, raw: str, quoted: bool, splits: bool, depth: int) -> Iterator[str | None]:
        if depth > MAX_DEPTH:
            raise too_deep()
        self.spend(len(raw))
        i = 0
        while i < len(raw):
            self.spend(0)
            letter, start = raw[i], i
            if letter == "\\":
                following, i = raw[i + 1 : i + 2], i + 2
                if following != "\n":
                    yield following if not quoted or following in '$`"\\' else letter + following
            elif letter in "'\"" and not quoted:
                i = closing(raw, i)
                inside = raw[start + 1 : i - 1]
                if letter == "'" or not inside:
                    yield inside
                else:
                    yield from self._pieces(inside, True, False, depth + 1)
            elif letter == "`" or raw.startswith(("$(", "${"), i) or _VARIABLE.match(raw, i):
                simple = _VARIABLE.match(raw, i)
                i = simple.end() if simple else closing(raw, i)
                items = self._expanded(raw[start:i], depth + 1)
                yield from self._fields(items, splits)
            elif literal := _LITERAL.match(raw, i):
                i = literal.end()
                yield literal[0]

    def _fields(self, items: list[str], splits: bool) -> Iterator[str | None]:
        for number, item in enumerate(items):
            for place, part in enumerate(re.split(r"[ \t\n]+", item) if splits else [item]):
                self.spend(0)
                if number or place:
                    yield _BREAK
                if part or not splits:
                    yield part

    def _expanded(self, form: str, depth: int) -> list[str]:
        if form.startswith("$((") and form.endswith("))"):
            return [self.number(form[3:-2], depth)]
        if form.startswith(("$(", "`")):
            command = form[1 + (form[0] == "$") : -1].strip()
            if sums := _CALCULATOR.fullmatch(command):
                return [self.number(sums[1] or sums[2] or "", depth)]
            return [unknown(f"$({readable(command[:60])}) is not run")]
        parts = _BRACED.fullmatch(form[2:-1] if form[1] == "{" else form[1:])
        if not parts or (parts[7] and parts[7] not in _CASES):
            return [unknown(f"{form[:60]} cannot be worked out")]
        counts, name, index, colon, operator, default, change = parts.groups()
        name = "@" if name == "*" else name
        items = self._get(name)
        if index not in (None, "@", "*"):
            place = self.number(index, depth)
            if MARK in place:
                return [place]
            items = items[int(place) :][:1] or [""]
        elif index is None and name != "@":
            items = items[:1]
        if operator:
            is_set = name in self.variables and (any(items) or not colon)
            if operator == "+":
                return [self.text(default, depth) if is_set else ""]
            if not is_set and operator != "?":
                items = [self.text(default, depth)]
                if name not in self.variables:
                    self.defaults.setdefault(name, items[0])
                if operator == "=":
                    self.variables[name] = items
        if any(MARK in item for item in items) and (counts or change):
            return [unknown(" and ".join(reasons("".join(items))))]
        if counts:
            return [str(len(items) if index in ("@", "*") else len(items[0]))]
        return list(map(_CASES[change], items)) if change else items
