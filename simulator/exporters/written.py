"""What an exporter gives back."""

from collections.abc import Sequence
from typing import NamedTuple

from simulator.errors import Problem


class Written(NamedTuple):
    """The nearest launch to a scenario, and what it knowingly leaves out."""

    text: str
    unsaid: Sequence[Problem] = ()
    in_script: Sequence[str] = ()  # settings that the user must add, to a script or to this file
