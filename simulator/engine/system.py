"""What is left to replay after folding: one rank, channel and link of each class."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from schedules.ops import MAIN, Program, Transfer
from simulator.cost.model import CostModel
from simulator.engine.fold.traffic import plan_of
from simulator.engine.inputs import NS, Conditions, to_ns
from simulator.engine.lower import Endpoint, Lowered
from topologies.collectives.groups import GroupTopology
from topologies.collectives.patterns import Pattern
from topologies.hardware.gpus import Gpu
from topologies.network import Floats, Ints, Network
from topologies.sparse import Sparse

RATE_UNIT = 1000  # rates are whole thousandths of a byte a second
WORK_PER_BYTE = NS * RATE_UNIT


class TimedPhase(NamedTuple):
    """A phase of a collective, in the engine's units."""

    latency_ns: int
    flow_set: int
    work: int  # bytes of one flow, times WORK_PER_BYTE
    flow_rate: float
    passes: int  # how often it pays the latency of the wires


class TransferPlan(NamedTuple):
    """How one transfer runs on one channel."""

    phases: tuple[TimedPhase, ...]
    delay_ns: int
    sms: int
    sent_bytes: float


Terms = tuple[float, float, bool, bool, str, str, str, int]


@lru_cache(4096)
def terms_of(op: Transfer) -> Terms:
    """All that decides how a transfer runs. If its members' terms differ, the greatest hold."""
    blocks, way = op.stream == MAIN, (op.kind, op.axis, str(op.exchange), op.times)
    return op.size_bytes, op.delay_s, op.on_reserved_sms, blocks, *way


@dataclass(eq=False)
class Channel:
    """One group of ranks in one role, like an NCCL communicator."""

    role: str
    topology: GroupTopology
    paired: bool  # its members are a sender and a receiver
    cost_model: CostModel = field(default_factory=CostModel)  # of its job
    members: list[int] = field(default_factory=list)  # indices into the system's ranks
    # For each traffic pattern: the number of its flow set, and the wire latency of one pass.
    flow_sets: dict[Pattern, tuple[int, float]] = field(default_factory=dict)
    plans: dict[Transfer, TransferPlan] = field(default_factory=dict)

    def plan(self, op: Transfer) -> TransferPlan:
        """How this transfer runs here."""
        if op not in self.plans:
            plan = plan_of(op, self.topology)
            phases = []
            for phase in plan.phases:
                flow_set, wire_s = self.flow_sets[phase.pattern]
                latency_ns = to_ns(phase.latency_s + phase.passes * wire_s)
                work = round(phase.flow_bytes * WORK_PER_BYTE)
                phases.append(TimedPhase(latency_ns, flow_set, work, phase.flow_rate, phase.passes))
            sent_bytes = 0.0 if op.receives else plan.sent_bytes
            sms = 0 if op.on_reserved_sms else plan.sms
            delay_ns = to_ns(op.delay_s + self.cost_model.lateness_s(op, self.topology.size, plan))
            self.plans[op] = TransferPlan(tuple(phases), delay_ns, sms, sent_bytes)
        return self.plans[op]


@dataclass(eq=False)
class RepresentativeRank:
    """A rank that is replayed for all the ranks of its class."""

    job: int
    rank: int  # within its job
    gpu_index: int
    count: int  # of the ranks in its class
    program: Program
    lowered: Lowered
    gpu: Gpu
    start_ns: int
    channels: dict[Endpoint, Channel] = field(default_factory=dict)


class LinkState(NamedTuple):
    """The kept links while one set of faults holds."""

    capacity: Floats
    loads: Sparse  # kept flow sets by kept links, with the flows of all the sets of each class
    detour_ns: Ints  # what each kept flow set's wire latency gains, on its way round dead links


@dataclass(frozen=True, eq=False)
class System:
    """All that a replay needs: lowered programs, channels, links and faults."""

    network: Network
    conditions: Conditions
    ranks: list[RepresentativeRank]
    class_of: list[Ints]  # by job and rank: an index into `ranks`
    flow_set_channels: list[Channel]
    link_class: Ints  # of every link in the network
    states: list[LinkState]
    state_of: list[int]  # by period

    @cached_property
    def op_count(self) -> int:
        """The instructions of all its ranks, and those of every block that they run."""
        return sum(rank.lowered.op_count for rank in self.ranks)
