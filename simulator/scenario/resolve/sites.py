"""The `cluster.sites` section: what one site has, and how the sites are joined."""

from dataclasses import replace
from math import inf

from simulator.errors import Problem, idle, refuse
from simulator.scenario.schema import sections as schema
from topologies.hardware.cluster import Cable, Cluster, Sites
from topologies.hardware.presets import CLUSTERS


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
