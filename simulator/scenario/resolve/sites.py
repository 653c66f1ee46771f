"""Several sites: what one of them has, how they are joined, and how DiLoCo lies on them."""

from dataclasses import replace
from math import inf

import numpy as np

from schedules.job import Job
from schedules.mesh import ISLAND_ORDER, Mesh
from simulator.errors import Problem, idle, refuse
from simulator.scenario.resolve.layout import either, nearest
from simulator.scenario.schema import sections as schema
from topologies.hardware.cluster import Cable, Cluster, Sites
from topologies.hardware.presets import CLUSTERS
from topologies.network import Ints


def one_site(section: schema.Cluster, warnings: list[Problem]) -> schema.Cluster:
    """The section that describes one of the sites. A site smaller than a node is a small node."""
    count, gpus = section.sites.count, section.gpus
    if count == 1:
        unused = [name for name in section.sites.given() if name != "count"]
        warnings += [idle(f"cluster.sites.{name}", "with one site") for name in unused[:1]]
    if count == 1 or gpus is None or section.preset is None:
        return section
    if section.sites.bandwidth is None:
        raise refuse("cluster.sites.bandwidth", "is missing", "add it, as in bandwidth: 400Gb/s")
    node = section.gpus_per_node or CLUSTERS[section.preset].gpus_per_node
    node = max(1, min(node, gpus // count))
    if gpus % (count * node):
        cause = f"{gpus} GPUs do not make {count} equal sites of whole nodes"
        fix = f"use {-(-gpus // (count * node)) * count * node} GPUs, which counts all the sites"
        raise refuse("cluster.sites.count", cause, fix)
    return section.model_copy(update={"gpus": gpus // count, "gpus_per_node": node})


def at_every_site(site: Cluster, section: schema.Sites) -> Cluster:
    """The whole cluster, given one of its sites."""
    if section.count == 1:
        return site
    link = Cable(section.bandwidth or inf, section.latency)
    sites = Sites(section.count, link, section.flow_limit or inf)
    return replace(site, gpus=site.gpus * section.count, sites=sites)


def with_islands(mesh: Mesh, sites: int, parallel: schema.Parallel) -> Mesh:
    """The mesh under DiLoCo, where each site trains whole replicas by itself."""
    each = mesh.size // sites
    for key, size, what in (
        ("pp" if mesh.pp > 1 else "tp", mesh.tp * mesh.cp * mesh.pp, "tp × cp × pp"),
        ("ep", mesh.ep * mesh.expert_tp * mesh.pp, "ep × expert_tp × pp"),
    ):
        if each % size:
            cause = f"{what} = {size} does not divide a site's {each} GPUs, as training.sync needs"
            raise refuse(f"parallel.{key}", cause, "lower it, so that a site holds whole replicas")
    order = mesh.order if "order" in parallel.given() else ISLAND_ORDER
    if (outermost := mesh.used(order)[-1]) != "dp":
        cause = f"has {outermost} cross the sites, but under training.sync dp must"
        raise refuse("parallel.order", cause, f"use {'-'.join(ISLAND_ORDER)}")
    return replace(mesh, order=order, islands=sites)


def check_sync(job: Job) -> None:
    """Refuse fragments that cannot take even turns, one at a time."""
    if not (sync := job.diloco):
        return
    if sync.every % sync.fragments:
        options = either(nearest(sync.fragments, lambda count: sync.every % count == 0) or [1])
        cause = f"{sync.fragments} does not divide the period of {sync.every} steps"
        raise refuse("training.sync.fragments", cause, f"use {options}")
    if sync.delay >= sync.interval:
        cause = f"a fragment must arrive before the next leaves, {sync.interval} steps later"
        raise refuse("training.sync.delay", cause, f"use at most {sync.interval - 1}")


def check_islands(job: Job, site_of: Ints) -> None:
    """Refuse DiLoCo on a placement whose ranks do not fill equal sites in turn."""
    if job.diloco and np.diff(site_of.reshape(job.mesh.islands, -1)).any():
        cause = "training.sync needs the same number of ranks at each site, one site after another"
        raise refuse("placement.nodes", cause, "use packed, or as many nodes of each site")
