"""How near a short search comes to a long one, on two mixtures of experts.

    python benchmarks/plan_budget.py [BUDGET ...]

The budgets are 10s and 4min by default, each with one worker. Use an idle machine.
"""

import sys
import time

from simulator.scenario.read.source import load
from simulator.studies.plan.rows import best_row
from simulator.studies.plan.study import Request, planned
from simulator.views.text.plan import layout_words

MODELS = ("qwen3-30b-a3b", "mixtral-8x7b")
JOB = {"cluster": {"preset": "dgx-h100", "gpus": 256}, "batch": {"global": 1024, "seq_len": 4096}}


def main(budgets: list[str]) -> None:
    """Print each search's best step, and the first's as a multiple of the last's."""
    for model in MODELS:
        times_s = []
        for budget in budgets:
            wall_s, cpu_s = time.monotonic(), time.process_time()
            plan = planned(load(JOB | {"model": model}), Request(budget, workers=1))
            row = best_row(plan)
            times_s.append(row["step_time_s"])
            print(
                f"{model}, {budget}: step {times_s[-1]:.4f} s, {layout_words(row)};"
                f" {len(plan.search.found)} simulated in {time.monotonic() - wall_s:.1f} s"
                f" ({time.process_time() - cpu_s:.1f} s of CPU); proven: {row['proven']}",
                flush=True,
            )
        print(f"{model}: {budgets[0]} over {budgets[-1]} is {times_s[0] / times_s[-1]:.3f}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["10s", "4min"])
