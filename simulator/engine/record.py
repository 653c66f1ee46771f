"""The record of a replay: arrays of times, and nothing of the state that produced them.

Whatever can fill these arrays, such as another replay or a measured trace, gets every result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from simulator.engine.lower import Lowered
from simulator.engine.system import RepresentativeRank, System
from topologies.network import Floats, Ints

NEVER = -1  # the time of what had not happened when the replay ended


class Times(NamedTuple):
    """The times of a program or block, with a row for each run and a column an instruction.

    An instruction is *posted* when all that it needs has ended and the host has launched it. A
    transfer starts when its last member has posted it, and anything else starts at once. A block's
    times count from its own start, so that all the fused uses of a block share one row.
    """

    posted_ns: Ints
    start_ns: Ints
    end_ns: Ints


@dataclass(frozen=True, eq=False)
class RankRecord:
    """Where one representative rank's times are."""

    representative: RepresentativeRank
    row: int  # in the times of its program
    block_rows: Ints  # by instruction: the row in the times of the block that it ran, or -1
    finished: bool
    died_ns: int | None = None


class Flows(NamedTuple):
    """An entry for each interval in which a transfer moved at one rate."""

    flow_set: Ints
    link_state: Ints
    axis: Ints  # an index into AXES
    start_ns: Ints
    end_ns: Ints
    flow_bytes: Floats  # moved by each flow of the set
    origins_ns: Ints  # all the intervals happen once from each of these times


class Abort(NamedTuple):
    """A timeout that ended the replay."""

    at_ns: int
    began_ns: int  # when the transfer stalled or the GPU died
    role: str | None  # of the stalled transfer; None for a dead GPU


@dataclass(frozen=True, eq=False)
class Record:
    """When every op of every representative rank ran, and what the links carried."""

    system: System
    ranks: list[RankRecord]  # in the order of the system's
    times: Mapping[Lowered, Times]
    flows: list[Flows]  # those outside fused blocks, then those of each fused block
    end_ns: int
    abort: Abort | None = None

    def program_times(self, rank: RankRecord) -> Times:
        """The rank's own row of its program's times."""
        posted_ns, start_ns, end_ns = self.times[rank.representative.lowered]
        return Times(posted_ns[rank.row], start_ns[rank.row], end_ns[rank.row])

    def block_times(self, rank: RankRecord, index: int) -> tuple[Lowered, Times]:
        """The block that the rank ran at this instruction, and its row of times."""
        program, row = rank.representative.lowered, rank.block_rows[index]
        block = program.blocks[program.block[index]]
        posted_ns, start_ns, end_ns = self.times[block]
        return block, Times(posted_ns[row], start_ns[row], end_ns[row])
