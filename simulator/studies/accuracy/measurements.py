"""Reads what `calibrate` is given, both to fit and to keep in the calibration."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simulator.errors import Problem, ScenarioError, refuse_file
from simulator.measured.kinds import kind_of
from simulator.measured.nccl_tests import NcclTest
from simulator.measured.training_log import read_log_of
from simulator.scenario.read.files import as_unicode
from simulator.scenario.read.source import ScenarioData, Source, is_graph_file, load
from simulator.scenario.resolve.clusters import cluster_overrides, hardware_in, hardware_of
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy import calibration_file as stored
from simulator.studies.accuracy.measured_collectives import (
    PlacedTest,
    check_hardware,
    place,
    tests_to_fit,
)
from simulator.studies.accuracy.recorded_factors import factors_from_recording, recording_in
from simulator.studies.accuracy.run_tables import Measured, Run, read_runs
from simulator.studies.traces.diff.factors import factors_from_trace
from topologies.hardware.cluster import Cluster
from topologies.hardware.presets import CLUSTERS

_NOUNS = {"log": "a training log", "nccl-tests": "nccl-tests output", "trace": "a trace"}


@dataclass(frozen=True)
class _TimedRun(Run):
    """A run whose scenario is already read, and has the command's settings."""

    source: Source

    def setup(self, overrides: dict[str, Any] | None = None) -> Setup:
        return prepare(self.source.changed(overrides or {}))


@dataclass
class Measurements:
    """All that has been read. A measurement that is given twice counts once."""

    overrides: dict[str, Any]
    warnings: list[Problem]
    runs: list[Run] = field(default_factory=list)
    traced: list[dict[str, float]] = field(default_factory=list)
    tests: list[PlacedTest] = field(default_factory=list)
    setups: list[Setup] = field(default_factory=list)  # of the runs and the traces
    kept: list[stored.Measurement] = field(default_factory=list)

    @property
    def _uncalibrated(self) -> dict[str, Any]:
        kept = {k: v for k, v in self.overrides.items() if k != "calibration"}
        return kept | {"calibration": None}

    def read(self, paths: Sequence[Path], scenario: str | None, progress: Progress) -> None:
        """Add what these files measure. `scenario` says what ran, where a file does not."""
        kinds = [kind_of(path) for path in paths]
        # A folder is a run of its own. Loose traces are the ranks of one run.
        loose = [path for path, kind in zip(paths, kinds) if kind == "trace" and not path.is_dir()]
        progress("reading the files", None)
        recordings = {path: recording_in(path) for path in loose if scenario is not None}
        ranks = [path for path in loose if not recordings.get(path)]
        if scenario is not None and set(kinds).isdisjoint(_NOUNS):
            self.warnings.append(Problem("--scenario", "is not used, as the files say what ran"))
        for path, kind in zip(paths, kinds):
            if kind == "calibration":
                for each in stored.read_measurements(path):
                    self._add_stored(each, path)
            elif kind == "table":
                for run in read_runs(path, self.warnings):
                    if time_s := run.measured.step_time:
                        self._add_step(run.id, time_s, run.setup(self._uncalibrated), path)
            elif scenario is None:
                what = "on which cluster" if kind == "nccl-tests" else "what"
                cause = f"is {_NOUNS[kind]}, which does not say {what} it ran"
                raise refuse_file(path, cause, "add --scenario")
            elif kind == "log":
                setup = prepare(scenario, self._uncalibrated)
                log = read_log_of(path, setup)
                self.warnings += [Problem("", note, where=str(path)) for note in log.notes]
                self._add_step(as_unicode(path.name), log.step_time_s, setup, path)
            elif kind == "nccl-tests":
                self._read_tests(path, scenario)
            elif recording := recordings.get(path):
                setup = prepare(scenario, self._uncalibrated)
                self._add_trace(factors_from_recording(setup, recording, self.warnings), setup)
            elif path.is_dir() or path == ranks[0]:
                setup = prepare(scenario, self._uncalibrated)
                files = [path] if path.is_dir() else ranks
                self._add_trace(factors_from_trace(setup, files, progress, self.warnings), setup)

    def _is_new(self, measurement: stored.Measurement) -> bool:
        if is_new := measurement not in self.kept:
            self.kept.append(measurement)
        return is_new

    def _add_step(self, name: str, time_s: float, setup: Setup, path: Path) -> None:
        keys = stored.scenario_of(setup)
        if self._is_new(stored.TimedStep(id=name, step_time_s=time_s, scenario=keys)):
            if any(run.id == name for run in self.runs):  # as "line 2" of two tables would be
                name = f"{name} of {as_unicode(path.name)}"
            measured = Measured.model_construct(step_time=time_s)
            self.runs.append(_TimedRun(name, "", "", {}, measured, path, 1, setup.source))
            self.setups.append(setup)

    def _add_trace(self, factors: dict[str, float], setup: Setup) -> None:
        if self._is_new(stored.Traced(factors=factors, scenario=stored.scenario_of(setup))):
            self.traced.append(factors)
            self.setups.append(setup)

    def _add_test(self, placed: PlacedTest, keys: ScenarioData) -> None:
        kept = stored.TimedCollective(
            collective=placed.kind,
            ranks_per_host=list(placed.test.ranks_per_host),
            times_s=list(placed.test.times_s),
            scenario=keys,
        )
        if self._is_new(kept):
            self.tests.append(placed)

    def _add_stored(self, each: stored.Measurement, path: Path) -> None:
        with Source(places={"": str(path)}).locating():
            source = load(each.scenario, self._uncalibrated)
        source.path, source.places = path, source.places | {"": str(path)}
        if isinstance(each, stored.TimedStep):
            self._add_step(each.id, each.step_time_s, prepare(source), path)
        elif isinstance(each, stored.Traced):
            self._add_trace(each.factors, prepare(source))
        else:
            keys = _cluster_keys(source)
            with source.locating():
                hardware = hardware_of(keys["cluster"], {"seed": keys["seed"]})
            test = NcclTest((each.collective,), tuple(each.ranks_per_host), tuple(each.times_s), ())
            self._add_test(place(each.collective, test, hardware, None, path), keys)

    def _read_tests(self, path: Path, scenario: str) -> None:
        def sized(gpus: int) -> Hardware:
            return hardware_in(scenario, self.overrides | {"cluster.gpus": gpus}, [])

        unsized = {"cluster.gpus": 1} if scenario in CLUSTERS else {}
        hardware = hardware_in(scenario, unsized | self.overrides, self.warnings)
        if scenario in CLUSTERS or is_graph_file(Path(scenario)):
            cluster = scenario if scenario in CLUSTERS else {"graph": os.path.abspath(scenario)}
            source = load({"cluster": cluster}, cluster_overrides(self.overrides))
        else:
            source = load(scenario, self.overrides)
        for kind, test in tests_to_fit(path, self.warnings):
            placed = place(kind, test, hardware, sized, path)
            if problem := check_hardware(placed, path, self.warnings):
                raise ScenarioError(problem)
            grown = placed.hardware.described
            size = {"cluster.gpus": grown.gpus} if isinstance(grown, Cluster) else {}
            self._add_test(placed, _cluster_keys(source.changed(size)))


def _cluster_keys(source: Source) -> ScenarioData:
    keys = {"cluster": source.data.get("cluster"), "seed": source.data.get("seed", 0)}
    return stored.with_graph(keys, source)
