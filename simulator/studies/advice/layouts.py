"""Chooses tp and pp together, which a search that takes one step at a time often fails to do."""

from math import gcd

from schedules.frameworks.choices import offers
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.changes import Settings
from simulator.studies.advice import savings
from simulator.studies.advice.search import Estimate, Search

_NEAR = 1.35  # times the limit, up to which other savings may cheaply make a layout fit


def try_layouts(search: Search, setup: Setup) -> None:
    """Try the smallest layouts that fit, and then make those that nearly fit do so.

    Memory falls with both degrees, so the walk lowers tp after a fit and raises pp after a miss.
    """
    mesh = setup.job.mesh
    room = mesh.tp * mesh.pp * mesh.dp
    tps = _doublings(mesh.tp, min(room, len(setup.hardware.nodes[0])))
    pps = _doublings(mesh.pp, min(room, setup.job.model.layers))
    near: list[Estimate] = []
    while tps and pps:
        estimate = _estimate(search, setup, tps[-1], pps[0])
        if estimate and estimate.memory_bytes <= _NEAR * search.limit_bytes:
            near.append(estimate)
        if estimate and not search.fits(estimate):
            pps.pop(0)
        else:
            tps.pop()
    for estimate in sorted(near, key=lambda each: each.cost):
        if found := search.descend(savings.IN_ANY_LAYOUT, start=estimate):
            search.simplify(found)
        if search.fits(estimate):
            return


def _doublings(least: int, most: int) -> list[int]:
    return [least << n for n in range(max(1, (most // least).bit_length()))]


def _estimate(search: Search, setup: Setup, tp: int, pp: int) -> Estimate | None:
    """Estimate a layout with the savings that cost next to nothing. None if it is refused."""
    job, mesh = setup.job, setup.job.mesh
    if (mesh.tp * mesh.pp * mesh.dp) % (tp * pp):
        return None
    steps: dict[str, int] = {"parallel.tp": tp} if tp != mesh.tp else {}
    if job.model.uses("experts") and offers(job.framework, "ep"):
        # Within a node, the all-to-all stays on the fast links.
        most = max(mesh.ep, len(setup.hardware.nodes[0]))
        if (ep := gcd(job.model.keys["experts"], mesh.size // pp, most)) != mesh.ep:
            steps["parallel.ep"] = ep
    if job.micro > 1 and job.model.has_shape:
        steps["batch.micro"] = 1
    has_replicas = mesh.size > tp * pp
    if has_replicas and job.zero != 1 and (job.zero == 0 or pp > 1):
        steps |= {"parallel.zero": 1} if offers(job.framework, "ZeRO-1") else {}
    pipelines: list[Settings] = [{}] if pp == mesh.pp else list(savings.pipelines_of(setup, pp))
    return next(filter(None, (search.estimate({**steps, **each}) for each in pipelines)), None)
