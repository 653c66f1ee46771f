"""What only a recorded job knows: where its times came from, and so how far to trust them."""

from dataclasses import dataclass
from functools import cached_property
from math import exp, hypot, log2
from typing import TYPE_CHECKING

from simulator.outcome.of_scenario import ScenarioOutcome
from simulator.outcome.trust.traits import traffic_share

if TYPE_CHECKING:
    from simulator.measured.recordings.setup import RecordedSetup  # noqa: F401 (the base names it)

# How far each part of a step may be off. All are assumed, and they add in quadrature.
_KERNELS = 0.03  # steps vary, and so do GPUs of one kind
_OTHER_GPU = 0.15
_TRAFFIC, _HOST = 0.3, 0.2
_LATE_RANKS = 0.01  # for each doubling of the ranks; this can only lengthen a step
_ORIGINS = {
    "stand-in": "were measured on one GPU",
    "profiler": "are from one rank's profiler trace",
    "simulator": "are from a simulated trace, and so no better than that prediction",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedOutcome(ScenarioOutcome["RecordedSetup"]):
    """A replay of one rank's recording on every rank of a cluster."""

    @property
    def follows_memory(self) -> bool:
        return False

    @property
    def knows_peak(self) -> bool:
        """Smaller shards make the recorded peak an upper bound, which counts only if it fits."""
        is_known = self.setup.recording.header.peak_allocated_bytes is not None
        return is_known and (not self.peak_is_bound or self.memory_verdict == "fits")

    @property
    def peak_is_bound(self) -> bool:
        return self.setup.resizing.is_sharded and self.gpus > self.setup.recording.gpus

    @property
    def _is_scaled(self) -> bool:
        return self.setup.cost_model.scales != (1, 1, 1)

    @cached_property
    def range_s(self) -> list[float] | None:
        """The range of a real run's step time. Ideal GPUs, or an abort, leave none."""
        step_s, recording = self.step_time_s, self.setup.recording
        if self.abort or not step_s or self.setup.cost_model.gpu.is_ideal:
            return None
        traffic, host = traffic_share(self.mean_breakdown_s), self.mean_host_wait_s / step_s
        is_predicted = self._is_scaled or recording.origin == "simulator"
        kernels = (_OTHER_GPU if is_predicted else _KERNELS) * (1 - traffic - host)
        below = hypot(_KERNELS, kernels, _TRAFFIC * traffic, _HOST * host)
        above = hypot(below, _LATE_RANKS * log2(self.gpus))
        # Without the profiler, the host might keep up entirely.
        below = max(below, host) if recording.keeps_profiler else below
        return [step_s * exp(-below), step_s * exp(above)]

    @property
    def evidence(self) -> str:
        """What the step time rests on."""
        recording, costs = self.setup.recording, self.setup.cost_model
        said = [f"The kernels' times {_ORIGINS[recording.origin]}."]
        if self._is_scaled and costs.recorded_on:
            gemm, attention, elementwise = costs.scales
            said.append(
                f"Our cost model scales them from the {costs.recorded_on.name} to the"
                f" {costs.gpu.name}: GEMMs by {gemm:.2f}, attention by {attention:.2f}"
                f" and the rest by {elementwise:.2f}."
            )
        if recording.header.step_s:
            said.append("The host's times are scaled to the unprofiled step.")
        elif recording.keeps_profiler:
            said.append("The host's times include the profiler's, as they did in that run.")
        elif recording.origin != "simulator":
            said.append("An estimate of the profiler's cost is taken out of the host's times.")
        if recording.collectives:
            said.append("Collectives are simulated, and every rank runs as the recorded one did.")
        if self.range_s:
            said.append("The range's width is assumed, not fitted to runs.")
        return " ".join(said)
