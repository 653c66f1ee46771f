"""The terms in which the studies give advice, and the views show it."""

import json
import shlex

from simulator.scenario.read.source import Overrides

ADVICE, NO_HELP, EXPERIMENT = "advice", "no help", "thought experiment"  # the kinds of what-if


def as_flags(overrides: Overrides) -> str:
    """Write overrides as they are given on the command line.

    >>> as_flags({"parallel.dp": None, "training.offload": ["optimizer", "parameters"]})
    "--set parallel.dp=null --set 'training.offload=[optimizer,parameters]'"
    """
    return " ".join(
        "--set " + shlex.quote(f"{key}={json.dumps(value, separators=(',', ':'))}".replace('"', ""))
        for key, value in sorted(overrides.items())
    )
