"""How many GPUs of each rack a job gets, where a rack is one scale-up domain, as in NVL72.

Slurm gives a job equal segments of racks, and its users size them to hold whole groups.
"""

from collections.abc import Sequence
from math import prod

from simulator.scenario.schema import sections as schema


def segment_gpus(rack: int, node: int, gpus: int, layouts: Sequence[schema.Parallel]) -> int:
    """Choose the segment that cuts the fewest kinds of group, and then that divides the job."""
    if gpus <= rack:
        return rack
    spans = [span for kind in zip(*map(_spans, layouts)) for span in kind if span]

    def faults(size: int) -> tuple[int, ...]:
        cuts = [(size % span if span <= rack else span % size) > 0 for span in (*spans, gpus)]
        # Layouts are mostly powers of two, so such a segment suits a job whatever its layout.
        return *cuts, cuts[-1] or size.bit_count() > 1, -(-gpus // size), size

    return min((n for n in range(rack // 2, rack + 1) if n % node == 0), key=faults, default=rack)


def _spans(parallel: schema.Parallel) -> list[int]:
    """The ranks in a row that hold a group of each kind, the busiest first; 0 where none do."""
    order = parallel.order.split("-")

    def span(axis: str, degree: int) -> int:
        inner = order[: order.index(axis)]
        if "dp" in inner or degree == 1:
            return 0
        return degree * prod(int(getattr(parallel, each)) for each in inner)

    experts = parallel.ep * parallel.expert_tp
    shards = parallel.shard_group if parallel.zero else None
    return [span("tp", parallel.tp), experts, span("cp", parallel.cp), (shards or 0) * parallel.tp]
