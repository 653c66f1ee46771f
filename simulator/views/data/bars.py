"""Turns the spans of a timeline row into bars and captions, at no more detail than can be seen."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from schedules.ops import Transfer
from schedules.pipelines.actions import Pair
from simulator.views.data.spans import KIND_NAMES, PHASES, Spans, Window, busy_until
from topologies.network import Floats, Ints

Captions = Literal["microbatch", "layer", "name"]

_GAP_PIXELS = 2  # a shorter wait does not break a pass in two
_GAP_SHARE = 0.1  # nor does one under this share of the pass, like each wait for a slow host
_POOLED_GAP_PIXELS = 8  # among pooled passes, a shorter wait shows as the bar's empty share
_LEAST_RUN = 3  # so many passes of one kind in a row are a warm-up or a cool-down
_CAPTION_PIXELS, _LETTER_PIXELS = 7, 9
SHORT_NAMES = {"all-gather": "AG", "reduce-scatter": "RS", "all-reduce": "AR", "all-to-all": "A2A"}
_EXCHANGES = {"dispatch": "D", "combine": "C", "dispatch gradient": "∇D", "combine gradient": "∇C"}
SHORT_NAMES |= _EXCHANGES
_SLOT_PIXELS = 6  # of a row of transfers too many to draw one by one
_LEAST_HEIGHT = 0.15  # so that a little traffic does not look like none
_SHADED = [KIND_NAMES.index(kind) for kind in PHASES.values()]


class Bar(NamedTuple):
    """One rectangle of a timeline row."""

    start_s: float
    end_s: float
    kind: str  # a key of `palette.KINDS`
    shade: float = 0.0  # from 0 for a rank's first chunk to 1 for its last
    low: float = 0.0  # in shares of the row's height
    high: float = 1.0


class Caption(NamedTuple):
    """Text for the middle of a box, to be left out if it does not fit."""

    text: str
    box: Bar


class Drawing(NamedTuple):
    """Everything that is drawn in one timeline row."""

    bars: list[Bar]
    captions: list[Caption]
    pairs: tuple[Window, ...] = ()  # where a forward and a backward run together
    stacked: bool = False  # some bars stand for several ops, and their heights for shares of time
    parted: bool = True  # each bar's ends are those of an op or a pass, and worth a line


def pass_starts(spans: Spans) -> Ints:
    """Find the first span of each pass or pair. Outside passes, a run of one kind counts as one."""
    return _changes(spans.step, np.where(spans.step < 0, spans.kind, -1))


def op_by_op(spans: Spans, shades: Floats, pixel_s: float, by: Captions) -> Drawing:
    """Draw the compute stream op by op. Touching ops of one kind and pass become one bar."""
    detail = {"microbatch": spans.action, "layer": spans.layer, "name": np.arange(len(spans))}[by]
    shade = _shade_of(spans, shades)
    firsts = np.union1d(_changes(spans.kind, spans.action, detail), _after_gaps(spans, 0))
    bars = [
        Bar(spans.start_s[a], spans.end_s[b - 1], KIND_NAMES[spans.kind[a]], shade[a])
        for a, b in _runs(firsts, spans)
    ]
    # A pass has one caption, on its longest stretch of computing.
    captions = []
    named = np.isin(spans.kind, _SHADED) if by == "microbatch" else np.ones(len(spans), bool)
    last = np.maximum.accumulate(np.where(named, np.arange(len(spans)), 0))  # a copy splits no pass
    for a, b in _runs(_changes(spans.action[last], detail[last]), spans):
        own = bars[np.searchsorted(firsts, a) : np.searchsorted(firsts, b)]
        box = max(own, key=lambda bar: (bar.kind in PHASES.values(), bar.end_s - bar.start_s))
        if (text := _text(spans, a, by)) and box.end_s - box.start_s >= _CAPTION_PIXELS * pixel_s:
            captions.append(Caption(text, box))
    return Drawing(bars, captions, _pairs(spans, pixel_s))


def pass_by_pass(spans: Spans, shades: Floats, pixel_s: float, passes: int) -> Drawing:
    """Draw the compute stream in cells of several passes, each stacked by where its time goes."""
    firsts = _pooled_cells(spans, pixel_s, passes) if passes > 1 else _pass_cells(spans, pixel_s)
    start_s, end_s = spans.start_s[firsts], np.maximum.reduceat(spans.end_s, firsts)
    if passes > 1:  # a sliver between two cells would be a seam that no pass has
        touches = start_s[1:] - end_s[:-1] <= _POOLED_GAP_PIXELS * pixel_s
        touches &= (spans.step[firsts[:-1]] >= 0) & (spans.step[firsts[1:]] >= 0)
        end_s[:-1][touches] = start_s[1:][touches]
    cell = np.searchsorted(firsts, np.arange(len(spans)), side="right") - 1
    shade = _shade_of(spans, shades) * (passes == 1)
    # Each kind and shade is a band. Shades are at most 1, so this sorts by kind first.
    bands, band = np.unique(2 * spans.kind + shade, return_inverse=True)
    shares = np.zeros((len(firsts), len(bands)))
    np.add.at(shares, (cell, band), (spans.end_s - spans.start_s) / (end_s - start_s)[cell])
    highs = shares.cumsum(axis=1)

    def bar(c: int, b: int) -> Bar:
        kind, shade = divmod(float(bands[b]), 2)
        low, high = highs[c, b] - shares[c, b], highs[c, b]
        return Bar(start_s[c], end_s[c], KIND_NAMES[int(kind)], shade, low, high)

    # Room for the longest number, so that a row is not numbered only up to 9.
    digits = len(str(max((action.microbatch for action in spans.actions), default=0)))
    wide = (end_s - start_s >= digits * _CAPTION_PIXELS * pixel_s) & (passes == 1)
    shown = np.flatnonzero(wide[cell] & np.isin(spans.kind, _SHADED))
    _, distinct = np.unique(cell[shown] * len(bands) + band[shown], return_index=True)
    boxes: dict[tuple[int, int], Bar] = {}
    # A pass that waits or copies split into several cells is still numbered once.
    number = np.cumsum(np.diff(spans.step[shown], prepend=-1) != 0)[distinct]
    for index, own in zip(shown[distinct].tolist(), number.tolist()):
        box, key = bar(cell[index], band[index]), (own, spans.action[index])
        boxes[key] = max(boxes.get(key, box), box, key=_area)
    captions = [Caption(str(spans.actions[a].microbatch), box) for (_, a), box in boxes.items()]
    bars = [bar(c, b) for c, b in np.argwhere(shares).tolist()]
    pairs = _pairs(spans, pixel_s) if passes == 1 else ()
    return Drawing(bars, captions, pairs, stacked=True, parted=passes == 1)


def _area(bar: Bar) -> float:
    return (bar.end_s - bar.start_s) * (bar.high - bar.low)


def _pass_cells(spans: Spans, pixel_s: float) -> Ints:
    """Find the first span of each pass, and of each part of one that follows a long wait."""
    starts, gaps = pass_starts(spans), _after_gaps(spans, _GAP_PIXELS * pixel_s)
    lengths_s = np.maximum.reduceat(spans.end_s, starts) - spans.start_s[starts]
    length_s = lengths_s[np.searchsorted(starts, gaps, side="right") - 1]
    is_long = spans.start_s[gaps] - spans.end_s[gaps - 1] > _GAP_SHARE * length_s
    return np.union1d(starts, gaps[is_long])


def _pooled_cells(spans: Spans, pixel_s: float, passes: int) -> Ints:
    """Find the first span of each cell of about `passes` passes.

    A cell never spans a long wait, the end of a warm-up, or long work outside the passes.
    """
    starts = pass_starts(spans)
    lengths_s = np.maximum.reduceat(spans.end_s, starts) - spans.start_s[starts]
    inside = spans.step[starts] >= 0
    # Brief work between two passes, such as a blocking send, joins the pass before it.
    between = np.maximum.accumulate(inside) & np.maximum.accumulate(inside[::-1])[::-1]
    kept = inside | ~between | (lengths_s >= _GAP_PIXELS * pixel_s)
    starts, inside = starts[kept], inside[kept]
    phase = np.where(np.isin(spans.kind, _SHADED), 1 << spans.kind, 0)
    runs = _changes(np.bitwise_or.reduceat(phase, starts))
    ends = np.append(runs[1:], len(starts))
    is_long = ends - runs >= _LEAST_RUN
    gaps = _after_gaps(spans, _POOLED_GAP_PIXELS * pixel_s)
    outside = np.flatnonzero(~inside)
    cuts = [0, len(starts)], runs[is_long], ends[is_long], outside, outside + 1
    edges = np.unique(np.concatenate([*cuts, np.searchsorted(starts, gaps)])).tolist()
    # The passes left over join the last cell, since alone they would be a stripe.
    cells = [starts[a : max(a + 1, b - passes + 1) : passes] for a, b in pairwise(edges)]
    return np.union1d(np.concatenate(cells), gaps)


def transfers(spans: Spans, window: Window, pixel_s: float, by: Captions) -> Drawing:
    """Draw transfers one by one or, if there are too many, as each time slot's busy share."""
    slots = max(1, round((window[1] - window[0]) / pixel_s / _SLOT_PIXELS))
    wide = spans.end_s - spans.start_s >= pixel_s
    crowded = np.count_nonzero(~wide) > slots / 3
    bars = list(_slotted(spans.where(~wide), window, slots)) if crowded else []
    captions: list[Caption] = []
    for index in np.flatnonzero(wide | (not crowded)).tolist():
        bar = Bar(spans.start_s[index], spans.end_s[index], KIND_NAMES[spans.kind[index]])
        bars.append(bar)
        clear = not captions or captions[-1].box.end_s <= bar.start_s
        if clear and bar.end_s - bar.start_s >= _CAPTION_PIXELS * pixel_s:
            op = spans.ops[spans.op[index]]
            numbered = by != "name" and isinstance(op, Transfer) and op.axis == "pp"
            text = _text(spans, index, "microbatch") if numbered else ""
            cramped = bar.end_s - bar.start_s < len(op.name) * _LETTER_PIXELS * pixel_s
            name = SHORT_NAMES.get(op.name, op.name) if cramped else op.name
            if by == "microbatch" and op.name in _EXCHANGES:  # to tell whose compute hides it
                text = f"{_EXCHANGES[op.name]} {_text(spans, index, by)}"
            if bar.end_s - bar.start_s >= len(text or name) * _CAPTION_PIXELS * pixel_s:
                captions.append(Caption(text or name, bar))
    return Drawing(bars, captions, stacked=bool(crowded), parted=not crowded)


