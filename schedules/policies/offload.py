"""Activations kept in host memory between a layer's forward and its backward."""

from functools import cache
from itertools import accumulate

from schedules.ops import NOTHING, Memory, Transfer
from schedules.policies.rank_schedule import AsyncOp, RankSchedule

_WORTHWHILE_GAP = 4  # slots; any nearer, and the copy back would start before the copy out ended


def copy(
    kind: str, size_bytes: float, takes: Memory = NOTHING, frees: Memory = NOTHING
) -> Transfer:
    """A copy over the host link. Time spent waiting for it counts as data-parallel traffic."""
    name = kind.replace("_", " ")
    return Transfer(
        name=name,
        stream=name,
        kind=kind,
        size_bytes=size_bytes,
        role=kind,
        axis="dp",
        takes=takes,
        frees=frees,
    )


def offloaded(schedule: RankSchedule) -> list[AsyncOp]:
    """Copy out behind the next layer's forward, and back in behind the layer before in backward."""

    @cache
    def copies(size: int) -> tuple[Transfer, Transfer]:
        memory = Memory(activations=size)
        return copy("to_host", size, frees=memory), copy("from_host", size, takes=memory)

    job = schedule.job
    saves_go, kept_go = "activations" in job.offload, job.offloads_kept
    if not saves_go and not kept_go:
        return []
    stages = ([n for n, x in stage if not x.is_end] for stage in schedule.stages.values())
    chosen = {number for numbers in stages for number in numbers[: job.offload_layers]}
    async_ops = []
    saved: dict[tuple[int, int], tuple[int, int]] = {}
    for position, action in schedule.actions("FBI"):
        for slot, layer_pass in schedule.slots(position, action):
            key, layer = (action.microbatch, layer_pass.number), layer_pass.layer
            if layer_pass.phase == "F":
                size = (
                    layer.saved_bytes * layer_pass.saves + layer.input_bytes * layer_pass.checkpoint
                )
                # What `per-op` keeps goes with the rest; what `keep` names has a key of its own.
                kept = layer.kept_bytes * (kept_go or job.recompute == "per-op")
                size = size * saves_go + kept * (not layer_pass.saves)
                saved[key] = (slot, size if layer_pass.number in chosen else 0)
            elif key in saved:
                forward, size = saved.pop(key)
                if size and slot - forward >= _WORTHWHILE_GAP:
                    out, back = copies(size)
                    async_ops += [AsyncOp(out, forward, forward + 2), AsyncOp(back, slot - 2, slot)]
    return async_ops


def most_offloaded_bytes(copies: list[AsyncOp]) -> int:
    """The most that these copies leave on the host at once."""
    changes = sorted(
        (start, op.frees.activations) if op.kind == "to_host" else (end, -op.takes.activations)
        for op, start, end, *_ in copies
        if isinstance(op, Transfer)
    )
    return max(accumulate((size for _, size in changes), initial=0))
