"""A script to record. It mocks CUDA, so that the recorder takes a GPU's paths, and saves often."""

import atexit
from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

dist.init_process_group("nccl")
model = torch.nn.Embedding(10, 4)
optimizer = torch.optim.SGD(model.parameters())
REAL = torch.cuda.Stream, torch.cuda.Event


class Event:
    """The recorder's own wrappers, around calls that do nothing."""

    def call(self, name, stream):
        cells = dict(zip(*(lambda f: (f.__code__.co_freevars, f.__closure__))(vars(REAL[1])[name])))
        cells["replacement"].cell_contents(lambda *_: None, self, stream)


class Stream:
    device_index = device_type = 0
    wait_stream = REAL[0].wait_stream

    def __init__(self, stream_id=1, **_):
        self.stream_id = stream_id

    def record_event(self):
        (event := Event()).call("record", self)
        return event

    def wait_event(self, event):
        event.call("wait", self)


class OnGpu(torch.Tensor):
    is_cuda = True


def save():
    torch.save(model.state_dict(), "out/step-9/model.pt")
    torch.save(model.state_dict(), "new.pt")
    checkpoint.save(model.state_dict(), checkpoint_id="out/step-9")


for name in ("synchronize", "empty_cache", "reset_peak_memory_stats", "is_initialized"):
    setattr(torch.cuda, name, MagicMock(return_value=True))
torch.cuda.max_memory_allocated = torch.cuda.max_memory_reserved = lambda: 123
torch.cuda.get_device_name = lambda: "mock"
torch.cuda.Stream, torch.cuda.current_stream = Stream, lambda: Stream(0)
torch.cuda.stream = lambda _: nullcontext()
torch.zeros = lambda size, device: torch.empty(size)
atexit.register(save)
try:
    while True:
        save()
        model(torch.arange(3)).sum().backward()
        dist.all_reduce(model.weight.grad.as_subclass(OnGpu), async_op=True).wait()
        optimizer.step()
finally:
    save()