def _slotted(spans: Spans, window: Window, slots: int) -> Iterator[Bar]:
    edges_s = np.linspace(*window, slots + 1)
    for kind in np.unique(spans.kind).tolist():
        own = spans.where(spans.kind == kind)
        shares = np.diff(busy_until(own.start_s, own.end_s, edges_s)) / np.diff(edges_s)
        for slot in np.flatnonzero(shares > 1e-9).tolist():
            half = max(shares[slot], _LEAST_HEIGHT) / 2
            yield Bar(edges_s[slot], edges_s[slot + 1], KIND_NAMES[kind], 0, 0.5 - half, 0.5 + half)


def _text(spans: Spans, index: int, by: Captions) -> str:
    if by == "name":
        return spans.ops[int(spans.op[index])].name
    if by == "layer":
        return f"L{spans.layer[index]}" if spans.layer[index] >= 0 else ""
    return str(spans.actions[spans.action[index]].microbatch) if spans.action[index] >= 0 else ""


def _pairs(spans: Spans, pixel_s: float) -> tuple[Window, ...]:
    return tuple(
        (spans.start_s[a], spans.end_s[b - 1])
        for a, b in _runs(_changes(spans.step), spans)
        if spans.step[a] >= 0
        and isinstance(spans.steps[spans.step[a]], Pair)
        and spans.end_s[b - 1] - spans.start_s[a] >= 2 * _CAPTION_PIXELS * pixel_s
    )


def _shade_of(spans: Spans, shades: Floats) -> Floats:
    """`shades` has an entry for each action."""
    return np.where(np.isin(spans.kind, _SHADED), np.append(shades, 0)[spans.action], 0)


def _changes(*columns: Ints) -> Ints:
    changed = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return np.concatenate([[0], np.flatnonzero(changed) + 1])


def _after_gaps(spans: Spans, longer_than_s: float) -> Ints:
    return np.flatnonzero(spans.start_s[1:] - spans.end_s[:-1] > longer_than_s) + 1


def _runs(firsts: Ints, spans: Spans) -> Iterator[tuple[int, int]]:
    return pairwise([*firsts.tolist(), len(spans)])
