"""Small training jobs for record_collectives.py. With a folder, it runs them on real processes."""

import json
import sys
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WIDTH, TOKENS = 32, 12


class Exchange(nn.Module):
    """Sends unequal shares of the tokens to the ranks, and takes them back."""

    def forward(self, x):
        rank = dist.get_rank()
        splits = [[1, 2, 4, 5][rank ^ peer] for peer in range(4)]
        counts = torch.empty(4, dtype=torch.long)
        dist.all_to_all_single(counts, torch.tensor(splits))
        x = functional.all_to_all_single_autograd(x, counts.tolist(), splits, dist.group.WORLD)
        return functional.all_to_all_single_autograd(
            x * 2, splits, counts.tolist(), dist.group.WORLD
        )


def by_hand(group):
    rank, x = dist.get_rank(), torch.ones(6)
    dist.broadcast(x, 0)
    dist.reduce(x, 0)
    dist.all_gather([torch.empty(6), torch.empty(6)], x, group=group)
    dist.reduce_scatter_tensor(torch.empty(3), x, group=group)
    with dist._coalescing_manager(group):
        dist.all_reduce(x, group=group)
        dist.all_reduce(torch.ones(5), group=group)
    functional.all_gather_tensor(x, 0, group).sum()
    functional.reduce_scatter_tensor(x, "sum", 0, group).sum()
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % 4)]
    ring += [dist.P2POp(dist.irecv, torch.empty(6), (rank - 1) % 4)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def steps(job):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(100, WIDTH), *blocks, *[Exchange()] * (job == "all-to-all"))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if job == "tp":
        for block in blocks:
            parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if job in ("fsdp2", "tp"):
        shards = mesh["dp"] if job == "tp" else init_device_mesh("cpu", (4,))
        for module in (*blocks, model):
            fully_shard(module, mesh=shards)
    elif job == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for step in count(1):
        for _ in range(2):
            model(torch.randint(100, (TOKENS,))).square().mean().backward()
        if job == "by hand":
            by_hand(mesh["dp"].get_group())
        optimizer.step()
        optimizer.zero_grad()
        yield step


class Listener(TorchDispatchMode):
    """Lists the collectives that reach PyTorch's dispatcher: kind, bytes and members."""

    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types or functional.AsyncCollectiveTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        name = op.__name__.replace("_", "")
        kinds = "all_reduce all_gather reduce_scatter all_to_all broadcast reduce send recv"
        kind = next((each for each in kinds.split() if each.replace("_", "") in name), None)
        if kind and op.namespace == "c10d":
            boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
            group = dist.ProcessGroup.unbox(boxed)
            counted = args[kind in ("reduce_scatter", "all_to_all")]
        elif kind and op.namespace.startswith("_c10d_functional"):
            group = args[-1]
            if isinstance(group, str):
                group = dist.distributed_c10d._resolve_process_group(group)
            counted = result if kind == "all_gather" else args[0]
        else:
            return result
        size = sum(tensor.nbytes for tensor in tree_leaves(counted))
        self.heard.append([kind, size, dist.get_process_group_ranks(group)])
        return result


def listen(rank, job, folder, gpus, last):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=int(gpus))
    training = steps(job)
    for _ in range(int(last) - 1):
        next(training)
    with Listener() as listener:
        next(training)
    Path(folder, f"{rank}.json").write_text(json.dumps(listener.heard))
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[2:]:
        import torch._dynamo  # once, and not in each process

        torch.multiprocessing.start_processes(
            listen, sys.argv[1:], int(sys.argv[3]), start_method="fork"
        )
    else:
        dist.init_process_group("gloo")
        for _ in steps(sys.argv[1]):
            pass
