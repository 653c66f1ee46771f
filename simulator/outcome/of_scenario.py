"""What the outcomes of scenarios share, whether they describe their job or name a recording."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from simulator.engine.inputs import Placed
from simulator.engine.record import Record
from simulator.errors import Problem
from simulator.faults.injection import late_faults
from simulator.outcome.simulated import SimulatedOutcome
from simulator.scenario.resolve.setup import Setup

if TYPE_CHECKING:
    from simulator.measured.recordings.setup import RecordedSetup

SetupT = TypeVar("SetupT", bound="Setup | RecordedSetup")


@dataclass(frozen=True, eq=False, kw_only=True)
class ScenarioOutcome(SimulatedOutcome, Generic[SetupT]):
    """A replay of a scenario's job."""

    setup: SetupT

    @classmethod
    def of(cls, setup: SetupT, record: Record, placed: Placed, **more: Any) -> Self:
        """The outcome that takes its name and its steps from the setup."""
        more |= {"steps": setup.steps, "warmup_steps": setup.warmup_steps}
        return cls(setup.name, record, placed, setup=setup, **more)

    @property
    def scenario_name(self) -> str:
        return self.setup.scenario.name or self.setup.source.name

    @property
    def warnings(self) -> list[Problem]:
        """The scenario's warnings, and those about faults that came after the run had ended."""
        late = [] if self.job else late_faults(self.injections, self.record.end_ns)
        return [*self.setup.warnings, *map(self.setup.source.locate, late)]
