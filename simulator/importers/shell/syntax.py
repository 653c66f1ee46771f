"""A bash script's text as a tree of commands. Words keep their quotes and `$` forms."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_DEPTH = 40

_OPERATOR = re.compile(r"\n|;;&?|;&?|&&|\|\||\|&?|&(?!>)|\((?!\()|\)")
_REDIRECT = re.compile(r"(?:\d{1,2}|&)?(<<<|<<-?|[<>][>&|]?)[ \t]*")
# A backslash followed by spaces is a slip that pasting makes: it continues the line too.
_BLANK = re.compile(r"(?:[ \t]|\\[ \t]*\n|#[^\n]*)*+")
_PLAIN = re.compile(r"[^ \t\n;&|()<>\\'\"`$]+|\$(?![({])|\\(?![ \t]*\n).?")
_OPENER = re.compile(r"\$[({]|['\"`(]")
_CLOSERS = {"$(": ")", "${": "}", "(": ")", "'": "'", '"': '"', "`": "`"}
ARRAY = re.compile(r"([A-Za-z_]\w*+)(\+?)=\(", re.ASCII)


class ShellError(ValueError):
    """A script that cannot be read, with the cause, a fix and the line."""

    def __init__(self, cause: str, fix: str, line: int = 0) -> None:
        self.cause, self.fix, self.line = cause, fix, line


class Token(NamedTuple):
    """A word or an operator of a script."""

    text: str
    line: int
    is_word: bool


@dataclass(frozen=True)
class Command:
    """A simple command, whose words are not yet expanded."""

    words: list[str]
    line: int
    after: str  # `&&` or `||` if it depends on the command before


@dataclass(frozen=True)
class Block:
    """An `if`, `case`, loop, group or function. An arm is a test or patterns, and a body."""

    kind: str
    head: list[str]
    arms: list[tuple[list["Node"], list["Node"]]]
    line: int
    after: str


Node = Command | Block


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


def _word_end(text: str, start: int) -> int:
    i = start
    if array := ARRAY.match(text, i):
        return closing(text, array.end() - 1)
    if text.startswith("((", i):
        return closing(text, i)
    while i < len(text):
        if plain := _PLAIN.match(text, i):
            i = plain.end()
        elif text[i] in "'\"`$":
            i = closing(text, i)
        else:
            break
    return i


def tokens(text: str) -> Iterator[Token]:
    """Split a script into tokens, leaving out comments, redirections and here-documents."""
    i, line, counted, in_test = 0, 1, 0, False
    documents: list[str] = []
    while (blank := _BLANK.match(text, i)) and (i := blank.end()) < len(text):
        line, counted = line + text.count("\n", counted, i), i
        if redirect := _REDIRECT.match(text, i):
            i = _word_end(text, redirect.end())
            if redirect[1] in ("<<", "<<-"):
                documents.append(text[redirect.end() : i].strip("'\"\\"))
            elif in_test:
                yield Token(redirect[1], line, True)
        elif operator := _OPERATOR.match(text, i):
            i = operator.end()
            in_test = in_test and operator[0] != "\n"
            yield Token(operator[0], line, in_test)
            if operator[0] == "\n":
                for name in documents:
                    i = _after_line(text, i, name)
                documents = []
        else:
            word = text[i : max(_word_end(text, i), i + 1)]
            i += len(word)
            in_test = word == "[[" or (in_test and word != "]]")
            yield Token(word, line, True)


def _after_line(text: str, i: int, name: str) -> int:
    while i < len(text):
        start, i = i, (text.find("\n", i) + 1) or len(text)
        if text[start:i].strip() == name:
            break
    return i


def parse(text: str) -> list[Node]:
    """Parse a script into its commands and blocks."""
    return _Parser(list(tokens(text))[::-1]).until((), 0, 0)[0]


_ENDS = {"if": "fi", "case": "esac", "{": "}", "(": ")"}
_LOOPS = ("for", "while", "until")


@dataclass(frozen=True)
class _Parser:
    stack: list[Token]  # the next token last

    def until(self, stops: tuple[str, ...], line: int, depth: int) -> tuple[list[Node], str]:
        """The commands up to one of `stops`, and that stop."""
        if depth > MAX_DEPTH:
            raise too_deep()
        nodes: list[Node] = []
        after = ""
        while self.stack:
            token = self.stack.pop()
            if token.text in stops:
                return nodes, token.text
            if token.text in _ENDS or token.text in _LOOPS:
                nodes.append(self._block(token, after, depth + 1))
                after = ""
            elif token.is_word:
                words = [token.text, *self._words()]
                if self._takes("(", ")") or words[0] == "function":
                    nodes.append(self._function(words, token.line, depth + 1))
                else:
                    nodes.append(Command(words, token.line, after))
                after = ""
            elif token.text in ("&&", "||"):
                after = token.text
        if stops:
            raise ShellError(f"the block has no {stops[-1]}", f"add {stops[-1]}", line)
        return nodes, ""

    def _words(self) -> list[str]:
        words: list[str] = []
        while self.stack and self.stack[-1].is_word and self.stack[-1].text != "{":
            words.append(self.stack.pop().text)
        return words

    def _takes(self, *texts: str) -> bool:
        found = tuple(token.text for token in self.stack[: -len(texts) - 1 : -1]) == texts
        if found:
            del self.stack[-len(texts) :]
        return found

    def _function(self, words: list[str], line: int, depth: int) -> Block:
        while self._takes("\n"):
            pass
        body = self.until(("}",), line, depth)[0] if self._takes("{") else []
        return Block("function", words[-1:], [([], body)], line, "")

    def _block(self, token: Token, after: str, depth: int) -> Block:
        kind, line, head = token.text, token.line, []
        arms: list[tuple[list[Node], list[Node]]] = []
        if kind == "if":
            stop = "elif"
            while stop != "fi":
                test = self.until(("then",), line, depth)[0] if stop == "elif" else []
                body, stop = self.until(("elif", "else", "fi"), line, depth)
                arms.append((test, body))
        elif kind == "case":
            head = [self.stack.pop().text] if self.stack else []
            self._takes("in")
            stop = ""
            while stop != "esac":
                while self._takes("\n") or self._takes("("):
                    pass
                patterns, stop = self.until((")", "esac"), line, depth)
                if stop == ")":
                    body, stop = self.until((";;", ";&", ";;&", "esac"), line, depth)
                    arms.append((patterns, body))
        else:
            if kind in _LOOPS:
                head = self._words()
                self.until(("do",), line, depth)
            arms.append(([], self.until((_ENDS.get(kind, "done"),), line, depth)[0]))
        return Block(kind, head, arms, line, after)
