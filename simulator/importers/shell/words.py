"""Quotes, variables and arithmetic in a script's words. Commands in them are never run."""

import glob
import re
from collections.abc import Iterator

from simulator.importers.shell import arithmetic
from simulator.importers.shell.quoting import MAX_DEPTH, closing, too_deep
from simulator.importers.shell.scope import BLANKS, NAME, Scope, blurred, either, mentioned, split
from simulator.importers.shell.unknowns import (
    MARK,
    because,
    is_flag,
    readable,
    reasons,
    unknown,
    unset,
)

_VARIABLE = re.compile(rf"\$({NAME}|[0-9@*#?$!-])")
_BRACED = re.compile(
    rf"(#?)({NAME}|[0-9]+|[@*#?$!-])(?:\[([^\]]*)\])?(?:(:?)([-=+?])(.*)|(.*))", re.S
)
_LITERAL = re.compile(r"[^\\'\"`$]+|.", re.S)
_RARE = re.compile(r"\$'(?:[^'\\]|\\.)*+'|\$\[[^\]]*+\]?|\$(?=\")", re.S)
_CALCULATOR = re.compile(r"expr ([^|;&]*)|echo ([^|;&]*)\| ?bc")
_UPDATE = re.compile(rf"\s*+({NAME})\s*+(?:([-+*/%]?)=(?!=)([^,]*)|(\+\+|--)\s*+)", re.S)
ASSIGNS = re.compile(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--")  # in arithmetic
_CASES = {"^^": str.upper, ",,": str.lower}

# A piece of a word, and whether it is "quoted", "bare", "expanded", or a "break" between words.
_Piece = tuple[str, str]


def words(scope: Scope, raw: str, depth: int = 0) -> list[str]:
    """Expand one word of the script into a command's arguments."""
    fields: list[list[_Piece]] = [[]]
    for piece, kind in _pieces(scope, raw, False, depth):
        if kind == "break":
            fields.append([])
        elif kind == "expanded":
            for place, part in enumerate(_fields(scope, piece)):
                scope.spend(0)
                fields += [[]] if place else []
                fields[-1] += [(part, kind)] if part else []
        else:
            fields[-1].append((piece, kind))
    return [_word(pieces) for pieces in fields if pieces]


def text(scope: Scope, raw: str, depth: int = 0) -> str:
    """Expand a word where nothing is split, as on the right of `=`."""
    return "".join(piece for piece, _ in _pieces(scope, raw, False, depth))


def pattern(scope: Scope, raw: str) -> str:
    """Expand a word into a pattern for `fnmatch`, in which quoted parts match only themselves."""
    pieces = list(_pieces(scope, raw, False, 0))
    if any(kind != "quoted" and re.search(r"[\[(\\]", piece) for piece, kind in pieces):
        return unknown(f"the pattern {raw} is not followed")
    return "".join(glob.escape(piece) if kind == "quoted" else piece for piece, kind in pieces)


def number(scope: Scope, expression: str, depth: int = 0) -> str:
    """Work out the inside of `$((...))`, with its assignment if it has a plain one."""
    code = "".join(piece for piece, _ in _pieces(scope, expression, True, depth + 1))
    if (update := _UPDATE.fullmatch(code)) and not ASSIGNS.search(update[3] or ""):
        name, operator, right, step = update.groups()
        old = _sum(scope, name, depth)
        formula = f"{name}{step[0]}1" if step else f"{name}{operator}({right})"
        new = _sum(scope, formula if step or operator else right, depth)
        scope.set(name, [new, *(scope.get(name) or [])[1:]])
        return old if step else new
    return _sum(scope, code, depth)


def _sum(scope: Scope, code: str, depth: int) -> str:
    def operand(name: re.Match[str]) -> str:
        value = _sum(scope, "".join(_items(scope, name[0])[:1]) or "0", depth + 1)
        return value if MARK in value else f"({value})"

    if depth > MAX_DEPTH:
        raise too_deep()
    scope.spend(len(code))
    failed = unknown(f"$(({readable(code).strip()[:60]})) cannot be worked out")
    known = re.sub(f"{MARK}[^{MARK}]*{MARK}", " ", code)
    if ASSIGNS.search(known):
        scope.forget(re.findall(NAME, known), "may be assigned in arithmetic")
        return failed
    operands = re.sub(rf"(?<!\w){NAME}", operand, known)
    if MARK in code + operands:
        return _derived(code + operands)
    if "**" in code and re.search(r"(^|[^\w)\s])\s*+-", code):  # bash negates first, Python last
        return failed
    value = arithmetic.evaluate(operands)
    return str(value) if isinstance(value, int) else failed


def _derived(source: str) -> str:
    """An unknown that is worked out from others. Unlike an unset variable, it may not be empty."""
    ending = ", in an expression"
    whys = reasons(source)
    return unknown(because(" and ".join(why.removesuffix(ending) for why in whys) + ending, whys))


def _items(scope: Scope, name: str) -> list[str]:
    items = scope.get(name)
    return [unset(name)] if items is None else items


def _fields(scope: Scope, value: str) -> list[str]:
    separators = "".join(scope.variables.get("IFS") or [BLANKS])
    is_changed = separators != BLANKS or "IFS" in scope.lost
    if is_changed and value and (MARK in separators or set(value) & set(separators + BLANKS)):
        return blurred(value, "it is split by another $IFS")
    return re.split(r"[ \t\n]+", value)


def _word(pieces: list[_Piece]) -> str:
    word = "".join(piece for piece, _ in pieces)
    bare = "".join(piece if kind == "bare" else "_" for piece, kind in pieces)
    unquoted = "".join(piece for piece, kind in pieces if kind != "quoted")
    has_braces = re.search(r"\{[^{]{0,200}?(,|\.\.).{0,200}\}", bare)
    # Patterns of layers, such as [0]*1+[1]*2 or M-M*-, are taken to match no file.
    is_glob = re.search(r"[*?\[]", unquoted) and re.search(r"[/.]|^[*?]+$", word)
    if not has_braces and not is_glob:
        return word
    flag, equals, _ = word.partition("=")
    why = unknown(f"{readable(word)[:60]} may expand to several words")
    return f"{flag}={why}" if equals and is_flag(flag) else why


def _pieces(scope: Scope, raw: str, quoted: bool, depth: int) -> Iterator[_Piece]:
    if depth > MAX_DEPTH:
        raise too_deep()
    scope.spend(len(raw))
    i = 0
    while i < len(raw):
        scope.spend(0)
        letter, start = raw[i], i
        if letter == "\\":
            following, i = raw[i + 1 : i + 2], i + 2
            if following != "\n":
                escapes = not quoted or following in '$`"\\'
                yield following if escapes else letter + following, "quoted"
        elif letter == "~" and not i and not quoted:
            i += 1
            yield unknown("~ depends on the user"), "quoted"
        elif (rare := _RARE.match(raw, i)) and (not quoted or rare[0].startswith("$[")):
            i = rare.end()
            inside = rare[0][2:-1].replace("\\n", "\n").replace("\\t", "\t")
            is_plain = rare[0][:2] != "$[" and "\\" not in inside
            yield inside if is_plain else _unfollowed(scope, rare[0]), "quoted"
        elif letter in "'\"" and not quoted:
            i = closing(raw, i)
            inside = raw[start + 1 : i - 1]
            if letter == "'" or not inside:
                yield inside, "quoted"
            else:
                yield from _pieces(scope, inside, True, depth + 1)
        elif letter == "`" or raw.startswith(("$(", "${"), i) or _VARIABLE.match(raw, i):
            simple = _VARIABLE.match(raw, i)
            i = simple.end() if simple else closing(raw, i)
            yield from _expanded(scope, raw[start:i], quoted, depth + 1)
        elif not i and not quoted and raw.startswith(("<(", ">(")):
            i = closing(raw, 1)
            yield unknown(f"{raw[:60]} is not run"), "quoted"
        elif literal := _LITERAL.match(raw, i):
            i = literal.end()
            yield literal[0], "quoted" if quoted else "bare"


def _unfollowed(scope: Scope, form: str) -> str:
    if form.startswith(("$[", "${")) and ASSIGNS.search(form):
        scope.forget(mentioned(form), f"may be assigned in {form[:60]}")
    return unknown(f"{form[:60]} cannot be worked out")


def _substituted(scope: Scope, command: str, depth: int) -> str:
    """The output of `expr` or `echo ... | bc` on whole numbers. Any other is unknown."""
    if (sums := _CALCULATOR.fullmatch(command)) and not ASSIGNS.search(command):
        if sums[1] and not re.search(r"['\"(`]\S* ", command):
            terms = [term for raw in split(sums[1]) for term in words(scope, raw, depth)]
            is_sum = all(re.fullmatch(r"-?[0-9]+|[-+*/%()]", term) for term in terms)
        else:
            terms = [text(scope, sums[1] or sums[2] or "", depth)]
            is_sum = bool(re.fullmatch(r"[-+*/%()0-9 ]+", terms[0])) and "**" not in terms[0]
        if MARK in "".join(terms):
            return _derived("".join(terms))
        if is_sum:
            return _sum(scope, " ".join(terms), depth)
    return unknown(f"$({readable(command[:60])}) is not run")


def _expanded(scope: Scope, form: str, quoted: bool, depth: int) -> Iterator[_Piece]:
    parts = _BRACED.fullmatch(form[2:-1] if form[1] == "{" else form[1:])
    if form.startswith("$((") and form.endswith("))"):
        items = [number(scope, form[3:-2], depth)]
    elif form.startswith(("$(", "`")):
        items = [_substituted(scope, form[1 + (form[0] == "$") : -1].strip(), depth)]
    elif not parts or (parts[7] and parts[7] not in _CASES):
        items = [_unfollowed(scope, form)]
    else:
        items = _parameter(scope, parts, depth)
        if parts[5] and parts[5] != "?":
            yield from _alternative(scope, parts, items, quoted, depth)
            return
        if quoted and "*" in (parts[2], parts[3]):
            is_spaced = "".join(scope.variables.get("IFS", " ")).startswith(" ")
            items = [(" " if is_spaced else unknown("$IFS is changed")).join(items)]
    yield from _listed(items, quoted)


def _listed(items: list[str], quoted: bool) -> Iterator[_Piece]:
    for place, item in enumerate(items):
        yield from [(" ", "break")] if place else []
        yield item, "quoted" if quoted else "expanded"


def _parameter(scope: Scope, parts: re.Match[str], depth: int) -> list[str]:
    counts, name, index, *_, change = parts.groups()
    items = _items(scope, "@" if name == "*" else name)
    is_list = index in ("@", "*") or name in ("@", "*")
    if not is_list and index is not None:
        place = number(scope, index, depth)
        # An unknown item may stand for any number of them.
        if MARK in (
            before := place + "".join(items[: int(place) + 1] if place.isdecimal() else items)
        ):
            return [_derived(before)]
        items = items[int(place) :]
    if not is_list:
        items = items[:1] or [""]
    if (counts or change) and MARK in "".join(items):
        return [_derived("".join(items))]
    if counts:
        return [str(len(items) if is_list else len(items[0]))]
    return list(map(_CASES[change], items)) if change else items


def _alternative(
    scope: Scope, parts: re.Match[str], items: list[str], quoted: bool, depth: int
) -> Iterator[_Piece]:
    """Expand `${name:-word}`, `${name:=word}` or `${name:+word}`, with or without the colon."""
    _, name, index, colon, operator, word, _ = parts.groups()
    own = scope.get("@" if name == "*" else name)
    value = " ".join(items)
    is_set = bool(own) and bool(value or not colon)
    is_open = own is not None and MARK in value and not "".join(value.split(MARK)[::2]).strip()
    is_open |= MARK in value and is_flag(value.lstrip()) and operator == "+"
    if is_open or (index not in (None, "@", "*") and (not colon or operator == "=")):
        _unfollowed(scope, f"${{{parts[0]}}}" if operator == "=" or "$" in word else "")
        flags = either([], [word.replace('"', "")], f"${name} may be empty")
        items = [*flags] if MARK not in flags[0][:1] else [_derived(value or flags[0])]
        yield from _listed(items, quoted)
    elif is_set != (operator == "+"):
        yield from _listed(items if is_set else [""], quoted)
    else:
        inside = word[1:-1] if re.fullmatch(r'"[^"]*"', word) and quoted else word
        pieces = list(_pieces(scope, inside, quoted and '"' not in inside, depth))
        default = "".join(piece for piece, _ in pieces)
        if own is None:
            scope.defaults.setdefault(name, default)
        if operator == "=":
            scope.set(name, [default, *(own or [])[1:]])
            pieces = [(default, "bare")]
        yield from [("", "quoted")] if quoted else []
        for piece, kind in pieces:
            splits = not quoted and kind in ("bare", "expanded")
            yield piece, kind if kind == "break" else "expanded" if splits else "quoted"
