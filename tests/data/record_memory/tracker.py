"""Follows every storage and kernel of a training step that runs on fake tensors."""

import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GEMMS = {"mm", "addmm", "bmm", "_grouped_mm"}
NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "new_empty", "empty_strided", "wait_tensor"}
NO_KERNEL |= {"new_empty_strided", "scalar_tensor", "_wrap_tensor_autograd", "promote_types"}


@dataclass
class Storage:
    ref: weakref.ref
    kind: str
    place: str  # the layer, or the end of the model, in which it was made
    origin: str  # the module and op that made it, with its dtype and shape


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor):
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()


def distinct_bytes(tensor):
    """The bytes that a kernel touches, so a broadcast dimension counts once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride()):
        size *= length if stride else 1
    return size


class Tracker(TorchDispatchMode):
    """Counts each storage once, from the op that makes it until its last reference goes."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode):
        super().__init__()
        self.fake_mode = fake_mode
        self.storages = {}
        self.modules = [""]
        self.kind = None
        self.start_step()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def start_step(self):
        self.peaks, self.at_start = {}, {}
        self.kernels = defaultdict(list)
        self.module_of_node = {}
        self.enter("forward", "embedding")

    def enter(self, phase, place):
        self.phase, self.place = phase, place
        self.at_start[phase, place] = sum(self.live().values())

    @contextmanager
    def making(self, kind):
        before, self.kind = self.kind, kind
        yield
        self.kind = before

    def label(self, tensors, kind):
        for tensor in tensors:
            self.add(tensor, kind, "")
            self.storages[id(storage_of(tensor))].kind = kind

    def add(self, tensor, kind, op):
        storage = storage_of(tensor)
        key = id(storage)
        if key not in self.storages:
            ref = weakref.ref(storage, lambda _: self.storages.pop(key, None))
            origin = f"{self.modules[-1]} {op} {str(tensor.dtype)[6:]}{list(tensor.shape)}"
            self.storages[key] = Storage(ref, kind, self.place, origin)

    def sizes(self):
        held = [(entry, entry.ref()) for entry in list(self.storages.values())]
        return [(entry, storage.nbytes()) for entry, storage in held if storage is not None]

    def live(self, place=None):
        """The live bytes of each kind, of all storages or of those made in one place."""
        total = Counter()
        for entry, size in self.sizes():
            if size and place in (None, entry.place):
                total[entry.kind] += size
        return total

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        outputs = [t for t in tensors_in(result) if getattr(t, "fake_mode", 0) is self.fake_mode]
        if not outputs or torch._guards.active_fake_mode() is not self.fake_mode or inferring():
            return result
        op, inputs = func.__name__.split(".")[0], tensors_in(args, kwargs)
        kind = self.kind or ("activations" if self.phase == "forward" else "temporaries")
        if op == "_to_copy" and not self.kind:
            source = self.storages.get(id(storage_of(inputs[0])))
            kind = "weight_copies" if source and source.kind == "weights" else kind
        for tensor in outputs:
            self.add(tensor, kind, op)
        if not func.is_view and op not in NO_KERNEL:
            self.count_kernel(op, inputs, outputs)
        live, moment = self.live(), (self.phase, self.place)
        if live.total() > self.peaks.get(moment, Counter()).total():
            self.peaks[moment] = live
        return result

    def count_kernel(self, op, inputs, outputs):
        module = self.modules[-1]
        if self.phase == "forward":
            self.module_of_node.setdefault(torch.autograd._get_sequence_nr() - 1, module)
        elif node := torch._C._current_autograd_node():
            module = self.module_of_node.get(node._sequence_nr(), "accumulate")
        if self.kind is None:
            moved = sum(map(distinct_bytes, inputs + outputs))
            self.kernels[self.phase, self.place].append((module, op, moved))


def inferring():
    """Whether DTensor is running an op at its whole shape, only to learn the result's shape."""
    return bool(INFERRING)


INFERRING = []
