"""What the engine is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from schedules.ops import Workload
from simulator.cost.model import CostModel
from simulator.errors import refuse
from topologies.network import Floats, Ints

NS = 10**9  # the clock counts whole nanoseconds
MAX_TIME_NS = 36525 * 86400 * NS  # 100 years


def to_ns(time_s: float) -> int:
    """Seconds as the nearest whole number of nanoseconds."""
    return round(time_s * NS)


def check_duration(time_ns: int) -> None:
    """Refuses a run that is too long for a record, which holds times in 64 bits."""
    if time_ns > MAX_TIME_NS:
        cause = "would run for over 100 years, which is the clock's limit"
        fix = "check the model's sizes, and the units: a bare rate is in bytes a second"
        raise refuse("", cause, fix)


@dataclass(frozen=True, eq=False)
class Placed:
    """A workload on GPUs of its own."""

    workload: Workload
    gpus: Ints  # of each rank
    start_ns: int = 0
    cost_model: CostModel = field(default_factory=CostModel)


@dataclass(frozen=True, eq=False)
class Period:
    """A span of time in which no fault starts or ends."""

    start_ns: int = 0
    link_capacity: Mapping[int, float] = field(default_factory=dict)  # of the links that are hit
    gpu_speed: Mapping[int, float] = field(default_factory=dict)  # 0 if it is dead
    jitter: Floats | None = None  # further speed factors, indexed [GPU, step]

    @property
    def has_outage(self) -> bool:
        """Whether a link is down or a GPU dead, so that a timeout may expire."""
        return 0 in self.link_capacity.values() or 0 in self.gpu_speed.values()


@dataclass(frozen=True, eq=False)
class Conditions:
    """The faults of a run, as consecutive periods, and how long a stall lasts before it aborts."""

    periods: tuple[Period, ...] = (Period(),)
    timeout_ns: int = 600 * NS

    @property
    def has_jitter(self) -> bool:
        return any(period.jitter is not None for period in self.periods)
