"""How large a job may be. Each check comes before the work that it bounds.

docs/limits.md lists these with the limits on files, which are beside their readers.
"""

from typing import Any

from schedules.job import Job
from schedules.pipelines.registry import SCHEDULES
from simulator.errors import refuse
from simulator.scenario.schema import sections as schema
from topologies.hardware.cluster import Cluster

MAX_LAYER_PASSES = 4_000_000  # layers × microbatches × steps
MAX_STAGE_PASSES = 1_000_000  # stages × microbatches × steps; each takes some 4 kB
MAX_RING_STEPS = 65_536  # layers × cp, under ring attention
MAX_JOBS = MAX_FAULTS = 1024
MAX_CABLES = 4 * schema.MAX_GPUS  # of one kind, inside the nodes
MAX_FAULTY_STATES = 2**24  # times at which links change × GPUs; each takes some 200 bytes


def check_lists(data: dict[str, Any]) -> None:
    """Refuse too many jobs or faults, before any of them is validated."""
    for key, limit, fix in (
        ("jobs", MAX_JOBS, "keep those that share links with the one you study"),
        ("faults", MAX_FAULTS, "give one fault a list of ranks, or use `reliability`"),
    ):
        if isinstance(items := data.get(key), list) and len(items) > limit:
            raise refuse(key, f"{len(items):,} {key} are over the limit of {limit:,}", fix)


def check_faults(scenario: schema.Scenario, gpus: int) -> None:
    """Refuse too many faults. Every change to a link gives the whole network another state."""
    on_links = [fault for fault in scenario.faults if "slowdown" not in fault.given()]
    times = {time for fault in on_links for time in (fault.at, fault.until) if time}
    if len(times) * gpus > MAX_FAULTY_STATES:
        cause = (
            f"links change {len(times):,} times, which is over the limit of"
            f" {MAX_FAULTY_STATES // gpus:,} on {gpus:,} GPUs"
        )
        raise refuse("faults", cause, "let faults share their `at` and `until`, or use fewer")


def check_cables(cluster: Cluster) -> None:
    """Refuse a cluster whose graph would be too large to build."""
    meshed = cluster.wiring == "mesh" and cluster.fabric.kind != "torus"
    peers = min(cluster.gpus, cluster.gpus_per_node) - 1 if meshed else 0
    for key, count, what in (
        ("nics_per_node", cluster.nodes * cluster.nics_per_node, "NICs"),
        (
            "fabric.planes",
            cluster.nodes * cluster.nics_per_node * cluster.fabric.planes,
            "NIC ports",
        ),
        ("gpus_per_node", cluster.gpus * peers // 2, "cables between GPUs"),
    ):
        if count > MAX_CABLES:
            cause = f"{count:,} {what} are over the limit of {MAX_CABLES:,}"
            raise refuse(f"cluster.{key}", cause, "lower it, or cluster.gpus")


def expected_chunks(parallel: schema.Parallel) -> int:
    """A rank's chunks, before its order is written. One's own is taken to have the least."""
    entry = SCHEDULES.get(parallel.schedule) if isinstance(parallel.schedule, str) else None
    if entry:
        return (entry.takes_chunks and parallel.virtual_stages) or entry.chunks
    return parallel.virtual_stages or 1


def check_passes(job: Job, chunks: int, steps: int) -> None:
    """Refuse a job with too many passes to replay."""
    layers, cp = job.model.layers, job.mesh.cp
    if job.cp_style == "ring" and layers * cp > MAX_RING_STEPS:
        cause = f"{layers:,} layers × {cp:,} is over the limit of {MAX_RING_STEPS:,} ring steps"
        raise refuse("parallel.cp", cause, "lower it, or use cp_style: all-gather")
    for count, what, limit in (
        (layers, "layer", MAX_LAYER_PASSES),
        (min(job.mesh.pp * chunks, 2 * layers), "stage", MAX_STAGE_PASSES),
    ):
        if count * job.microbatches * steps > limit:
            cause = (
                f"{count:,} {what}s × {job.microbatches:,} microbatches × {steps:,} steps"
                f" is over the limit of {limit:,} {what} passes"
            )
            if steps > job.microbatches:
                raise refuse("steps", cause, "lower it; one step is the steady state already")
            fix = "it counts sequences, not tokens: lower it, or raise batch.micro or the replicas"
            raise refuse("batch.global", cause, fix)
