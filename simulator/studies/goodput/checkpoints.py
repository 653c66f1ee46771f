"""How large a checkpoint is, how long it takes, and how often to take one."""

from math import inf, log1p
from typing import NamedTuple

from simulator.scenario.schema.reliability import Checkpoint
from simulator.studies.goodput.extent import Extent

_TO_HOST = 52e9  # bytes/s from one H100, in Azure's ND H100 v5 benchmarks
# Published saves take about this much longer than their bytes do at the default bandwidth: BLOOM's
# 2.3 TB took 40 s, and ByteCheckpoint's 405B parameters 51 s.
_OVERHEAD_S = 30.0
_OVERHEAD_S_PER_BYTE = 1e-9  # at most, so that adapters and small models save quickly. Assumed


class CheckpointCosts(NamedTuple):
    """The size of a checkpoint, and the times to save and load it."""

    size_bytes: float
    pause_s: float  # training stops for this long
    upload_s: float  # and goes on for this long before the checkpoint protects anything
    load_s: float


def gives_bandwidth(section: Checkpoint) -> bool:
    """Whether the scenario says what rate a save achieves, which then includes its overheads."""
    return bool({"storage_bandwidth", "bandwidth_per_gpu"} & set(section.given()))


def costs_of(section: Checkpoint, job: Extent) -> CheckpointCosts:
    """Work out a job's checkpoint costs. Each shard is written once and read once."""
    size_bytes, mesh = job.state_bytes, job.mesh
    split = max(mesh.tp * (mesh.shards(False) if job.is_sharded else 1), mesh.ep * mesh.expert_tp)
    shard_bytes = size_bytes / (mesh.pp * split)
    move_s = max(size_bytes / section.storage_bandwidth, shard_bytes / section.bandwidth_per_gpu)
    if not gives_bandwidth(section):
        move_s += min(_OVERHEAD_S, size_bytes * _OVERHEAD_S_PER_BYTE)
    save_s = move_s if section.save is None else section.save
    load_s = move_s if section.load is None else section.load
    if not section.asynchronous:
        return CheckpointCosts(size_bytes, save_s, 0.0, load_s)
    stall_s = shard_bytes / _TO_HOST if section.stall is None else section.stall
    return CheckpointCosts(size_bytes, stall_s, save_s, load_s)


def best_interval_s(pause_s: float, rollbacks_per_s: float) -> float:
    """Return the best interval under exponential failures, which Young and Daly approximate.

    With x the interval over the MTBF, it solves −x − ln(1 − x) = pause / MTBF.

    >>> round(best_interval_s(60, 1 / 11135))
    1116
    """
    if not rollbacks_per_s:
        return inf
    low, high = 0.0, 1.0
    for _ in range(50):
        x = (low + high) / 2
        low, high = (x, high) if -x - log1p(-x) < pause_s * rollbacks_per_s else (low, x)
    return low / rollbacks_per_s
