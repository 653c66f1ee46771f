"""Writes pytorch-orders.jsonl: exported orders, run by PyTorch on CPU processes. Needs torch.

Each row has the CSV that ran, and how far its gradients were from those of the unsplit model.
"""

import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

WIDTH = 8
PROFILE = {"forward": 10, "backward_input": 12, "backward_weight": 7, "saved": "1GB"}
HEAVY_LAST = [PROFILE] * 3 + [PROFILE | {"forward": 25, "backward_input": 30}]
CASES = {
    "v-half": (4, 8, 8, PROFILE, {"schedule": "v-half"}),
    "v-min": (3, 6, 6, PROFILE, {"schedule": "v-min"}),
    "auto, little memory": (4, 8, 8, PROFILE, {"schedule": "auto", "memory_limit": "3GB"}),
    "auto, as V-Half": (4, 8, 8, PROFILE, {"schedule": "auto", "memory_limit": "6GB"}),
    "auto, ample memory": (3, 6, 6, PROFILE, {"schedule": "auto"}),
    "auto, a heavy last stage": (4, 4, 6, HEAVY_LAST, {"schedule": "auto", "memory_limit": "3GB"}),
}


def scenario(pp, layers, microbatches, profile, parallel):
    return {
        "model": {"layers": layers, "profile": profile},
        "cluster": {"preset": "ideal", "gpus": pp},
        "batch": {"global": microbatches},
        "parallel": {"pp": pp, **parallel},
        "training": {"framework": "pytorch"},
    }


def one_rank(rank, folder, rows, microbatches):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=len(rows), rank=rank)
    held = [sorted({int(cell.split("F")[0]) for cell in row if "F" in cell}) for row in rows]
    count = sum(map(len, held))

    def model():
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]
        return nn.Sequential(*layers).double()

    split, whole = model(), model()
    inputs, targets = torch.randn(2, 2 * microbatches, WIDTH, dtype=torch.float64)
    loss = nn.MSELoss(reduction="sum")
    loss(whole(inputs), targets).backward()

    stages = [PipelineStage(split[n], n, count, torch.device("cpu")) for n in held[rank]]
    schedule = _PipelineScheduleRuntime(stages, microbatches, loss, scale_grads=False)
    schedule._load_csv(f"{folder}/order.csv")
    arguments = [inputs] * (0 in held[rank])
    schedule.step(*arguments, **({"target": targets} if count - 1 in held[rank] else {}))
    pairs = [pair for n in held[rank] for pair in zip(split[n].parameters(), whole[n].parameters())]
    error = torch.stack([(a.grad - b.grad).norm() / b.grad.norm() for a, b in pairs]).max()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if rank == 0:
        Path(folder, "error").write_text(str(error.item()))
    dist.destroy_process_group()


def main():
    import simulator

    with Path(__file__).with_name("pytorch-orders.jsonl").open("w", encoding="utf-8") as file:
        for name, case in CASES.items():
            job = scenario(*case)
            text = simulator.run(job).schedule_csv()
            rows = [line.split(",") for line in text.splitlines()]
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "order.csv").write_text(text)
                arguments = folder, rows, job["batch"]["global"]
                torch.multiprocessing.start_processes(
                    one_rank, arguments, len(rows), start_method="fork"
                )
                error = float(Path(folder, "error").read_text())
            row = {"name": name, "torch": torch.__version__, "gradient_error": error}
            print(json.dumps(row | {"scenario": job, "csv": text}), file=file)


if __name__ == "__main__":
    main()
