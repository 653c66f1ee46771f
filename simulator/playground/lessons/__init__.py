"""The lessons that the playground opens on. Each is small enough to redraw as a slider moves.

A lesson's `explain` works its formula in ms, MB and GB/s, so that a size over a rate is a time.
"""

from simulator.playground.lessons.data_parallel import BUCKETS, ZERO
from simulator.playground.lessons.faults import FAULTS
from simulator.playground.lessons.hashing import HASHING
from simulator.playground.lessons.nodes import EXPERTS, TENSOR
from simulator.playground.lessons.pipelines import BUBBLES, SCHEDULES, SITES
from simulator.playground.lessons.tail import TAIL

__all__ = ["LESSONS", "SCHEDULES"]

LESSONS = {
    one.name: one for one in (BUBBLES, BUCKETS, ZERO, TENSOR, EXPERTS, FAULTS, SITES, HASHING, TAIL)
}
