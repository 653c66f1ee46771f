"""Max-min fair rates, by progressive filling."""

from collections.abc import Mapping, Sequence
from heapq import heapify, heappop, heappush


def max_min(
    limits: Sequence[float], loads: Sequence[Mapping[int, float]], capacity: Sequence[float]
) -> list[float]:
    """The rate of one flow of each transfer.

    Transfer t has `loads[t][link]` flows on each link, which all move at one rate of at most
    `limits[t]`. All rates rise together, and each stops at its limit or at its first full link.

    >>> max_min([9.0, 9.0, 1.0], [{0: 1}, {0: 2}, {0: 1}], [10.0])
    [3.0, 3.0, 1.0]
    """
    users: dict[int, list[int]] = {}
    flows: dict[int, float] = {}
    for transfer, load in enumerate(loads):
        for link, count in load.items():
            users.setdefault(link, []).append(transfer)
            flows[link] = flows.get(link, 0.0) + count
    left = {link: capacity[link] for link in users}
    # Entries are (level, link), or (limit, ~transfer). A link's level only ever rises.
    heap = [(left[link] / flows[link], link) for link, on in users.items() if len(on) > 1]
    heap += [
        (min([limit, *(capacity[link] / count for link, count in load.items())]), ~transfer)
        for transfer, (limit, load) in enumerate(zip(limits, loads))
    ]
    heapify(heap)
    rates: dict[int, float] = {}
    while len(rates) < len(limits):
        level, link = heappop(heap)
        stopping = [t for t in (users[link] if link >= 0 else [~link]) if t not in rates]
        if link >= 0 and stopping:
            rising = 0.0
            for transfer in stopping:  # `sum` rounds differently from Python 3.12 on
                rising += loads[transfer][link]
            current = left[link] / rising
            if current > level:
                heappush(heap, (current, link))
                continue
        for transfer in stopping:
            rates[transfer] = level
            for crossed, count in loads[transfer].items():
                left[crossed] -= level * count
    return [rates[transfer] for transfer in range(len(limits))]
