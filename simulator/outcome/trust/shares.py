"""How much of a step each calibration factor scales, judged without another replay."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from schedules.build.layers import ModelLayers
from schedules.build.loads import spread_load
from schedules.ops import AXES, Compute
from simulator.cost.mix import kernel_counts
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.calibration import FACTORS, LINK_FACTORS
from topologies.network import Floats

_PROBE = 1.2  # a factor is raised by this, to see how much of the kernels' time follows it
# Between two waits for the host, it sets the kernels' pace too. So the time that follows the launch
# factor is this many times the waiting, as fitted to replays of published runs that are host-bound.
PACED = 2.5


def factor_shares(setup: Setup, breakdown_s: Mapping[str, float]) -> Floats:
    """The slope of the step time's logarithm against that of each of FACTORS.

    The bubble grows with the passes, so it is left out. Waiting that is not for the busiest expert
    rank is taken to be for the host, where a host launches the kernels.
    """
    busy_s = sum(breakdown_s.values()) - breakdown_s["bubble"]
    passes_s = breakdown_s["compute"] + breakdown_s["recompute"]
    awaited_s = min(breakdown_s["waiting"], passes_s * _awaited_share(setup))
    passes_s += awaited_s
    times_s = {name: share * passes_s for name, share in _kernel_shares(setup).items()}
    times_s["elementwise"] += breakdown_s["optimizer"]
    costs = setup.cost_model
    is_launched = not (costs.gpu.compiled or costs.captured)
    times_s |= by_link_factor(setup, (breakdown_s[axis] for axis in AXES))
    waiting_s = (breakdown_s["waiting"] - awaited_s) * is_launched
    between_s = min(waiting_s, costs.software.step_s / setup.job.mesh.pp)  # which paces no kernels
    paced_s = min(busy_s, between_s + PACED * (waiting_s - between_s))
    unpaced = (busy_s - paced_s) / (busy_s - waiting_s or 1)
    times_s = {name: time_s * unpaced for name, time_s in times_s.items()} | {"launch": paced_s}
    if costs.gpu.is_ideal or not setup.job.model.has_shape:
        times_s = {name: times_s[name] for name in LINK_FACTORS}
    return np.array([times_s.get(name, 0) / (busy_s or 1) for name in FACTORS])


def by_link_factor(setup: Setup, axes_s: Iterable[float]) -> dict[str, float]:
    """Put the time of each of AXES down to the slowest tier of links that its groups use."""
    times_s = dict.fromkeys(LINK_FACTORS, 0.0)
    for axis, time_s in zip(AXES, axes_s, strict=True):
        times_s["network" if axis in setup.axes_across_domains else "scale_up"] += time_s
    return times_s


def _awaited_share(setup: Setup) -> float:
    """The wait for the busiest expert rank, over the time of a rank's own passes."""
    job, times_s = setup.job, {True: 0.0, False: 0.0}
    if spread_load(job).busiest == 1:
        return 0
    layers = ModelLayers(job).stage(range(job.model.layers), True, True)
    for layer, count in Counter(layer for _, layer in layers).items():
        for op in (
            op for part in layer.parts for ops in part.forward + part.backward for op in ops
        ):
            if isinstance(op, Compute):
                times_s[bool(op.awaited)] += count * setup.cost_model.op_s(op)
    return times_s[True] / (times_s[False] or 1)


def _kernel_shares(setup: Setup) -> dict[str, float]:
    """Each kind of kernel's share of the time of the whole model's forward and backward pass."""
    kernels, costs = kernel_counts(setup.job), setup.cost_model

    def total_s(**factors: float) -> float:
        trial = replace(costs, factors=costs.factors._replace(**factors))
        return sum(count * trial.kernel_s(kernel) for kernel, count in kernels.items())

    plain_s = total_s() or 1
    return {
        name: max(0, total_s(**{name: getattr(costs.factors, name) * _PROBE}) / plain_s - 1)
        / (_PROBE - 1)
        for name in ("gemm", "attention", "elementwise")
    }
