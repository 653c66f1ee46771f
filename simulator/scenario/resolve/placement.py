"""Which GPUs each job gets."""

from random import Random

from simulator.errors import refuse
from simulator.scenario.schema import sections as schema


def place(
    section: schema.Placement, nodes: list[list[int]], taken: set[int], seed: int
) -> list[int]:
    """Choose the GPU of each rank from those that are not `taken`, and add them to that set."""
    free = [[gpu for gpu in node if gpu not in taken] for node in nodes]
    if isinstance(section.nodes, list):
        if beyond := [node for node in section.nodes if node >= len(nodes)]:
            raise refuse(
                "placement.nodes", f"there is no node {beyond[0]}", f"use 0 to {len(nodes) - 1}"
            )
        if len(set(section.nodes)) < len(section.nodes):
            raise refuse("placement.nodes", "names a node twice", "name each once")
        if full := [node for node in section.nodes if not free[node]]:
            raise refuse(
                "placement.nodes", f"node {full[0]} is taken by another job", "choose another"
            )
        free = [free[node] for node in section.nodes]
    else:
        if section.nodes == "scattered":
            Random(f"{seed} placement {len(taken)}").shuffle(free)
        width = max(map(len, nodes))
        if (section.gpus or width) >= width:
            free.sort(
                key=lambda gpus: len(gpus) < width
            )  # whole nodes first, so groups stay aligned
    gpus = [gpu for node in free for gpu in node]
    if not gpus or (section.gpus or 0) > len(gpus):
        cause = f"needs {section.gpus or 'some'} GPUs, but {len(gpus)} are free on its nodes"
        raise refuse(
            "placement.gpus",
            cause,
            "give each job a placement.gpus that fits, or enlarge the cluster",
        )
    gpus = gpus[: section.gpus]
    taken.update(gpus)
    return gpus
