"""A run's scenario as a report prints it, and whether that text is enough to repeat the run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from simulator.scenario.read import yaml_text


@dataclass(frozen=True)
class ScenarioText:
    """A scenario in YAML."""

    text: str
    is_cut: bool
    files: list[str]  # that it names, which are on the disk of whoever ran it


def scenario_text(scenario: Mapping[str, Any] | None, most_letters: int) -> ScenarioText | None:
    """Write a summary's scenario as YAML, cut short if it is long. A replay has none."""
    if scenario is None:
        return None
    text = yaml_text.dump(scenario)
    if is_cut := len(text) > most_letters:
        text = text[:most_letters] + "\n# Cut short here.\n"
    return ScenarioText(text, is_cut, _files(scenario))


def _files(scenario: Mapping[str, Any]) -> list[str]:
    """A model's or a calibration's file is spelled out, so only these keys can name one."""
    values = [scenario["cluster"].get("graph"), scenario.get("recording")]
    for job in [] if "recording" in scenario else scenario.get("jobs", [scenario]):
        values += [job["parallel"]["schedule"], job["batch"].get("documents", {}).get("lengths")]
    return list(dict.fromkeys(v for v in values if isinstance(v, str) and os.path.isabs(v)))
