"""Prepares and simulates a scenario, whether it describes its job or names a recording."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from simulator.engine.choice import check_engine
from simulator.engine.inputs import Conditions
from simulator.errors import Problem
from simulator.faults.injection import conditions_of, injections_of
from simulator.interpreter import gc_paused
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.recorded import RecordedOutcome
from simulator.scenario.read.source import Given, Overrides, Source, load
from simulator.scenario.resolve.setup import Setup, prepare_loaded
from simulator.scenario.schema.faults import Fault
from simulator.simulation.abridged import simulate_briefly
from simulator.simulation.jobs import Progress, simulate
from simulator.simulation.placed import run_jobs, warn_of_long_waits

if TYPE_CHECKING:
    from simulator.measured.recordings.setup import RecordedSetup

AnySetup: TypeAlias = "Setup | RecordedSetup"
AnyOutcome = DescribedOutcome | RecordedOutcome
_Setup = TypeVar("_Setup", bound=AnySetup)


def prepare_any(given: Given | Source, overrides: Overrides | None = None) -> AnySetup:
    """Prepare a scenario, whether it describes a job or names a `recording`."""
    repeats: list[Problem] = []
    source = given if isinstance(given, Source) else load(given, overrides, repeats)
    if "recording" in source.data and not repeats:
        from simulator.measured.recordings.setup import prepare_recorded

        return prepare_recorded(source)
    return prepare_loaded(source, repeats)


def with_faults(setup: _Setup, *faults: Fault) -> _Setup:
    """Return the setup with these faults in place of its own."""
    return replace(setup, scenario=setup.scenario.model_copy(update={"faults": list(faults)}))


def simulate_any(
    setup: AnySetup,
    fold: bool = True,
    progress: Progress = warn_of_long_waits,
    engine: str = "auto",
    adviser: Callable[[DescribedOutcome], list[str]] | None = None,
    briefly: bool = False,
) -> AnyOutcome:
    """Simulate a described or a recorded job. The first may be replayed `briefly`."""
    if isinstance(setup, Setup):
        run = simulate_briefly if briefly else simulate
        return run(setup, fold=fold, progress=progress, engine=engine, adviser=adviser)
    check_engine(engine)
    with gc_paused(), setup.source.locating():
        progress("building the network", None)
        job, router = setup.placed(), setup.hardware.router()
        injections = injections_of(setup, router.network)

        def under(conditions: Conditions) -> RecordedOutcome:
            record = run_jobs(router, [job], conditions, fold, True, progress, engine)
            return RecordedOutcome.of(setup, record, job)

        outcome = under(conditions_of(injections, setup.scenario.timeout))
        healthy = under(Conditions()) if injections else None
        return replace(outcome, injections=injections, healthy=healthy)
