"""What releases up to 0.2.0 stored, in today's names. They did not write their release down."""

from collections.abc import Mapping
from typing import Any

# A bare name now means the framework's current release.
_FRAMEWORKS = {"transformers": "transformers-4", "torchtitan": "torchtitan-0.2"}


def as_meant(stored: Any, stamped: Any) -> Any:
    """Stored keys, with the frameworks that they meant. `stamped` is the table with `release`."""
    return stored if isinstance(stamped, Mapping) and "release" in stamped else _renamed(stored)


def _renamed(value: Any, key: str = "") -> Any:
    if key == "framework" and isinstance(value, str):
        return _FRAMEWORKS.get(value, value)
    if key not in ("", "scenario", "jobs", "training", "stacks"):
        return value
    if isinstance(value, Mapping):
        return {name: _renamed(item, str(name) or "?") for name, item in value.items()}
    return [_renamed(item, key) for item in value] if isinstance(value, list) else value
