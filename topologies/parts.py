"""The switches and cables that a graph stands for, and the power that a cluster draws."""

from collections import Counter
from dataclasses import dataclass
from math import ceil, isfinite

import numpy as np

from topologies.hashing import classes_of, hashed, sums
from topologies.network import Floats, Mask, Network

# NVIDIA's specifications: half of the twin-port MMS4X00 transceiver and, at second hand, the
# ConnectX-7, the QM9700's typical power and that of a 64 x 800 Gb/s switch.
_PORT_RATE = 400e9 / 8
_NIC_W, _TRANSCEIVER_W = 24.9, 8.5  # at that rate, and taken to be in proportion to the rate
_SWITCH_W = {0: 0.0, 64: 747.0, 128: 940.0}  # without optics, by capacity in such ports


@dataclass(frozen=True)
class Parts:
    """What a cluster is built from. What joins the GPUs of one server or rack comes with them."""

    gpus: int
    nics: int
    switches: int
    switch_ports: int  # used or not
    cables_by_tier: dict[str, int]
    power_w: dict[str, float | None]  # by kind of part; None where no figure is known

    @property
    def cables(self) -> int:
        return sum(self.cables_by_tier.values())


def parts_of(network: Network, radix: int, is_pooled: bool) -> Parts:
    """Count the parts of a network whose switches have `radix` ports.

    A graph has at least the parts that it shows, unless it is pooled, as a preset's is. It then
    shows every uplink and spine of a full fabric, of which a small cluster needs only some.
    """
    source, target, is_switch = network.source, network.target, network.kinds == "switch"
    is_fabric = _in_fabric(network)
    if is_pooled and not network.domain.any():  # one scale-up domain needs no fabric
        is_fabric[:] = False
    is_access = is_fabric & ~is_switch[source]
    rates = Counter(network.bandwidth[is_access].tolist())
    rate = max(rates, key=lambda each: (rates[each], each), default=_PORT_RATE)
    cables = is_fabric.astype(float)
    if isfinite(rate):
        is_trunk = is_fabric & is_switch[source] & is_switch[target]
        is_trunk &= np.isfinite(network.bandwidth)
        cables[is_trunk] = np.maximum(1, network.bandwidth[is_trunk] / rate)
    if is_pooled:
        cables *= _needed_share(network, cables)
    ports = np.bincount(source, cables, len(is_switch)) * is_switch
    switches = _switches(network, ports, radix, is_pooled)

    optics = cables * np.minimum(network.bandwidth, rate, where=is_fabric, out=0 * cables)
    forwards = network.forwards
    cables[forwards[source] & forwards[target]] = 1  # a torus's short links need no optics
    from_nics = is_access & (network.kinds == "nic")[source]
    ratings = [
        min(filter(None, (g.power_limit_w, g.rated_power_w)), default=np.nan)
        for g in network.gpu_types
    ]
    power_w = {
        "gpus": np.array(ratings)[network.gpu_type].sum(),
        "nics": network.bandwidth[from_nics].sum() / _PORT_RATE * _NIC_W,
        "switches": switches and switches * _switch_w(radix * rate / _PORT_RATE),
        "optics": optics.sum() / _PORT_RATE * _TRANSCEIVER_W,
    }
    by_tier = {
        tier: _whole(cables[network.in_tiers(tier)].sum() / 2) for tier in network.tier_names
    }
    return Parts(
        gpus=len(network.gpu_nodes),
        nics=len(np.unique(source[from_nics])),
        switches=switches,
        switch_ports=switches * radix,
        cables_by_tier={tier: count for tier, count in by_tier.items() if count},
        power_w={part: float(w) if isfinite(w) else None for part, w in power_w.items()},
    )


def _in_fabric(network: Network) -> Mask:
    """Mark the links between servers. A site's links to its gateway are no real cables."""
    source, target, kinds = network.source, network.target, network.kinds
    inside = kinds == "host"
    if "nic" in network.kinds:
        inside |= kinds == "gpu"
        inside[target[(kinds == "gpu")[source] & (kinds == "switch")[target]]] = True
    is_unreal = network.in_tiers("scale-up", "pcie", "torus", "gateway")
    is_fabric: Mask = ~(inside[source] | inside[target] | is_unreal)
    return is_fabric


def _needed_share(network: Network, cables: Floats) -> Floats:
    """Return the share of each link's cables to lay: a leaf needs no more up than it has down."""
    source, target, nodes = network.source, network.target, len(network.names)
    down = np.bincount(source, cables * network.in_tiers("nic"), nodes)
    is_uplink = network.in_tiers("leaf-spine")
    up = np.bincount(source, cables * is_uplink, nodes)
    share = np.where(down > 0, np.minimum(1, down / np.maximum(up, 1)), 1)
    return np.where(is_uplink, share[source] * share[target], 1)


def _switches(network: Network, ports: Floats, radix: int, is_pooled: bool) -> int:
    """Count real switches. Pooled spines that have the same neighbours can share one."""
    nodes, source, target = len(ports), network.source, network.target
    has_nics = np.bincount(source, (network.kinds == "nic")[target], nodes) > 0
    neighbours = sums(source, hashed(target), nodes)
    keys = np.where(has_nics | (not is_pooled), np.arange(nodes, dtype=np.uint64), neighbours)
    shared = np.bincount(classes_of(keys[ports > 0])[1], ports[ports > 0])
    return sum(_whole(count / radix) for count in shared.tolist())


def _switch_w(capacity: float) -> float:
    """Interpolate between the known switches. A larger one draws in proportion to its capacity."""
    known_w = np.interp(capacity, list(_SWITCH_W), list(_SWITCH_W.values()))
    return float(known_w) * max(1, capacity / max(_SWITCH_W))


def _whole(count: float) -> int:
    return ceil(round(count, 6))
