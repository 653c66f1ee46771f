"""The keys of a calibration: a user's own efficiency factors, which `clustersim calibrate` fits."""

from typing import Annotated

from simulator import units
from simulator.scenario.schema.fields import Section, Text, key, ranged

FACTORS = ("gemm", "attention", "elementwise", "launch", "network")
FACTOR_RANGE = (0.05, 20.0)
Multiplier = Annotated[float, ranged(units.number, *FACTOR_RANGE)]


class Calibration(Section):
    file: Text | None = key(
        None, "written by `clustersim calibrate`; keys beside it take precedence"
    )
    gemm: Multiplier = key(1, "multiplies the time of matrix products")
    attention: Multiplier = key(1, "multiplies attention's")
    elementwise: Multiplier = key(1, "multiplies that of memory-bound kernels")
    launch: Multiplier = key(1, "multiplies the host's time")
    network: Multiplier = key(1, "divides what links deliver, which never exceeds their line rate")
