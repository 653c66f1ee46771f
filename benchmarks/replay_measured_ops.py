"""Check the engine on a real pipeline job: give it each op's measured time, and compare the steps.

    python benchmarks/replay_measured_ops.py OPS.csv

The table is a trace of github.com/ByteDance-Seed/StragglerAnalysis, saved as CSV. A compute takes
its measured time. A transfer takes the time from its last member's start to its first member's end,
so all waiting is left for the engine to find.
"""

import sys
from collections import defaultdict
from typing import Any

import pandas as pd

import simulator
from simulator.ops import Op, collective, compute, recv, send

RATE = 1e9  # bytes/s, at which a transfer's size stands for its time
LOCAL = ("forward-compute", "backward-compute", "optimizer", "gc", "layernorm-grads-all-reduce")
TO_STAGE = {"forward-send": 1, "backward-send": -1}
FROM_STAGE = {"forward-recv": -1, "backward-recv": 1}


def group_of(op: Any) -> tuple[object, ...]:
    """Equal for the ops of all the ranks that take part in one transfer."""
    if op.optype in TO_STAGE or op.optype in FROM_STAGE:
        sender = op.stage + FROM_STAGE.get(op.optype, 0)
        return op.optype.partition("-")[0], op.dp_rank, sender, op.seq_id
    if op.optype == "embedding-grads-all-reduce":
        return op.optype, op.dp_rank
    if op.optype == "optimizer-clip-main-grad":  # the gradient's norm, over all ranks
        return (op.optype,)
    return op.optype, op.stage, op.seq_id


def replayed_s(table: pd.DataFrame) -> float:
    """The time of one step. As in Megatron, a compute waits for all transfers posted before it."""
    stages = int(table["stage"].max()) + 1
    rows: list[Any] = list(
        table.assign(rank=table["dp_rank"] * stages + table["stage"]).itertuples()
    )
    groups = defaultdict(list)
    for op in rows:
        groups[group_of(op)].append(op)
    programs: dict[int, list[Op]] = defaultdict(list)
    last: dict[int, list[Op]] = defaultdict(list)  # the rank's last op on the main stream
    posted: dict[int, list[Op]] = defaultdict(list)  # its sends and receives since then
    for op in sorted(rows, key=lambda op: op.start_ts):
        rank, members = op.rank, groups[group_of(op)]
        first_end_s = min(each.start_ts + each.duration for each in members)
        transfer_s = max(first_end_s - max(each.start_ts for each in members), 0)
        if op.optype in TO_STAGE:
            peer = rank + TO_STAGE[op.optype]
            added = [send(transfer_s * RATE, peer, stream=op.optype, after=last[rank])]
        elif op.optype in FROM_STAGE:
            added = [recv(rank + FROM_STAGE[op.optype], stream=op.optype, after=last[rank])]
        elif op.optype in LOCAL:
            added = [compute(op.duration, after=posted.pop(rank, []))]
        else:
            ranks = sorted(each.rank for each in members)
            added = [collective("all_reduce", 0, ranks, after=posted.pop(rank, []))]
            added.append(compute(transfer_s))
        programs[rank] += added
        if op.optype in TO_STAGE or op.optype in FROM_STAGE:
            posted[rank] += added
        else:
            last[rank] = added[-1:]
    cluster = {"preset": "ideal", "gpus": len(programs), "nic_bandwidth": RATE}
    return float(simulator.replay(programs, cluster).summary()["step_time_s"])


def main(path: str) -> None:
    """Prints the mean measured and replayed step, and the replay with each stage's mean passes."""
    table, rows = pd.read_csv(path), []
    is_pass = table["optype"].str.endswith("-compute")
    means = table.groupby(["optype", "stage"])["duration"].transform("mean")
    evened = table.assign(duration=table["duration"].mask(is_pass, means))
    for (_, step), (_, even) in zip(table.groupby("step"), evened.groupby("step")):
        measured_s = (step["start_ts"] + step["duration"]).max() - step["start_ts"].min()
        rows.append((measured_s, replayed_s(step), replayed_s(even)))
    steps = pd.DataFrame(rows, columns=["measured", "replayed", "with mean passes"])
    errors = steps["replayed"] / steps["measured"] - 1
    print(f"{len(steps)} steps, mean seconds:\n{steps.mean().round(3).to_string()}")
    print(f"error: mean {errors.mean():+.1%}, worst {max(errors, key=abs):+.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
