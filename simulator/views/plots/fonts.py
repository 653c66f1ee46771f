"""Users' names in any script: drawn with an installed font that has them, or in Latin letters."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import ParamSpec, TypeVar

from anyascii import anyascii
from matplotlib.axes import Axes
from matplotlib.font_manager import FontEntry, findfont, findSystemFonts, fontManager, get_font
from matplotlib.text import Text

Arguments = ParamSpec("Arguments")
Drawn = TypeVar("Drawn", Axes, list[Axes])


def legible(plot: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn]:
    """Decorate a function that plots, so that no letter of its text is drawn as an empty box."""

    @wraps(plot)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Drawn:
        drawn = plot(*args, **kwargs)
        _mend_all(drawn)
        return drawn

    return wrapped


def _mend_all(drawn: Axes | list[Axes]) -> None:
    for ax in drawn if isinstance(drawn, list) else [drawn]:
        for axis in (ax.xaxis, ax.yaxis):
            labels = axis.get_majorticklabels()
            # An axis writes its labels anew whenever it is drawn, so it must be told of them.
            if sum(map(_mend, labels)):
                axis.set_ticklabels([label.get_text() for label in labels])
        for artist in (ax, *ax.figure.legends):
            for text in artist.findobj(Text):
                _mend(text)


def _mend(text: Text) -> bool:
    """Give the text the fonts that it needs. Return whether some of it had to be respelled."""
    words = text.get_text()
    if words.isascii():
        return False
    own = _letters(findfont(text.get_fontproperties()))
    fonts = {c: _font_with(c) for c in words if not c.isspace() and ord(c) not in own}
    if found := [font for font in fonts.values() if font]:
        names = [*text.get_fontfamily(), *(font.name for font in found)]
        text.set_fontfamily(list(dict.fromkeys(names)))
        text.set_fontweight("normal")  # few of these fonts have a bold face
    latin = {ord(c): anyascii(c) or f"[U+{ord(c):04X}]" for c, font in fonts.items() if not font}
    text.set_text(words.translate(latin))
    return bool(latin)


@cache
def _font_with(letter: str) -> FontEntry | None:
    return next((font for font in _installed() if ord(letter) in _letters(font.fname)), None)


@cache
def _installed() -> list[FontEntry]:
    """The upright fonts of this machine, with regular sans-serif faces first."""
    paths = set(findSystemFonts())
    # matplotlib's own list is as old as its first import.
    for path in sorted(paths - {font.fname for font in fontManager.ttflist}):
        with suppress(OSError, RuntimeError, ValueError):  # a broken font, or one of bitmaps
            fontManager.addfont(path)
    # matplotlib's bundled fonts are left out: one of them has a box for every letter.
    fonts = [f for f in fontManager.ttflist if f.fname in paths and f.style == "normal"]
    fonts = [font for font in fonts if "lastresort" not in font.name.lower().replace(" ", "")]
    return sorted(fonts, key=lambda f: (f.weight not in (400, "normal"), "Serif" in f.name, f.name))


@cache
def _letters(path: str) -> frozenset[int]:
    try:
        return frozenset(get_font(path).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()
