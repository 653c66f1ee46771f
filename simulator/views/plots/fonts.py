"""Users' names in any script: matplotlib falls back on the installed fonts that have them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import ParamSpec, TypeVar

from matplotlib.axes import Axes
from matplotlib.font_manager import FontEntry, findfont, findSystemFonts, fontManager, get_font
from matplotlib.text import Text

# matplotlib brings this font, which has a sign for each script. It warns unless that is asked for.
_LAST_RESORT = "Last Resort High-Efficiency"

Arguments = ParamSpec("Arguments")
Drawn = TypeVar("Drawn", Axes, list[Axes])


def legible(plot: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn]:
    """Decorate a function that plots, so that its texts have fonts for all their letters."""

    @wraps(plot)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Drawn:
        drawn = plot(*args, **kwargs)
        for text in _texts(drawn):
            if not text.get_text().isascii():
                _add_fallbacks(text)
        return drawn

    return wrapped


def _texts(drawn: Axes | list[Axes]) -> list[Text]:
    axes = drawn if isinstance(drawn, list) else [drawn]
    return [text for ax in axes for each in (ax, *ax.figure.legends) for text in each.findobj(Text)]


def _add_fallbacks(text: Text) -> None:
    own = _letters(findfont(text.get_fontproperties()))
    if missing := [c for c in text.get_text() if not c.isspace() and ord(c) not in own]:
        names = [font.name for font in map(_font_with, missing) if font]
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *names, _LAST_RESORT])))
        text.set_fontweight("normal")  # few of these fonts have a bold face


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
