"""What is left to replay after folding: one rank, channel and link of each class."""

from dataclasses import dataclass, field
from typing import NamedTuple

from schedules.ops import Program, Transfer
from simulator.cost.model import CostModel
from simulator.engine.fold.traffic import plan_of
from simulator.engine.inputs import NS, Conditions, to_ns
from topologies.collectives.groups import GroupTopology
from topologies.collectives.patterns import Pattern
from topologies.hardware.gpus import Gpu
from topologies.network import Floats, Ints, Network
from topologies.sparse import Sparse

RATE_UNIT = 1000  # rates are whole thousandths of a byte a second
WORK_PER_BYTE = NS * RATE_UNIT

Seat = tuple[str, bool]  # a role, and whether the rank is the receiver in it


class Stretch(NamedTuple):
    """A phase of a collective, in the engine's units."""

    latency_ns: int
    lane: int
    work: int  # bytes of one flow, times WORK_PER_BYTE
    flow_rate: float


class Course(NamedTuple):
    """How one transfer runs on one channel."""

    stretches: tuple[Stretch, ...]
    delay_ns: int
    sms: int
    sent_bytes: float


@dataclass(eq=False)
class Channel:
    role: str
    shape: GroupTopology
    paired: bool
    members: list[int] = field(default_factory=list)  # the actor in each kept seat
    lanes: dict[Pattern, tuple[int, float]] = field(default_factory=dict)  # number, wire latency
    courses: dict[Transfer, Course] = field(default_factory=dict)

    def course(self, op: Transfer) -> Course:
        if op not in self.courses:
            plan = plan_of(op, self.shape)
            stretches = []
            for phase in plan.phases:
                lane, wire_s = self.lanes[phase.pattern]
                latency_ns = to_ns(phase.latency_s + phase.hops * wire_s)
                work = round(phase.flow_bytes * WORK_PER_BYTE)
                stretches.append(Stretch(latency_ns, lane, work, phase.flow_rate))
            sent_bytes = 0.0 if op.receives else plan.sent_bytes
            sms = 0 if op.on_reserved_sms else plan.sms
            self.courses[op] = Course(tuple(stretches), to_ns(op.delay_s), sms, sent_bytes)
        return self.courses[op]


@dataclass(eq=False)
class Actor:
    """A rank that stands for its class."""

    job: int
    rank: int  # within its job
    gpu_index: int
    count: int
    program: Program
    cost_model: CostModel
    start_ns: int
    channels: dict[Seat, Channel] = field(default_factory=dict)

    @property
    def gpu(self) -> Gpu:
        return self.cost_model.gpu


class LinkState(NamedTuple):
    """The kept links while one set of faults holds."""

    capacity: Floats
    loads: Sparse  # flows of all the real lanes of a class, as kept lanes by kept links


@dataclass(frozen=True, eq=False)
class System:
    network: Network
    conditions: Conditions
    actors: list[Actor]
    actor_of: list[Ints]  # by job and rank
    lane_channels: list[Channel]
    link_class: Ints  # of every link in the network
    states: list[LinkState]
    state_of: list[int]  # by period
