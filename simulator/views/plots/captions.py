"""The text on a timeline's bars."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text

from simulator.errors import printable
from simulator.views.data.bars import Bar
from simulator.views.data.chart import Row
from simulator.views.data.phases import LANE
from simulator.views.palette import INK, colour_of, ink_on

_CAPTION_PT, LEAST_PT = 8.0, 5.0
_LETTER_PIXELS = 9  # of a phase's name


def draw_captions(ax: Axes, row: Row, top: float, height: float, pixel_s: float) -> None:
    """Write a row's captions on its bars. A phase too brief for its name is named above it."""
    above: dict[str, Bar] = {}
    for text, box in row.drawing.captions:
        if row.stream == LANE and box.end_s - box.start_s < len(text) * _LETTER_PIXELS * pixel_s:
            above.setdefault(text, box)
        else:
            ax.add_artist(_Caption(text, box, top, height))
    start_s, free_s = ax.get_xlim()
    for text, box in reversed(above.items()):  # each gives way to the left
        middle_s, half_s = (
            (box.start_s + box.end_s) / 2,
            (len(text) + 1) * _LETTER_PIXELS * pixel_s / 2,
        )
        at_s = max(min(middle_s, free_s - half_s), start_s + half_s)
        free_s = at_s - half_s
        look = {"color": INK, "fontsize": _CAPTION_PT - 1, "parse_math": False, "in_layout": False}
        ax.text(at_s, top - 0.1, printable(text), look, ha="center", va="bottom")
        ax.plot(
            [at_s, middle_s], [top - 0.1, top], color=INK, linewidth=0.6, scalex=False, scaley=False
        )


class _Caption(Text):
    """Text that shrinks to its bar, or stays away. The room is known only when it is drawn."""

    def __init__(self, text: str, box: Bar, top: float, height: float) -> None:
        upper, lower = top + (1 - box.high) * height, top + (1 - box.low) * height
        super().__init__(
            (box.start_s + box.end_s) / 2,
            (upper + lower) / 2,
            printable(text),
            color=ink_on(colour_of(box.kind, box.shade)),
            horizontalalignment="center",
            verticalalignment="center_baseline",
            parse_math=False,
            in_layout=False,
        )
        self._corners = np.array([(box.start_s, upper), (box.end_s, lower)])

    def draw(self, renderer: RendererBase) -> None:
        corners = self.get_transform().transform(self._corners)
        width_pt, height_pt = abs(corners[1] - corners[0]) / renderer.points_to_pixels(1)
        # A digit, and a letter on average, is about 0.64 of the font's size wide.
        letters = len(self.get_text()) or 1
        margin_pt = 0.6 if letters == 1 else 2  # or neighbours read as one long number
        size_pt = min(_CAPTION_PT, (width_pt - margin_pt) / (0.64 * letters), height_pt)
        if size_pt >= LEAST_PT:
            self.set_fontsize(int(size_pt))
            super().draw(renderer)
