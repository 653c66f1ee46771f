"""clustersim: a discrete-event simulator of large-model training.

The names here, with `simulator.ops` and `simulator.actions`, are the whole public interface.
They load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from simulator.errors import ScenarioError
from simulator.interpreter import gc_paused, with_roomy_stack

if TYPE_CHECKING:
    from simulator import actions, ops
    from simulator.api import (
        CostModel,
        collective,
        compare,
        diff,
        explore,
        export,
        goodput,
        import_cluster,
        import_trainer,
        plan,
        plot_plan,
        plot_schedules,
        plot_sweep,
        plot_topology,
        programs,
        replay,
        run,
        sweep,
        topology,
        trace,
    )
    from simulator.result import Result

__all__ = [
    "CostModel",
    "Result",
    "ScenarioError",
    "actions",
    "collective",
    "compare",
    "diff",
    "explore",
    "export",
    "goodput",
    "import_cluster",
    "import_trainer",
    "ops",
    "plan",
    "plot_plan",
    "plot_schedules",
    "plot_sweep",
    "plot_topology",
    "programs",
    "replay",
    "run",
    "sweep",
    "topology",
    "trace",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'simulator' has no attribute {name!r}")
    _check_packages()
    if name in ("actions", "ops"):
        return import_module(f"simulator.{name}")
    with gc_paused():
        return getattr(with_roomy_stack(lambda: import_module("simulator.api")), name)


def _check_packages() -> None:
    """A user's own schedules.py, beside their script, would be imported in place of ours."""
    for name in ("schedules", "topologies", "scenarios"):
        found = find_spec(name)
        if found and found.origin and found.submodule_search_locations is None:
            raise ImportError(f"{found.origin} hides clustersim's package {name}: rename that file")


def __dir__() -> list[str]:
    return __all__
