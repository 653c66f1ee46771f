"""A bash script as a tree of commands, parsed by tree-sitter. Words keep their quotes and `$`.

tree-sitter is made for editors: it may cut a word in two, join two lines or bind a pipe wrongly,
without an error. So only its blocks and tokens are used, and the text between tokens says where
words and commands end. What still does not add up becomes an `unparsed` block.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import tree_sitter
import tree_sitter_bash

from simulator.importers.shell.quoting import MAX_DEPTH, ShellError, is_one_word, too_deep

_BASH = tree_sitter.Language(tree_sitter_bash.language())
_BLOCKS = {"subshell": "(", "compound_statement": "{", "function_definition": "function"} | {
    f"{kind}_statement": kind for kind in ("if", "case", "for", "c_style_for", "while")
}
_WHOLE = {"string", "expansion", "array", "heredoc_body", "arithmetic_expansion"} | {
    f"{kind}_substitution" for kind in ("command", "process")
}
_OPERATORS = {";", "&", "&&", "||", "|", "|&", ";;", ";&", ";;&", "(", ")", "\n"}
_RESERVED = re.compile(r"if|then|elif|else|fi|case|esac|for|while|until|do|done|function|[{}]")
_REDIRECTION = re.compile(r"&?[<>]+[&|]?-?")
# Forms that tree-sitter stumbles over, and that are no more than parts of a word to it.
_HIDDEN = re.compile(
    r"""\\[\\ $]|\$[$@*#?!]|\$(?![({'"\[])|\$\{[^{}()'"`\\\n]*+\}|(?<![^\s;&|(])\[(?= )"""
    r"|\$\(\((?:[\w $+*/%<>=!,-]|\([\w $+*/%-]*+\))*+\)\)|[^\t\n -~]"
)
_ASSIGNS = re.compile(r"\$\{\w+:?=|\$(\(\(|\[)")


@dataclass(frozen=True)
class Command:
    """A simple command, whose words are not yet expanded."""

    words: list[str]
    line: int
    after: str = ""  # `&&` or `||` if it depends on the command before


@dataclass(frozen=True)
class Block:
    """An `if`, `case`, loop, group, pipe or function. An arm is a test or patterns, and a body."""

    kind: str
    head: list[str]
    arms: list[tuple[list["Node"], list["Node"]]]
    line: int
    after: str = ""


Node = Command | Block


@dataclass(frozen=True)
class _Token:
    text: str
    line: int
    kind: str  # word, operator, redirection or document


class _Misparsed(Exception):
    pass


def parse(text: str) -> list[Node]:
    """Parse a script into its commands and blocks."""
    # A backslash followed by spaces is a slip that pasting makes: it continues the line too.
    text = re.sub(r"\\[ \t]++\n", "\\\\\n", text.replace("\r\n", "\n"))
    text = re.sub(r"(?<=\s)\\\s*+\Z", "", text) + "\n"
    reader, nodes = _Reader(text), []
    children = _tree(text).children
    # Statements on lines of their own are read apart, so that a fault spoils only what follows it.
    starts = [
        i
        for i, child in enumerate(children)
        if not i
        or re.fullmatch(r"[ \t]*+\n\s*+", text[children[i - 1].end_byte : child.start_byte])
    ]
    doubt: Block | None = None
    for start, end in zip(starts, [*starts[1:], len(children)]):
        part = children[start:end]
        try:
            nodes += reader.commands(reader.tokens(part, 0))
        except _Misparsed:
            _refuse_unclosed(text, part)
            if doubt is None:
                rest, line = text[part[0].start_byte :], part[0].start_point.row + 1
                nodes.append(doubt := Block("unparsed", [rest], [], line))
            nodes.append(_flags_only(text, part))
    return nodes


def array_items(raw: str) -> list[str] | None:
    """Split the `(...)` of an array assignment into words. None if it cannot be parsed."""
    text = f"a={raw}\n"
    root = _tree(text)
    if root.has_error or (array := root.children[0].children[-1]).end_byte != len(text) - 1:
        return None
    try:
        tokens = _Reader(text).tokens(array.children[1:-1], 0)
    except _Misparsed:
        return None
    return [token.text for token in tokens if isinstance(token, _Token) and token.kind == "word"]


def _tree(text: str) -> tree_sitter.Node:
    """Parse a copy in ASCII of the same length, so that its offsets are those of the text."""
    copy = _HIDDEN.sub(lambda found: "_" * len(found[0]), text).replace("==", "!=")
    copy = re.sub(r"(?<=\w)!=", "=_", copy)
    root = tree_sitter.Parser(_BASH).parse(copy.encode()).root_node
    if root.has_error:  # a long pipe can swallow the next line, which `&` does not
        copy = re.sub(r" \| (?![^\n()]{0,200}\))", " & ", copy)
        other = tree_sitter.Parser(_BASH).parse(copy.encode()).root_node
        return root if other.has_error else other
    return root


