"""Pipelines and DiLoCo across sites, against measured runs. tests/data/README.md credits them."""

import csv
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any

import simulator

DATA = Path(__file__).parent.parent / "tests" / "data"
Row = dict[str, str]


def rows_of(name: str) -> list[Row]:
    with (DATA / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary_of(job: dict[str, Any], overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    return simulator.run(job, overrides).summary()


def pipeline(row: Row, pass_s: float, blocks: bool = True) -> dict[str, Any]:
    """One of CrossPipe's runs. A GPU stands for a tensor group. F, I and W take equally long."""
    layer = dict.fromkeys(("forward", "backward_input", "backward_weight"), pass_s)
    link = {"bandwidth": f"{row['link_gbps']}Gb/s", "latency": f"{row['latency_ms']}ms"}
    sites = {"count": 2, **link} if row["link_gbps"] else {}
    return {
        "model": {"layers": 16, "profile": layer | {"output": "67.1MB", "saved": "10GB"}},
        "cluster": {"preset": "ideal", "gpus": 8, "sites": sites},
        "batch": {"global": int(row["microbatches"])},
        "parallel": {"pp": 8, "schedule": row["schedule"]},
        "training": {"recompute": row["recompute"], "overlap": {"pp": not blocks}},
    }


@cache
def pass_s(schedule: str, recompute: str) -> float:
    """The time of a layer's pass at which we match the run that had no delay."""
    alike = (x for x in rows_of("crosspipe.csv") if x["schedule"] == schedule)
    row = next(x for x in alike if x["recompute"] == recompute and not x["link_gbps"])
    return float(row["step_s"]) / float(summary_of(pipeline(row, 1))["step_time_s"])


def pipeline_s(row: Row, blocks: bool = True) -> float:
    job = pipeline(row, pass_s(row["schedule"], row["recompute"]), blocks)
    return float(summary_of(job)["step_time_s"])


def searched_s(row: Row, chunks: int | None = None) -> float:
    """The step under `auto`, which like the authors' search has ZBV's memory and never blocks."""
    job = pipeline(row, pass_s("zb-v", row["recompute"]), blocks=False)
    limit = summary_of(job)["peak_memory_bytes"]
    keys = {
        "parallel.schedule": "auto",
        "parallel.memory_limit": limit,
        "parallel.virtual_stages": chunks,
    }
    return float(summary_of(job, keys)["step_time_s"])


def diloco_s(row: Row) -> float:
    """The mean step of a run on shaped links, whose window may hold only part of a period."""
    compute_s, every = float(row["compute_step_s"]), int(row["every"])
    layer = {"forward": compute_s / 3, "backward_input": 2 * compute_s / 3, "parameters": 30.85e6}
    sites = {"count": 4, "bandwidth": f"{row['link_gbps']}Gb/s"}
    job = {
        "model": {"layers": 1, "profile": layer},
        "cluster": {"preset": "ideal", "gpus": 4, "sites": sites},
        "batch": {"global": 4},
        "training": {"grad_dtype": "fp32", "sync": {"every": every}},
    }
    added_s = float(summary_of(job)["step_time_s"]) - compute_s
    return compute_s + added_s * every * int(row["syncs"]) / int(row["steps"])


def report(name: str, errors: list[float]) -> None:
    sizes = [abs(error) for error in errors]
    figures = (
        f"median {median(sizes):.1%}, mean {mean(sizes):.1%}, worst {max(errors, key=abs):+.1%}"
    )
    print(f"{name}, {len(errors)} runs: {figures}")


def main() -> None:
    delayed = [row for row in rows_of("crosspipe.csv") if row["link_gbps"]]
    for name, blocks in (("blocking sends", True), ("overlapped sends", False)):
        errors = [pipeline_s(row, blocks) / float(row["step_s"]) - 1 for row in delayed]
        report(f"CrossPipe, {name}", errors)
    shaped = rows_of("shaped-links.csv")
    report("shaped links", [diloco_s(row) / float(row["step_s"]) - 1 for row in shaped])
    print("recompute  latency  Gb/s    auto  the authors' best")
    for row in (row for row in delayed if row["schedule"] == "zb-v"):
        link = f"{row['recompute']:9} {row['latency_ms']:>5} ms {row['link_gbps']:>5}"
        print(f"{link} {searched_s(row):5.2f} s {float(row['searched_step_s']):5.2f} s")


if __name__ == "__main__":
    main()
