"""Slurm's topology.conf and topology.yaml: which nodes hang from which switches."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from simulator.errors import escaped, refuse, refuse_file, restating
from simulator.importers.cluster.fabric import (
    Fabric,
    Findings,
    Nic,
    connected_part,
    named_hosts,
)
from simulator.importers.cluster.hostlists import MAX_NAMES, expand, natural, some
from simulator.scenario.read.yaml_text import parse
from simulator.units import shown
from topologies.hardware.cluster import Cluster

_CONF = re.compile(r"^[ \t]*+(switch|block|ring)name[ \t]*=", re.I | re.M)
_YAML = re.compile(r"""^[ \t\-\[{"']*+topology["']?[ \t]*:""", re.M)
_PAIR = re.compile(r'\s*+(\w++)\s*+=\s*+("[^"]*+"|\S++)')
_CONF_KEYS = ("switchname", "blockname", "nodes", "switches", "linkspeed", "blocksizes")
_TREE_OR_BLOCK = "give a tree or block topology, or the output of ibnetdiscover"


class Group(NamedTuple):
    """A switch or a block, and what hangs from it."""

    name: str
    nodes: list[str]
    children: list[str]
    is_block: bool = False
    where: str = ""


def is_slurm(text: str) -> bool:
    """Tell whether a text is either of the two files."""
    return bool(_CONF.search(text) or _YAML.search(text))


def read_groups(text: str, name: str, findings: Findings) -> list[Group]:
    """Read the switches or the blocks of either file."""
    groups: dict[str, Group] = {}
    names = 0
    for group in (_conf if _CONF.search(text) else _yaml)(text, name, findings):
        if groups.setdefault(group.name, group) is not group:
            raise refuse_file(group.where, f"{group.name} is defined twice", "keep one of them")
        if (names := names + len(group.nodes) + len(group.children)) > 4 * MAX_NAMES:
            raise refuse_file(name, f"lists over {4 * MAX_NAMES:,} names", "check its ranges")
    for group in groups.values():
        if not (group.nodes or group.children or group.is_block):
            cause = f"the switch {shown(group.name)} has neither nodes nor switches under it"
            raise refuse_file(group.where, cause, "list them, or remove the switch")
        if missing := [child for child in group.children if child not in groups]:
            cause = f"no switch is defined as {some(missing)}"
            raise refuse_file(group.where, cause, "check the name, and that the file is whole")
    if not any(group.nodes for group in groups.values()):
        raise refuse_file(name, "names no nodes", "list each leaf switch's or block's nodes")
    return list(groups.values())


def _conf(text: str, name: str, findings: Findings) -> Iterator[Group]:
    line, ignored = "", set()
    for number, part in enumerate([*text.split("\n"), ""], 1):
        line += part.partition("#")[0].rstrip()
        if line.endswith("\\"):
            line = line[:-1]
            continue
        where, pairs, end = f"{name}:{number}", {}, 0
        while found := _PAIR.match(line, end):
            if found[1].lower() in pairs:
                raise refuse_file(where, f"{found[1]} is given twice", "keep one of them")
            pairs[found[1].lower()], end = found[2].strip('"'), found.end()
        rest, line = line[end:].strip(), ""
        if "ringname" in pairs:
            raise refuse_file(where, "a ring topology is not modelled", _TREE_OR_BLOCK)
        if unknown := rest or next((key for key in pairs if key not in _CONF_KEYS), ""):
            fix = "write lines like SwitchName=s0 Nodes=n[1-4], and paste in any included file"
            raise refuse_file(where, f"{shown(unknown)} is not understood", fix)
        ignored |= pairs.keys() & {"linkspeed"}
        if own := pairs.get("switchname") or pairs.get("blockname"):
            yield _group(
                own, pairs.get("nodes"), pairs.get("switches"), "blockname" in pairs, where
            )
        elif pairs.keys() - {"blocksizes"}:
            raise refuse_file(
                where, "has no SwitchName or BlockName", "keep each switch on one line"
            )
    if ignored:
        findings.left_out.append("LinkSpeed, which has no unit, and which Slurm ignores too.")


def _yaml(text: str, name: str, findings: Findings) -> Iterator[Group]:
    topologies, _ = parse(text, name)
    if not _is_tables(topologies):
        raise refuse_file(name, "is not a list of Slurm topologies", "begin each with - topology:")
    chosen = next(
        (
            each
            for each in topologies
            if str(each.get("cluster_default")).lower() in ("true", "yes")
        ),
        topologies[0],
    )
    if others := [shown(each.get("topology")) for each in topologies if each is not chosen]:
        findings.left_out.append(f"Slurm's topologies other than the default: {some(others)}.")
    kind = next((kind for kind in ("tree", "block") if isinstance(chosen.get(kind), dict)), None)
    if not kind:
        cause = f"the topology {shown(chosen.get('topology'))} is neither a tree nor blocks"
        raise refuse_file(name, cause, _TREE_OR_BLOCK)
    plural, key = ("switches", "switch") if kind == "tree" else ("blocks", "block")
    if not _is_tables(items := chosen[kind].get(plural)):
        raise refuse_file(name, f"its {kind} has no list of {plural}", f"begin each with - {key}:")
    for item in items:
        if item.get(key) is None or item.keys() - {key, "nodes", "children"}:
            cause = f"one of its {plural} has the keys {some(list(map(str, item)))}"
            raise refuse_file(name, cause, f"give each a {key}, and its nodes or children")
        yield _group(item[key], item.get("nodes"), item.get("children"), kind == "block", name)


def _is_tables(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _group(name: Any, nodes: Any, children: Any, is_block: bool, where: str) -> Group:
    def names(value: Any) -> list[str]:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value or "")
        return [escaped(each) for each in expand(text)]

    with restating(lambda problem: problem._replace(where=where)):
        return Group(escaped(str(name)), names(nodes), names(children), is_block, where)


def slurm_fabric(
    groups: Sequence[Group], cluster: Cluster, wanted: Sequence[str] | None, findings: Findings
) -> Fabric:
    """Give each node the cluster's NICs, and each switch the uplinks that those need."""
    blocks = {host: group.name for group in groups if group.is_block for host in group.nodes}
    if len(names := [group.name for group in groups if group.is_block]) > 1:
        groups = [*groups, Group("spine of all blocks", [], names)]
        findings.assumed.append("Each block has one leaf switch, and one spine joins them.")
    leaves: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        for host in group.nodes:
            leaves[host].append(group.name)
    kept = named_hosts(leaves, wanted) if wanted else sorted(leaves, key=natural)
    if len(kinds := sorted({re.sub(r"\d+$", "*", host) for host in kept})) > 1:
        findings.warnings.append(
            f"The hosts have several kinds of name, and some may have no GPUs: {some(kinds)}."
            " Choose among them with --hosts."
        )
    if any(len(switches) > 1 for switches in leaves.values()):
        findings.assumed.append("A node that hangs from several switches deals its NICs to them.")
    nics = range(cluster.nics_per_node)
    if len(leaves) * len(nics) > 4 * MAX_NAMES:
        raise refuse("", f"{len(leaves):,} nodes have too many NICs", "import a part of the file")
    hosts = {
        host: [Nic(f"nic{n}", own[n % len(own)], cluster.nic.bandwidth) for n in nics]
        for host, own in leaves.items()
    }
    levels = _levels(groups)
    trunks = _trunks(groups, levels, hosts, cluster.fabric.oversubscription)
    fabric = Fabric({host: hosts[host] for host in kept}, trunks, levels, blocks)
    return connected_part(fabric, findings)


def _levels(groups: Sequence[Group]) -> dict[str, int]:
    """Each switch's height above the leaves, with children before their parents."""
    children = {group.name: group.children for group in groups}
    levels: dict[str, int] = {}
    try:
        for name in TopologicalSorter(children).static_order():
            levels[name] = 1 + max((levels[child] for child in children[name]), default=-1)
    except CycleError as error:
        where = next(group.where for group in groups if group.name == error.args[1][0])
        cause = f"these switches hang from each other: {some(error.args[1][1:])}"
        raise refuse_file(where, cause, "list under each switch only those below it") from None
    return levels


def _trunks(
    groups: Sequence[Group],
    levels: dict[str, int],
    hosts: dict[str, list[Nic]],
    ratios: tuple[float, ...],
) -> dict[tuple[str, str], float]:
    """A switch divides what comes from below among its parents. `ratios` end with the top tier."""
    top = max(levels.values())
    if len(ratios) > top:
        cause = f"has more ratios than the fabric has tiers of uplinks ({top})"
        raise refuse("cluster.fabric.oversubscription", cause, "give at most one for each")
    by_level = (1.0,) * (top - len(ratios)) + ratios
    below: dict[str, float] = defaultdict(float)
    for nic in (nic for nics in hosts.values() for nic in nics):
        below[nic.switch] += nic.bandwidth
    parents = Counter(child for group in groups for child in group.children)
    trunks = {}
    for group in sorted(groups, key=lambda group: levels[group.name]):
        for child in group.children:
            if bandwidth := below[child] / parents[child] / by_level[levels[child]]:
                trunks[child, group.name] = bandwidth
                below[group.name] += bandwidth
    return trunks
