"""A rank's experts under uneven loads: it waits for the busiest rank, and may be it."""

from collections.abc import Callable
from dataclasses import replace

from schedules.layers.context import ExpertLoad
from schedules.ops import Compute
from schedules.parts import OpSequence, Part, kernels_of


def under_load(load: ExpertLoad, parts_for: Callable[[float], list[Part]]) -> list[Part]:
    """The parts with the work of the rank's own tokens, and the memory of a run's worst step."""
    if load.busiest == load.saved == 1:
        return parts_for(load.own)
    loads = (1, load.busiest, load.saved, load.kept)
    return [
        replace(
            own,
            forward=_waiting(own.forward, busiest.forward),
            input_grad=_waiting(own.input_grad, busiest.input_grad),
            weight_grad=_waiting(own.weight_grad, busiest.weight_grad),
            whole_backward=own.whole_backward and _waiting(own.backward, busiest.backward),
            rerun=own.rerun and _waiting(own.recomputed, busiest.recomputed),
            saved=(keeping if own.kept else saving).saved,
            kept=keeping.kept,
            deferred_bytes=keeping.deferred_bytes,
        )
        for own, busiest, saving, keeping in zip(*(parts_for(load.own * each) for each in loads))
    ]


def _waiting(own: OpSequence, busiest: OpSequence) -> OpSequence:
    """The ops, and then a wait until the busiest rank has run its larger kernels."""
    pairs = tuple(zip(kernels_of(busiest), kernels_of(own), strict=True))
    return (*own, (Compute(name="experts", awaited=pairs),)) if pairs else own
