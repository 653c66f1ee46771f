"""Training between two restarts, as arithmetic, so that a checkpoint needs no event of its own."""

from dataclasses import dataclass
from math import inf


@dataclass
class Segment:
    """Cycles of training for `interval_s` and pausing for `pause_s`, counted from `origin_s`.

    A segment that resumes from a peer's state begins `lead_s` into its first cycle.
    """

    origin_s: float
    lead_s: float
    first_work_s: float
    interval_s: float
    pause_s: float
    upload_s: float
    speed: float
    slowed_speed: float
    slowed_from_s: float = inf  # in training time since the origin

    def trained_s(self, now_s: float) -> float:
        """Time since the origin, without the pauses."""
        if self.interval_s == inf:
            return now_s - self.origin_s
        cycles, rest_s = divmod(now_s - self.origin_s, self.interval_s + self.pause_s)
        return cycles * self.interval_s + min(rest_s, self.interval_s)

    def work_s(self, trained_s: float) -> float:
        fast_s = min(trained_s, self.slowed_from_s)
        slowed_s = (trained_s - fast_s) * self.slowed_speed
        return self.first_work_s + self.speed * (fast_s - self.lead_s + slowed_s)

    def saved_s(self, now_s: float) -> float | None:
        """The work in the last checkpoint whose upload has ended, if this segment has made one."""
        cycles = (now_s - self.origin_s - self.upload_s) // (self.interval_s + self.pause_s)
        return self.work_s(cycles * self.interval_s) if cycles >= 1 else None

    def reaches_s(self, work_s: float) -> float:
        """The time at which that much work is done."""
        if work_s == inf:
            return inf
        trained_s = self.lead_s + (work_s - self.first_work_s) / self.speed
        trained_s += max(0.0, trained_s - self.slowed_from_s) * (1 / self.slowed_speed - 1)
        return self.origin_s + trained_s + trained_s // self.interval_s * self.pause_s
