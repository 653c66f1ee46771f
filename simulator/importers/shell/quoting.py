"""Where the quotes and substitutions of a word end, and the error for unreadable scripts."""

import re

MAX_DEPTH = 40

_OPENER = re.compile(r"\$[({]|['\"`(]")
_CLOSERS = {"$(": ")", "${": "}", "(": ")", "'": "'", '"': '"', "`": "`"}
_PLAIN = re.compile(r"""(?:[^ \t\n;&|()<>\\'"`$]|\$'(?:[^'\\]|\\.)*+'|\$(?![({])|\\.)*+""", re.S)


class ShellError(ValueError):
    """A script that cannot be read, with the cause, a fix and the line."""

    def __init__(self, cause: str, fix: str, line: int = 0) -> None:
        self.cause, self.fix, self.line = cause, fix, line


def too_deep() -> ShellError:
    """Make the error for a script that nests beyond `MAX_DEPTH`."""
    return ShellError(f"nests over {MAX_DEPTH} deep", "paste the final command line instead")


def closing(text: str, start: int, depth: int = 0) -> int:
    """Return the index just after the quote, bracket or substitution that opens at `start`."""
    if depth > MAX_DEPTH:
        raise too_deep()
    opener = text[start : start + 1 + (text[start] == "$")]
    closer, i = _CLOSERS[opener], start + len(opener)
    while i < len(text):
        if text[i] == closer:
            return i + 1
        inner = None if opener in "'`" else _OPENER.match(text, i)
        if text[i] == "\\" and opener != "'":
            i += 2
        elif closer == ")" and text[i] == "#" and text[i - 1] in " \t\n(":
            i = (text.find("\n", i) + 1) or len(text)
        elif inner and not (opener == '"' and inner[0] in "'(") and opener + inner[0] != "${(":
            i = closing(text, i, depth + 1)
        else:
            i += 1
    raise ShellError(f"{opener} is never closed", f"add {closer}", text.count("\n", 0, start) + 1)


def is_one_word(text: str) -> bool:
    """Tell whether bash would read this text as a single word. An open quote raises ShellError."""
    i = 0
    while (plain := _PLAIN.match(text, i)) and (i := plain.end()) < len(text):
        if text.startswith(("<(", ">(", "=(", "@(", "!(", "+(", "*(", "?("), i - (text[i] == "(")):
            i = closing(text, text.index("(", i))
        elif text[i] in "'\"`$":
            i = closing(text, i)
        else:
            return False
    return True
