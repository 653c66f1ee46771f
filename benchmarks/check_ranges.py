"""Score the ranges on the published runs. Each family's range is made from the other families.

python benchmarks/check_ranges.py
"""

from statistics import mean, median

from simulator.outcome.trust.measured_runs import MeasuredRun, measured_runs
from simulator.outcome.trust.spread import published_spread


def scored(run: MeasuredRun) -> tuple[bool, float]:
    """Whether the run's range holds it, and the range's half-width over the prediction."""
    others = [each for each in measured_runs() if each.family != run.family]
    low, high = published_spread(
        run.traits, run.traffic_share, run.predicted_s, others, run.host_share
    ).factors
    return low <= run.measured_s / run.predicted_s <= high, (high - low) / 2


def main() -> None:
    """Prints a row for each family, and one for all runs."""
    runs = measured_runs()
    scores = {run: scored(run) for run in runs}
    print("| family | runs | median error | in range | median half-width |\n|---|--:|--:|--:|--:|")
    for family in [*dict.fromkeys(run.family for run in runs), "all"]:
        own = [run for run in runs if family in (run.family, "all")]
        error = median(abs(run.predicted_s / run.measured_s - 1) for run in own)
        held, width = mean(scores[run][0] for run in own), median(scores[run][1] for run in own)
        print(f"| {family} | {len(own)} | {error:.1%} | {held:.0%} | {width:.1%} |")


if __name__ == "__main__":
    main()