def _refuse_unclosed(text: str, part: list[tree_sitter.Node]) -> None:
    """Refuse a quote or block that the rest of the script cannot close, as bash would."""
    start, line = part[0].start_byte, part[0].start_point.row + 1
    rest = re.sub(r"(?<!\S)#.*", "", text[start:])
    for quote in "'\"":
        if quote in text[start : part[-1].end_byte + 1] and rest.count(quote) == 1:
            raise ShellError(f"{quote} is never closed", f"add {quote}", line)
    for opener, closer in (("if", "fi"), ("case", "esac"), ("for|while|until", "done")):
        if re.match(rf"({opener})\s", rest) and not re.search(rf"\b{closer}\b", rest):
            raise ShellError(f"the block has no {closer}", f"add {closer}", line)


def _flags_only(text: str, part: list[tree_sitter.Node]) -> Block:
    source = text[part[0].start_byte : part[-1].end_byte]
    flags = re.findall(r"(?<![\w-])--[a-z][\w-]*", source)
    return Block("flags", flags, [], part[0].start_point.row + 1)


@dataclass(frozen=True)
class _Reader:
    text: str

    def tokens(self, nodes: Iterable[tree_sitter.Node], depth: int) -> list[_Token | Block]:
        """Flatten statements into words, operators and the blocks between them."""
        if depth > MAX_DEPTH:
            raise too_deep()
        found: list[_Token | Block] = []
        end, in_test = None, False
        for node in _leaves(nodes):
            gap = self.text[end : node.start_byte].replace("\\\n", "") if end else " "
            raw, line = self.text[node.start_byte : node.end_byte], node.start_point.row + 1
            end, last = node.end_byte, found[-1] if found else None
            if node.type in ("heredoc_body", "heredoc_end"):
                found += [_Token(gap + raw, line, "document")]
                continue
            if node.type == "word" and raw[0] == "\n":  # taken from the end of the line before
                gap, raw = "\n", re.sub(r"^(\s|\\\n)+", "", raw)
            if gap.strip() or (node.type == "comment" and not gap and _is(last, "word")):
                raise _Misparsed
            if "\n" in gap and not in_test:
                found.append(_Token("\n", line, "operator"))
            if node.type in _BLOCKS:
                found.append(self._block(node, depth + 1))
            elif in_test and node.type in _OPERATORS | {"<", ">"}:
                found.append(_Token(raw, line, "test"))
            elif node.type in _OPERATORS:
                found.append(_Token(raw, line, "operator"))
            elif node.type == "file_descriptor" or _REDIRECTION.fullmatch(node.type):
                found.append(_Token(raw, line, "redirection"))
            elif not gap and isinstance(last, _Token) and last.kind == "word":
                found[-1] = replace(last, text=last.text + raw)
            elif node.type != "comment":
                found.append(_Token(raw, line, "test" if node.type == "regex" else "word"))
            in_test = node.type == "[[" or (in_test and node.type != "]]")
        try:
            if not all(is_one_word(t.text) for t in found if type(t) is _Token and _is(t, "word")):
                raise _Misparsed
        except ShellError:
            raise _Misparsed from None
        return found

    def commands(self, tokens: list[_Token | Block]) -> list[Node]:
        """Group tokens into commands, those into pipes, and those into `&&` and `||` chains."""
        nodes: list[Node] = []
        chain: list[Node] = []
        stages: list[Node] = []
        words: list[_Token | Block] = []
        after = ""
        for token in [*tokens, _Token(";", 0, "operator")]:
            if isinstance(token, Block) or token.kind != "operator":
                words.append(token)
                continue
            if token.text in "()":
                raise _Misparsed
            if not words:
                continue
            stages.append(_command(words))
            words = []
            if token.text in ("|", "|&"):
                continue
            piped = _group("|", stages) if stages[1:] else stages[0]
            chain.append(replace(piped, after=after))
            stages, after = [], token.text if token.text in ("&&", "||") else ""
            if not after:
                nodes += [_group("&", [_group("{", chain)])] if token.text == "&" else chain
                chain = []
        if chain or stages:
            raise _Misparsed
        return nodes

    def _words(self, nodes: Iterable[tree_sitter.Node], depth: int) -> list[str]:
        tokens = self.tokens(nodes, depth)
        return [token.text for token in tokens if isinstance(token, _Token) and _is(token, "word")]

    def _block(self, node: tree_sitter.Node, depth: int) -> Block:
        kind, line, children = _BLOCKS[node.type], node.start_point.row + 1, node.children
        raw = self.text[node.start_byte : node.end_byte]
        if raw.startswith("((") and raw.endswith("))"):
            return Block("((", [raw[2:-2]], [], line)
        if any(child.is_missing or child.is_error for child in children):
            raise _Misparsed

        def body(nodes: Iterable[tree_sitter.Node]) -> list[Node]:
            return self.commands(self.tokens(nodes, depth))

        if kind in "({":
            return Block(kind, [], [([], body(children[1:-1]))], line)
        if kind == "if":
            return Block(kind, [], [(body(a), body(b)) for a, b in _if_arms(children)], line)
        if kind == "case":
            head, arms = self._words(children[1:2], depth), []
            for item in (child.children for child in children if child.type == "case_item"):
                if ")" not in (types := [child.type for child in item]):
                    raise _Misparsed
                patterns: Node = Command(self._words(item[: types.index(")")], depth), line)
                arms.append(([patterns], body(item[types.index(")") + 1 :])))
                head.append(next((end for end in types if end in (";&", ";;&")), ";;"))
            return Block(kind, head, arms, line)
        inner = node.child_by_field_name("body") or children[-1]
        before = children[: children.index(inner)]
        if inner.type == "do_group" and inner.children[-1].is_missing:
            raise _Misparsed
        inside = body(inner.children[1:-1] if inner.type == "do_group" else [inner])
        if kind == "while":
            test = self.text[before[0].end_byte : inner.start_byte]
            return Block(before[0].type, [test], [(body(before[1:]), inside)], line)
        if kind == "c_style_for":
            ends = [child.start_byte for child in before if child.type in ("((", "))")]
            return Block(
                "for ((", self.text[ends[0] + 2 : ends[-1]].split(";"), [([], inside)], line
            )
        words = self._words(before, depth)
        if kind == "function":
            return Block(kind, [words[-1], raw], [([], inside)], line)
        return Block(words[0], words[1:], [([], inside)], line)  # `for` or `select`


