"""What `schedule: auto` gains over the best named schedule, and over published searches."""

import csv
from pathlib import Path
from statistics import mean
from typing import Any

import simulator

PUBLISHED = Path(__file__).parent.parent / "tests" / "data" / "published-schedules.csv"
LAYER = {"forward": 0.010, "backward_input": 0.012, "backward_weight": 0.007, "saved": "1GB"}
HEAVY = LAYER | {"forward": 0.020, "backward_input": 0.024, "backward_weight": 0.014}
SLOW_LINK = {
    "model.profile.output": "100MB",
    "faults": {"kind": "slow_link", "link": ["gpu3", "nic3"], "bandwidth": "10GB/s"},
}
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "equal stages, and 1F1B's memory": (16, {}),
    "equal stages, and less memory": (12, {}),
    "a last layer that takes twice as long": (16, {"model.profile": [LAYER] * 15 + [HEAVY]}),
    "the same, with less memory": (12, {"model.profile": [LAYER] * 15 + [HEAVY]}),
    "rank 3's link takes 10 ms a transfer": (16, SLOW_LINK),
    "the same, with more memory": (24, SLOW_LINK),
}


def searched(pp: int, layers: int, microbatches: int, keys: dict[str, Any]) -> dict[str, Any]:
    """The summary of a job of timed layers under `auto`."""
    job = {
        "model": {"layers": layers, "profile": LAYER},
        "cluster": {"preset": "ideal", "gpus": pp},
        "batch": {"global": microbatches},
        "parallel": {"pp": pp, "schedule": "auto"},
    }
    return simulator.run(job, keys).summary()


def main() -> None:
    """Prints the table of docs/schedules.md, and the ratios to the published makespans."""
    print(
        "| job | limit | best named | `auto` | gain | above the bound |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, (limit_gb, keys) in CASES.items():
        figures = searched(8, 16, 16, keys | {"parallel.memory_limit": f"{limit_gb}GB"})
        found, time_s = figures["schedule_search"], figures["step_time_s"]
        named_s = found["best_named_step_time_s"]
        print(
            f"| {name} | {limit_gb} GB | `{found['best_named']}`, {1000 * named_s:,.0f} ms"
            f" | {1000 * time_s:,.0f} ms | {1 - time_s / named_s:.1%}"
            f" | {time_s / found['lower_bound_s'] - 1:.1%} |"
        )
    ratios = []
    with PUBLISHED.open() as file:
        for row in csv.DictReader(file):
            keys = {f"model.profile.{name}": float(row[name]) for name in LAYER if name in row}
            sizes = (int(row[name]) for name in ("pp", "layers", "microbatches"))
            pp, layers, microbatches = sizes
            limit = {"parallel.memory_limit": f"{row['limit_gb']}GB"}
            figures = searched(pp, layers, microbatches, keys | limit)
            ratios.append(figures["step_time_s"] / float(row["anchor_s"]))
    print(f"\nOver the published: mean {mean(ratios):.3f}, {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
