"""The host's own time between launches: without its waits for the GPU, and without the profiler."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from simulator.measured.recordings.recording import Work

# What the profiler adds to each operator that it records, with shapes. Qwen3-0.6B's step on an H100
# is bound by its host, has 30,430 operators, and takes 175 ms unprofiled and 298 ms profiled.
PROFILER_US = 4.0
_LEAST_SHARE = 0.3  # of the host's time that is its own, however many operators it runs. Assumed
_CLOSE = 0.01  # steps vary by about this much, so a smaller difference says nothing of the host


def own_times_s(
    times_us: Sequence[float], waits_us: Sequence[tuple[float, float]], operators_us: list[float]
) -> list[float]:
    """The host's own time between each two of these instants."""
    edges_us, waited_us = [times_us[0] - 1], [0.0]
    for start_us, end_us in waits_us:
        if end_us > (start_us := max(start_us, edges_us[-1])):
            edges_us += [start_us, end_us]
            waited_us += [waited_us[-1], waited_us[-1] + end_us - start_us]
    busy_us = np.diff(np.array(times_us) - np.interp(times_us, edges_us, waited_us)).clip(0)
    counts = [
        bisect_right(operators_us, b) - bisect_left(operators_us, a) for a, b in pairwise(times_us)
    ]
    # An operator's cost falls before and after its launch, so what a gap cannot give is owed.
    own_s, owed_us = [], 0.0
    for gap_us, count in zip(busy_us.tolist(), counts):
        owed_us += PROFILER_US * count
        taken_us = min(owed_us, gap_us * (1 - _LEAST_SHARE))
        owed_us -= taken_us
        own_s.append((gap_us - taken_us) / 1e6)
    return own_s


def scaled_to(steps: Sequence[Sequence[Work]], step_s: float, most: float = 2) -> list[list[Work]]:
    """The steps with the host's times scaled, so that they last `step_s` if they can."""
    scale, low, high = 1.0, _LEAST_SHARE, most
    for _ in range(12):
        ratio = sum(_length_s(step, scale) for step in steps) / len(steps) / step_s
        if abs(ratio - 1) < _CLOSE:
            break
        low, high = (low, scale) if ratio > 1 else (scale, high)
        scale = (low * high) ** 0.5
    return [[work._replace(host_s=work.host_s * scale) for work in step] for step in steps]


def _length_s(step: Sequence[Work], scale: float) -> float:
    """The step's length as it was recorded, with the stand-in's copies in place of a network."""
    host_s, ends_s = 0.0, list[float]()
    free_s: dict[str, float] = defaultdict(float)
    for work in step:
        host_s += work.host_s * scale
        start_s = max(host_s, free_s[work.stream], *(ends_s[need] for need in work.needs))
        free_s[work.stream] = end_s = start_s + work.gap_s + work.time_s
        ends_s.append(end_s)
        host_s = end_s if work.syncs_host else host_s
    return max(ends_s)