def _leaves(nodes: Iterable[tree_sitter.Node]) -> Iterator[tree_sitter.Node]:
    stack = list(nodes)[::-1]
    while stack:
        node = stack.pop()
        if node.is_error or (node.is_missing and not node.is_named):
            raise _Misparsed
        if node.children and node.type not in _WHOLE and node.type not in _BLOCKS:
            stack += node.children[::-1]
        elif node.end_byte > node.start_byte:
            yield node


def _if_arms(children: list[tree_sitter.Node]) -> Iterator[tuple[list[tree_sitter.Node], ...]]:
    flat = [n for c in children for n in (c.children if c.type.endswith("_clause") else [c])]
    keyword, test = "", []
    for is_keyword, run in groupby(flat, lambda node: bool(_RESERVED.fullmatch(node.type))):
        nodes = list(run)
        if is_keyword:
            keyword = nodes[-1].type
        elif keyword in ("if", "elif"):
            test = nodes
        else:
            yield test if keyword == "then" else [], nodes


def _is(token: _Token | Block | None, kind: str) -> bool:
    return isinstance(token, _Token) and token.kind == kind


def _group(kind: str, nodes: list[Node]) -> Block:
    return Block(kind, [], [([], nodes)], nodes[0].line)


def _command(tokens: list[_Token | Block]) -> Node:
    """Make one command of the tokens between two operators, leaving out its redirections."""
    blocks, words, hidden, is_target = [], [], [], False
    for token in tokens:
        if isinstance(token, Block):
            blocks.append(token)
        elif token.kind == "redirection":
            is_target = not token.text.endswith("&-")
        elif is_target or token.kind == "document":
            is_target = False
            hidden += [token.text] if _ASSIGNS.search(token.text) else []
        else:
            words.append(token.text)
    line = tokens[0].line
    prefixes = next((i for i, word in enumerate(words) if word not in ("!", "time")), len(words))
    rest = words[prefixes:]
    if len(blocks) + bool(rest) > 1 or (rest and _RESERVED.fullmatch(rest[0])):
        raise _Misparsed
    node: Node = blocks[0] if blocks else Command(rest, line)
    if hidden:  # expansions there can assign too, before or after the command's own
        forget = Block("redirections", hidden, [], line)
        node = _group("{", [forget, node, forget])
    return _group("!", [node]) if words[:prefixes].count("!") % 2 else node
