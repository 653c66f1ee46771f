"""Puts the stand-in behind every process group, whichever backend the script asks for."""

from inspect import signature
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .ending import end
from .patches import Function, patch
from .standin import StandIn


def stand_in(gpus: int, rank: int) -> None:
    """Make `torch.distributed` act as one rank of many, with no rendezvous and no socket."""

    def create(options: Any, _: Any) -> StandIn:
        members = options.global_ranks_in_group or range(gpus)
        return StandIn(options.group_rank, members, options.group_id)

    def initialise(original: Function, *args: Any, **kwargs: Any) -> None:
        asked = signature(original).bind(*args, **kwargs).arguments
        if asked.get("world_size") not in (None, -1, gpus):
            end("world", world_size=asked["world_size"])
        backend = asked.get("backend") or "standin"
        original(backend, store=dist.HashStore(), rank=rank, world_size=gpus)

    def split(original: Function, *args: Any, **kwargs: Any) -> Any:
        asked = signature(original).bind(*args, **kwargs).arguments
        members = dist.get_process_group_ranks(asked.get("parent_pg") or dist.group.WORLD)
        for places in asked["split_ranks"]:
            if rank in (ranks := [members[place] for place in places]):
                return dist.new_group(ranks, group_desc=asked.get("group_desc"))
        return None

    dist.Backend.register_backend("standin", create, extended_api=True, devices=["cuda", "cpu"])
    patch(c10d.__name__, "init_process_group", initialise)
    patch(c10d.__name__, "_new_process_group_helper", _new_group)
    patch(c10d.__name__, "split_group", split)
    patch(c10d.__name__, "broadcast_object_list", _broadcast_objects)
    patch(c10d.__name__, "recv_object_list", lambda *_, **__: end("objects"))


def groups() -> dict[str, list[int]]:
    """List the members of each group that this rank is in."""
    return {group.group_name: group.members for group in c10d._world.pg_names}


def _new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    call = signature(original).bind(*args, **kwargs)
    asked = call.arguments["backend"]
    call.arguments.update(backend="standin", device_id=None)
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, StandIn):  # scripts check that get_backend() is what they asked for
        c10d._world.pg_map[group] = asked, store
    return group, store


def _broadcast_objects(original: Function, *args: Any, **kwargs: Any) -> None:
    """A rank that is not the source keeps its own objects, since no bytes come to unpickle."""
    asked = signature(original).bind(*args, **kwargs).arguments
    by_place = asked.get("group_src") is not None
    source = asked["group_src"] if by_place else asked.get("src") or 0
    if source == dist.get_rank(asked.get("group") if by_place else None):
        original(*args, **kwargs)
