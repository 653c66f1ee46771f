"""Folding's hashes find the classes that plain comparisons do."""

from collections import Counter

import numpy as np
import pytest

from simulator.engine.fold.colours import RECEIVER, Colours, Structure, refine
from simulator.scenario.resolve.clusters import hardware_of
from topologies.collectives.groups import topologies_of
from topologies.hashing import classes_of, hashed
from topologies.sparse import Sparse


def numbered(keys):
    numbers = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


@pytest.mark.parametrize("count, kinds", [(0, 1), (1, 1), (3, 2), (5000, 7), (5000, 2**62)])
def test_keys_are_numbered_as_they_appear(count, kinds):
    keys = np.random.default_rng(count).integers(-kinds, kinds, count)
    firsts, classes = classes_of(keys)
    assert classes.tolist() == numbered(keys.tolist())
    assert firsts.tolist() == np.unique(classes, return_index=True)[1].tolist()


def plainly_refined(colours, edges):
    """Give each node the multiset of its neighbours' colours, until no class splits."""
    while True:
        seen = [Counter() for _ in colours]
        for a, b, label in edges:
            seen[a][colours[b], label] += 1
            seen[b][colours[a], label] += 1
        finer = numbered((own, frozenset(others.items())) for own, others in zip(colours, seen))
        if finer == colours:
            return colours
        colours = finer


@pytest.mark.parametrize("seed", range(40))
def test_refinement_follows_a_difference_along_ranks_and_links(seed):
    """Channels form a ring, and each is joined to the next by a rank or by a link."""
    random, n = np.random.default_rng(seed), 24
    by_rank = np.resize(random.permutation([True, False, *(random.random(seed % 3) < 0.5)]), n)
    members, links = (
        Sparse(
            np.arange(len(at)).repeat(2), np.ravel([at, (at + 1) % n], "F"), np.ones(2 * len(at))
        )
        for at in (np.flatnonzero(by_rank), np.flatnonzero(~by_rank))
    )
    members = members._replace(value=np.resize([1.0, RECEIVER ** (seed % 2)], len(members.row)))
    counts = [by_rank.sum(), n, n - by_rank.sum()]
    start = np.repeat([0, 1, 2], counts)
    start[random.integers(len(start), size=seed % 4 // 2)] = 3
    own, ends = np.arange(n), np.cumsum(counts)[:2]
    crossed = Sparse(links.column, links.row, links.value)
    structure = Structure(
        [members], own, hashed(own * 0), [Sparse(own, own, np.ones(n))], [crossed], n
    )
    found = refine(Colours(*np.split(hashed(start), ends)), structure)

    edges = [(rank, ends[0] + channel, receives) for rank, channel, receives in zip(*members)]
    edges += [(ends[1] + link, ends[0] + channel, "link") for link, channel, _ in zip(*links)]
    assert numbered(np.concatenate(found)) == plainly_refined(numbered(start), edges)


@pytest.mark.parametrize("preset", ["dgx-h100", "mi300x", "pcie", "tpu-v4"])
def test_groups_get_the_topologies_that_they_have_alone(preset):
    router = hardware_of({"preset": preset, "gpus": 64}).router()
    shapes = np.random.default_rng(0).permuted(np.tile(np.arange(20), (3, 1)), axis=1)[:, :4]
    groups = np.concatenate([shapes + shift for shift in range(0, 44, 3)])
    topologies, topology_of = topologies_of(router, groups)
    assert len(topologies) < len(groups)
    for group, number in zip(groups, topology_of):
        (alone,), _ = topologies_of(router, group[None])
        for field in ("domain", "nic", "coords", "site", "found_rings", "nic_rate"):
            np.testing.assert_equal(getattr(topologies[number], field), getattr(alone, field))


@pytest.mark.parametrize("stride", [1, 2**28])
def test_a_matrixs_entries_merge_however_large_their_positions(stride):
    row, column, value = np.random.default_rng(0).integers(6, size=(3, 200))
    dense = np.zeros((6, 6))
    np.add.at(dense, (row, column), value + 1)
    found = Sparse(row * stride, column * stride, value + 1.0).summed()
    np.testing.assert_equal(found, (*np.multiply(dense.nonzero(), stride), dense[dense > 0]))
