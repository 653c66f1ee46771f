"""What crosses between a job's sites, and what that costs, in a few sentences."""

import numpy as np

from simulator.outcome.described import DescribedOutcome
from simulator.units import format_bytes, format_time
from topologies.network import Floats, Ints, Network


def across_sites(outcome: DescribedOutcome) -> list[str]:
    """Name the traffic that crosses, with its volume and its share of the critical path."""
    setup, network = outcome.setup, outcome.record.system.network
    links, axes = _long_links(network), sorted(setup.axes_across_sites)
    if not axes or not len(links):
        return []
    step_s, job = outcome.step_time_s, setup.job
    draws = outcome.draws or [(1, outcome)]
    shares = [share for share, _ in draws]
    carried = np.average([_bytes_a_step(draw, links) for _, draw in draws], 0, shares)
    link, size_bytes = links[np.argmax(carried)], float(np.max(carried))
    crosses = f"The {' and the '.join(map(outcome.traffic_name, axes))} must cross"
    crosses += f" between the {job.sites} sites"
    if sync := job.diloco:
        what = "the whole model" if sync.fragments == 1 else f"one of {sync.fragments} fragments"
        crosses = f"The {job.sites} sites average {what} every {sync.interval} steps"
    busy = size_bytes / network.capacity[link] / step_s
    on_path = sum(outcome.critical_path_s[axis] for axis in axes) / step_s
    return [
        f"{crosses}: {format_bytes(size_bytes)} a step each way, which fills {_share(busy)} of the"
        f" link, with {format_time(network.latency_s[link])} of delay. With the part that stays in"
        f" a site, that kind of traffic is {_share(on_path)} of the critical path."
    ]


def _long_links(network: Network) -> Ints:
    site = network.attribute("site", -1).astype(int)
    a, b = site[network.source], site[network.target]
    return np.flatnonzero((a != b) & (a >= 0) & (b >= 0))


def _bytes_a_step(draw: DescribedOutcome, links: Ints) -> Floats:
    carried = draw.links.bytes_by_axis.sum(axis=1)[draw.links.link_class[links]]
    return np.asarray(carried / (draw.steps + draw.warmup_steps))


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
