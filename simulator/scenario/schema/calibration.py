"""The keys of a calibration: a user's own efficiency factors, which `clustersim calibrate` fits."""

from typing import Annotated, Any

from pydantic import Field

from simulator import units
from simulator.errors import ScenarioError, refuse
from simulator.scenario.read.earlier import as_meant, basis_by_tier
from simulator.scenario.schema.fields import (
    Count,
    Reads,
    Section,
    Text,
    key,
    ranged,
    validated,
)
from simulator.version import VERSION

LINK_FACTORS = ("network", "scale_up")
FACTORS = ("gemm", "attention", "elementwise", "launch", *LINK_FACTORS)
FACTOR_RANGE = (0.05, 20.0)
Multiplier = Annotated[float, ranged(units.number, *FACTOR_RANGE)]


_EACH = Field(min_length=len(FACTORS), max_length=len(FACTORS))
_Covariances = Annotated[list[Annotated[float, ranged(units.number, -100, 100)]], _EACH]


class Stack(Section):
    """The runs of a calibration that share a chip and a framework."""

    gpu: Text
    framework: Text
    features: list[Text]  # those that any of them has
    runs: Count
    least_gpus: Count
    most_gpus: Count


class Basis(Section):
    """What a fit rests on, and how well it knows the factors."""

    factors: Annotated[list[Multiplier], _EACH]  # as fitted; the rest is void if they are changed
    covariance: Annotated[list[_Covariances], _EACH]  # of their logarithms
    scatter: Annotated[float, ranged(units.number, 0, 100)]  # of the logarithm of a run's time
    stacks: list[Stack]
    release: Text = VERSION  # of clustersim, in whose names the file is written


def _basis(value: Any) -> dict[str, Any]:
    """Keep a calibration's basis as plain data, as its keys are not for users to write."""
    try:
        return validated(Basis, as_meant(basis_by_tier(value), value)).model_dump()
    except ScenarioError:
        fix = "remove it, or give the file to `clustersim calibrate` to fit it again"
        raise refuse("", "is not as `clustersim calibrate` wrote it", fix) from None


class Calibration(Section):
    file: Text | None = key(
        None, "written by `clustersim calibrate`; keys beside it take precedence"
    )
    gemm: Multiplier = key(1, "multiplies the time of matrix products")
    attention: Multiplier = key(1, "multiplies attention's")
    elementwise: Multiplier = key(1, "multiplies that of memory-bound kernels")
    launch: Multiplier = key(1, "multiplies the host's time")
    network: Multiplier = key(1, "divides what links between nodes deliver, up to their line rate")
    scale_up: Multiplier = key(1, "the same, for NVLink and its like")
    basis: Annotated[dict[str, Any], Reads(_basis, type="object")] | None = key(
        None, "how well `calibrate` knew the factors"
    )
