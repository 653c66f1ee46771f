"""What releases up to 0.2.0 stored, in today's names. They did not write their release down."""

from collections.abc import Mapping
from math import log
from typing import Any

# A bare name now means the framework's current release.
_FRAMEWORKS = {"transformers": "transformers-4", "torchtitan": "torchtitan-0.2"}


def as_meant(stored: Any, stamped: Any) -> Any:
    """Stored keys, as they were meant. `stamped` is the table with `release`."""
    return stored if isinstance(stamped, Mapping) and "release" in stamped else _renamed(stored)


def by_tier(factors: Mapping[str, Any]) -> dict[str, Any]:
    """Calibration factors from when `network` covered the scale-up links too."""
    return {**({"scale_up": factors["network"]} if "network" in factors else {}), **factors}


def basis_by_tier(basis: Any) -> Any:
    """A basis of five factors gains `scale_up`, which moves with `network` as it did then."""
    try:
        (*_, network), rows = basis["factors"], basis["covariance"]
        if len(basis["factors"]) != 5:
            return basis
        rows = [[*row, row[4]] for row in (*rows, rows[4])]
        for row in rows[4:]:  # its range allowed for only one of the tiers having been slow
            row[4] = row[5] = float(row[4]) + (log(float(network)) / 2) ** 2
    except (LookupError, TypeError, ValueError):
        return basis  # the schema refuses it
    return {**basis, "factors": [*basis["factors"], network], "covariance": rows}


def _renamed(value: Any, key: str = "") -> Any:
    if key in ("calibration", "factors") and isinstance(value, Mapping):
        return by_tier(value)
    if key == "model" and isinstance(value, Mapping) and value.get("experts"):
        return _balanced(value)
    if key == "framework" and isinstance(value, str):
        return _FRAMEWORKS.get(value, value)
    if key not in ("", "scenario", "jobs", "training", "stacks"):
        return value
    if isinstance(value, Mapping):
        return {name: _renamed(item, str(name) or "?") for name, item in value.items()}
    return [_renamed(item, key) for item in value] if isinstance(value, list) else value


def _balanced(model: Mapping[str, Any]) -> Mapping[str, Any]:
    """The experts' loads were even unless they were given."""
    routing = model.get("routing") or {}
    if not isinstance(routing, Mapping) or routing.get("spread") is not None:
        return model
    return {**model, "routing": {**routing, "spread": 0}}
