"""A recording on another number of GPUs. Only the data-parallel degree can change."""

from dataclasses import dataclass
from functools import cached_property
from math import lcm

from schedules.ops import MAIN
from simulator.errors import refuse
from simulator.measured.recordings.recording import Collective, Group, Recording, Work

_FEW_BYTES = 4096  # from each rank: a gather of losses or counts, and not of weights


@dataclass(frozen=True, eq=False)
class Resizing:
    """Each rank keeps its batch, and the outermost data-parallel groups grow or shrink."""

    recording: Recording
    gpus: int

    def _is_outer(self, group: Group) -> bool:
        return group.axis == "dp" and group.size * group.stride == self.recording.gpus

    def _moves_shards(self, each: Collective) -> bool:
        is_large = each.size_bytes > _FEW_BYTES * each.group.size
        return each.kind in ("all_gather", "reduce_scatter") and is_large

    @cached_property
    def _outer(self) -> list[Collective]:
        return [each for each in self.recording.collectives if self._is_outer(each.group)]

    @cached_property
    def is_sharded(self) -> bool:
        """Whether the groups that change divide the model's state among their ranks."""
        return any(map(self._moves_shards, self._outer))

    @property
    def _may_split_layers(self) -> bool:
        """Whether a large collective of an outer group blocks the stream before some attention."""
        blocks = False
        for work in self.recording.steps[0] if self.recording.origin != "simulator" else ():
            if (each := work.collective) and work.stream == MAIN and each in self._outer:
                blocks |= (
                    each.kind != "broadcast" and each.size_bytes > _FEW_BYTES * each.group.size
                )
            elif blocks and work.shares[1]:
                return True
        return False

    @cached_property
    def unit(self) -> int:
        """The fewest GPUs that hold every inner group whole."""
        groups = self.recording.groups if self._outer else [Group("", self.recording.gpus, 1, "")]
        return lcm(*(g.stride * (1 if self._is_outer(g) else g.size) for g in groups))

    @cached_property
    def obstacle(self) -> str:
        """Why the recording says nothing of this many GPUs, or nothing if it does."""
        recording = self.recording
        optimizer = [work for work in recording.work if work.purpose == "optimizer"]
        if self.gpus == recording.gpus:
            return ""
        if not self._outer:
            return "it has no data-parallel group that spans the job, and could grow or shrink"
        if any(each.kind == "all_to_all" for each in self._outer):
            return "its all-to-alls span the job, so each rank's share of the model would change"
        if self._may_split_layers:
            return "its layers wait for collectives that span the job, as in tensor parallelism"
        if self.gpus % self.unit:
            return f"its inner groups need a multiple of {self.unit:,} GPUs"
        if self.is_sharded and self.gpus < recording.gpus:
            return "its state is sharded, and the memory that larger shards take is unknown"
        if self.is_sharded and not optimizer:
            return "its state is sharded, and it does not mark the optimizer's work, which shrinks"
        if self.is_sharded and any(work.shares[0] for work in optimizer):
            return "its sharded optimizer multiplies whole matrices, which do not divide evenly"
        return ""

    def check(self) -> None:
        """Refuse a number of GPUs for which the recording cannot stand."""
        if self.obstacle:
            recorded = self.recording.gpus
            cause = f"is {self.gpus:,}, but the recording is of {recorded:,}, and {self.obstacle}"
            fix = f"use {recorded:,} GPUs, or record it with `clustersim record --gpus {self.gpus}`"
            raise refuse("cluster.gpus", cause, fix)

    def work(self, work: Work) -> Work:
        """A whole buffer keeps its size, and a sharded optimizer has less to update."""
        growth, each = self.gpus / self.recording.gpus, work.collective
        if growth == 1:
            return work
        if each and self._is_outer(each.group):
            from_each = each.kind == "all_gather" and not self._moves_shards(each)
            group = each.group._replace(size=self.gpus // each.group.stride)
            size_bytes = each.size_bytes * (growth if from_each else 1)
            return work._replace(collective=Collective(each.kind, size_bytes, group))
        if self.is_sharded and work.purpose == "optimizer":
            return work._replace(time_s=work.time_s / growth)
        return work
