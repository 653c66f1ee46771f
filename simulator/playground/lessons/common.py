"""What several lessons share: a small job, some controls, and how their figures are written."""

from collections.abc import Mapping
from math import isclose

from simulator.outcome.described import DescribedOutcome
from simulator.playground.controls import Control, Lesson, each
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

Values = Mapping[str, str]

EXPOSED = "Traffic is exposed while a GPU waits for it."
LAYER = {"forward": "2ms", "backward_input": "2ms", "backward_weight": "2ms"}
DATA_PARALLEL = {
    "model": {"layers": 8, "profile": {**LAYER, "parameters": "25M", "saved": "100MB"}},
    "cluster": {"preset": "ideal", "gpus": 4, "nic_bandwidth": "25GB/s", "gpu": {"memory": "5GB"}},
    "batch": {"global": 4},
    "training": {"framework": "textbook"},
}


def switch(name: str, label: str, key: str, default: str) -> Control:
    return Control(name, label, {"Off": {key: False}, "On": {key: True}}, default, is_slider=False)


def network(rates: list[float], default: str) -> Control:
    options = each("cluster.nic_bandwidth", [f"{rate} GB/s" for rate in rates])
    return Control("network", "Network, per GPU", options, default)


def replayed(lesson: Lesson, values: Values) -> DescribedOutcome:
    """The run of a setting, against which another's cause can be measured."""
    setup = prepare(lesson.source.changed(lesson.overrides(values)))
    return simulate(setup, engine="simpy").jobs[0]


def number(value: str, otherwise: float = 0) -> float:
    """The number that a control's value opens with.

    >>> number("12.5 GB/s"), number("1.5×"), number("None", 1)
    (12.5, 1.5, 1)
    """
    return float(value.split()[0].rstrip("×%")) if value[0].isdigit() else otherwise


def ms(time_ms: float) -> str:
    """Write a time in milliseconds, however long, so that a formula's terms can be added by eye.

    >>> ms(0.75), ms(19.64), ms(1536.0)
    ('0.75 ms', '19.6 ms', '1,536 ms')
    """
    return f"{time_ms:.3g} ms" if time_ms < 100 else f"{round(time_ms, 1):,g} ms"


def same(first_ms: float, second_ms: float) -> bool:
    """Whether two times are equal, but for the replay's rounding to nanoseconds."""
    return isclose(first_ms, second_ms, abs_tol=1e-3)
