"""Tori: chips linked to their neighbours in pods, and pods joined by a slower network."""

from dataclasses import replace
from math import prod

import numpy as np

from topologies.blueprint import Blueprint
from topologies.fabrics import clos
from topologies.hardware.cluster import Cluster


def torus(blueprint: Blueprint, cluster: Cluster) -> None:
    """Link each chip to its neighbours in a pod, and join the pods by a fat tree.

    Chips are numbered along the first axis, then the second, then the third. The inner axes of a
    device mesh therefore lie along the first axes of the torus.
    """
    shape, multiple = cluster.fabric.shape, cluster.fabric.wraps_at
    # A 3-D slice wraps only if it is built from whole cubes; a 2-D one, axis by axis.
    whole = [length % multiple == 0 for length in shape]
    wraps = [n > 1 and (all(whole) if len(shape) > 2 else w) for n, w in zip(shape, whole)]
    periods = tuple(length * wrap for length, wrap in zip(shape, wraps))
    chips = blueprint.by_number["gpu"].reshape(-1, *shape[::-1]).T  # indexed [x, y, ..., pod]
    places = np.fromiter(np.ndindex(shape), object).repeat(chips.shape[-1])
    blueprint.describe(chips.ravel(), forwards=True, coords=places, periods=periods)
    links = 2 * (len(cluster.fabric.largest_pod) or len(shape))
    for axis, length in enumerate(shape):
        hops = length if wraps[axis] and length > 2 else length - 1
        here, there = (c.take(range(hops), axis).ravel() for c in (chips, np.roll(chips, -1, axis)))
        cables = 2 if wraps[axis] and length == 2 else 1
        cable = replace(cluster.scale_up, bandwidth=cluster.scale_up.bandwidth * cables / links)
        blueprint.connect(here, there, cable, "torus")
    if cluster.has_several_pods:
        clos.fat_tree(blueprint, cluster)


def default_shape(chips: int, largest_pod: tuple[int, ...], wraps_at: int = 1) -> tuple[int, ...]:
    """Choose the largest pod that divides the chips, as near to a square or cube as can be.

    It is built from whole cubes if it can be, so that it wraps round.
    """
    if len(largest_pod) == 3 and wraps_at > 1 and chips % wraps_at**3 == 0:
        cubes = default_shape(chips // wraps_at**3, tuple(n // wraps_at for n in largest_pod))
        return tuple(wraps_at * n for n in cubes)
    most = prod(largest_pod) if largest_pod else chips
    left = max(size for size in range(1, min(most, chips) + 1) if chips % size == 0)
    shape = []
    for axes in range(len(largest_pod) or 3, 0, -1):
        shape.append(max(n for n in range(1, round(left ** (1 / axes)) + 1) if left % n == 0))
        left //= shape[-1]
    return tuple(sorted(shape))
