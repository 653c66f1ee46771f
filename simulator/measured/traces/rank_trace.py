"""One rank's trace as arrays: its GPU work, when the host launched it, and its steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simulator.measured.traces.labels import Label
from topologies.network import Floats, Ints

UNKNOWN = -1
# Neighbours on one stream can overlap by about this much, as their times are recorded.
TOLERANCE_NS = 3000


class Step(NamedTuple):
    """A step lasts from when both the host and the GPU reach it until both have finished it."""

    name: str
    start_ns: int
    end_ns: int
    host_end_ns: int


@dataclass(frozen=True, eq=False)
class RankTrace:
    """The arrays have an entry for each kernel, copy and collective, in order of their starts.

    A collective starts when its own rank is ready, so its time includes the wait for its peers.
    """

    file: str
    rank: int | None
    world_size: int | None
    origin_us: float  # the rank's clock at time 0
    labels: list[Label]
    label: Ints
    stream: Ints
    start_ns: Ints
    end_ns: Ints
    launch_ns: Ints  # or UNKNOWN
    correlation: Ints  # of its launch call, or a simulated op's number; or UNKNOWN
    transfer_ns: Ints  # of a collective without its wait, which only a simulated trace states
    step: Ints  # an index into `steps`: the one that launched it; or UNKNOWN
    steps: list[Step]
    step_count: int  # a simulated trace has one `Step` for all of them; 0 if it is only a part
    syncs_ns: Ints  # a row for each call in which the host waited for the GPU: its start and end
    notes: list[str]

    @cached_property
    def work(self) -> Ints:
        """KERNEL, COPY or COLLECTIVE, for each entry."""
        return np.array([each.work for each in self.labels], np.int64)[self.label]

    @property
    def has_launches(self) -> bool:
        return bool((self.launch_ns != UNKNOWN).any())

    @property
    def is_simulated(self) -> bool:
        return bool((self.transfer_ns != UNKNOWN).any())

    @property
    def step_time_s(self) -> float:
        return self.per_step_s(sum(each.end_ns - each.start_ns for each in self.steps))

    def per_step_s(self, time_ns: float) -> float:
        """A time summed over the steps, as a mean."""
        return float(time_ns) / 1e9 / (self.step_count or 1)

    def launched(self, chosen: Ints) -> Ints:
        """These entries in the order in which the host launched them."""
        return chosen[np.argsort(self.launch_ns[chosen], kind="stable")]

    def label_ns(self) -> Floats:
        """The total duration of the work that the steps launched under each label."""
        durations_ns = (self.end_ns - self.start_ns) * (self.step != UNKNOWN)
        return np.bincount(self.label, durations_ns, len(self.labels)).astype(float)
