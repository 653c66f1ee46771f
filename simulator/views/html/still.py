"""A small picture of a timeline, for where scripts do not run.

Every result in a notebook needs one, so it is drawn with Pillow, which is quicker than matplotlib.
"""

import io
from math import floor, log10

from PIL import Image, ImageDraw, ImageFont

from schedules.ops import MAIN
from simulator.units import format_time
from simulator.views import palette
from simulator.views.data.bars import Bar
from simulator.views.data.chart import Chart, Row
from simulator.views.data.phases import LANE

PLOT_PIXELS = 720
_LEFT, _RIGHT, _AXIS = 136, 10, 24  # margins, in pixels
_TALL, _NAMED, _THIN = 20, 14, 6  # the heights of a computing row, the phases' and any other


def still_png(chart: Chart) -> bytes:
    """Draw a chart that was made for PLOT_PIXELS, and return it as a PNG of a few kilobytes."""
    pitches = [_height(row) + (4 if row.stream == MAIN else 1) for row in chart.rows]
    picture = Image.new("RGB", (_LEFT + PLOT_PIXELS + _RIGHT, _AXIS + sum(pitches) + 4), "white")
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(11)
    end_s = chart.window[1]
    _draw_axis(pen, end_s)
    bottom = _AXIS
    for row, pitch in zip(chart.rows, pitches):
        bottom += pitch
        _draw_row(pen, row, end_s, bottom)
    file = io.BytesIO()
    picture.quantize(64, Image.Quantize.MAXCOVERAGE).save(file, "png")
    return file.getvalue()


def _height(row: Row) -> int:
    return {MAIN: _TALL, LANE: _NAMED}.get(row.stream, _THIN)


def _x(time_s: float, end_s: float) -> int:
    return _LEFT + round(PLOT_PIXELS * min(time_s / end_s, 1))


def _draw_axis(pen: ImageDraw.ImageDraw, end_s: float) -> None:
    power = 10.0 ** floor(log10(end_s / 8))
    step_s = next(n * power for n in (1, 2, 5, 10) if n * power >= end_s / 8)
    for n in range(int(0.97 * end_s / step_s) + 1):
        x = _x(n * step_s, end_s)
        pen.line((x, _AXIS - 4, x, _AXIS), palette.MUTED)
        # Pillow's own font has no µ.
        text = format_time(n * step_s).replace("µ", "u") if n else "0"
        pen.text((x, _AXIS - 8), text, palette.INK, anchor="ms")


def _draw_row(pen: ImageDraw.ImageDraw, row: Row, end_s: float, bottom: int) -> None:
    height = _height(row)

    def box(bar: Bar) -> tuple[int, int, int, int]:
        left, right = _x(bar.start_s, end_s), _x(bar.end_s, end_s)
        top, low = (bottom - round(share * height) for share in (bar.high, bar.low))
        parted = row.drawing.parted and right - left >= 8
        return left, top, max(left, right - 1 - parted), max(top, low - 1)

    if row.stream == MAIN:
        pen.rectangle(box(Bar(0, end_s, "idle")), palette.IDLE)
        ink = palette.FAULT if row.faulty else palette.INK
        pen.text((_LEFT - 6, bottom - height / 2), row.title.replace(" ·", ","), ink, anchor="rm")
    for bar in row.drawing.bars:
        pen.rectangle(box(bar), palette.colour_of(bar.kind, bar.shade))
    for text, bar in row.drawing.captions:
        left, top, right, low = box(bar)
        if low - top >= 10 and text.isascii() and pen.textlength(text) < right - left:
            ink = palette.ink_on(palette.colour_of(bar.kind, bar.shade))
            pen.text(((left + right + 1) / 2, (top + low + 1) / 2), text, ink, anchor="mm")
