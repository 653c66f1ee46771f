"""A cluster's parts, power and cost, as `topology` and `compare` give them."""

from typing import Any

from simulator.scenario.resolve.hardware import Hardware
from topologies.hardware.cluster import Cluster
from topologies.network import Network
from topologies.parts import parts_of


def bill_of(hardware: Hardware, network: Network) -> dict[str, Any]:
    """Count the parts of the hardware's network. `cost` covers those that the user has priced."""
    section = hardware.section
    is_pooled = isinstance(hardware.described, Cluster) or all(
        network.attribute("pooled", False)[network.kinds == "switch"]
    )
    parts = parts_of(network, section.fabric.switch_ports, is_pooled)
    gpus_w, *network_w = parts.power_w.values()
    bill = {
        "gpus": parts.gpus,
        "nics": parts.nics,
        "switches": parts.switches,
        "switch_ports": parts.switch_ports,
        "cables": parts.cables,
        "cables_by_tier": parts.cables_by_tier,
        "power_w": _total([gpus_w, *network_w]),
        "network_power_w": _total(network_w),
        "power_by_part_w": parts.power_w,
    }
    priced = {
        "gpus": (parts.gpus, section.prices.gpu),
        "switches": (parts.switch_ports, section.prices.switch_port),
        "cables": (parts.cables, section.prices.cable),
    }
    costs = {part: count * price for part, (count, price) in priced.items() if price is not None}
    return bill | ({"cost": sum(costs.values()), "cost_by_part": costs} if costs else {})


def _total(figures: list[float | None]) -> float | None:
    return None if None in figures else sum(filter(None, figures))
