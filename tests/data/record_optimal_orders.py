"""Writes optimal-orders.jsonl: small random pipelines, solved by CP-SAT. Needs ortools."""

import json
from pathlib import Path
from random import Random

from ortools.sat.python import cp_model


def optimum(ranks, times, microbatches, room):
    """A stage holds one unit of memory from the start of its F to the end of its W."""
    model, horizon = cp_model.CpModel(), microbatches * sum(map(sum, times))
    makespan = model.NewIntVar(0, horizon, "")
    busy, held = ({rank: [] for rank in ranks} for _ in range(2))
    for _ in range(microbatches):
        starts = [[model.NewIntVar(0, horizon, "") for _ in own] for own in times]
        ends = [[s + t for s, t in zip(*pair)] for pair in zip(starts, times)]
        for stage, rank in enumerate(ranks):
            f, i, w = starts[stage]
            model.Add(f >= (ends[stage - 1][0] if stage else 0))
            model.Add(i >= (ends[stage + 1][1] if stage + 1 < len(ranks) else ends[stage][0]))
            model.Add(w >= ends[stage][1])
            model.Add(makespan >= ends[stage][2])
            for start, time in zip(starts[stage], times[stage]):
                busy[rank].append(model.NewFixedSizeIntervalVar(start, time, ""))
            length = model.NewIntVar(0, horizon, "")
            held[rank].append(model.NewIntervalVar(f, length, ends[stage][2], ""))
    for rank in busy:
        model.AddNoOverlap(busy[rank])
        model.AddCumulative(held[rank], [1] * len(held[rank]), room)
    model.Minimize(makespan)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    assert solver.Solve(model) == cp_model.OPTIMAL
    return int(solver.ObjectiveValue())


random = Random(0)
with Path(__file__).with_name("optimal-orders.jsonl").open("w", encoding="utf-8") as file:
    for _ in range(40):
        pp, chunks = random.choice([(2, 1), (3, 1), (4, 1), (2, 2), (2, 2), (3, 2)])
        microbatches = random.choice([2, 3] if pp * chunks > 4 else [2, 3, 4])
        times = [[random.randint(1, 9) for _ in "FIW"] for _ in range(pp * chunks)]
        room = random.randint(chunks, chunks * microbatches)
        down = list(range(pp))
        placements = [down] if chunks == 1 else [down + down, down + down[::-1]]
        best = min(optimum(ranks, times, microbatches, room) for ranks in placements)
        row = {"pp": pp, "microbatches": microbatches, "times": times, "room": room, "best": best}
        print(json.dumps(row), file=file)
