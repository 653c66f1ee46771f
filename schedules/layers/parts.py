"""What a layer is made of."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from schedules.kernels import Elementwise, Kernel
from schedules.ops import MAIN, Compute, Op, Transfer

# The ops of a beat start together, each on its stream, and the next beat waits for all of them.
ConcurrentOps = tuple[Op, ...]
OpSequence = tuple[ConcurrentOps, ...]


class Tensor(NamedTuple):
    """A weight, as one rank holds it before ZeRO."""

    elements: int
    expert: bool = False
    on_every_tp_rank: bool = False


@dataclass(frozen=True)
class Part:
    """A norm, a projection, an exchange: anything with a forward and a backward."""

    forward: OpSequence = ()
    input_grad: OpSequence = ()
    weight_grad: OpSequence = ()
    whole_backward: OpSequence | None = None  # where running both together allows more overlap
    saved_bytes: float = 0  # kept from the forward until the input gradient
    deferred_bytes: float = 0  # kept from the input gradient until a separate weight gradient
    tensors: tuple[Tensor, ...] = ()

    @property
    def backward(self) -> OpSequence:
        return self.whole_backward or self.input_grad + self.weight_grad


@dataclass(frozen=True, eq=False)
class Layer:
    name: str  # layer, embedding or head
    parts: tuple[Part, ...]
    input_bytes: int  # what recomputation keeps
    output_bytes: int  # what goes to the next stage
    paired_scale: float = 1.0  # a profile's time in a pair, over its time alone

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors]

    @property
    def saved_bytes(self) -> int:
        return sum(round(part.saved_bytes) for part in self.parts)

    def elements(self, expert: bool) -> int:
        return sum(tensor.elements for tensor in self.tensors if tensor.expert == expert)


def run(name: str, *kernels: Kernel, workspace_bytes: float = 0) -> OpSequence:
    """Kernels on the main stream."""
    return ((Compute(name=name, kernels=kernels, workspace_bytes=round(workspace_bytes)),),)


def elementwise(name: str, forward_bytes: float, backward_bytes: float, saved: float = 0) -> Part:
    backward = run(name, Elementwise(backward_bytes)) if backward_bytes else ()
    return Part(run(name, Elementwise(forward_bytes)), backward, saved_bytes=saved)


def collective(kind: str, size_bytes: float, role: str, axis: str, members: int) -> OpSequence:
    """A blocking collective, or nothing in a group of one."""
    if members == 1:
        return ()
    name = kind.replace("_", "-")
    return ((Transfer(name=name, kind=kind, size_bytes=size_bytes, role=role, axis=axis),),)


def beside(transfers: OpSequence, computing: OpSequence) -> OpSequence:
    """Run transfers on streams of their own while the main stream computes."""
    moved = tuple(
        replace(op, stream=op.axis) if isinstance(op, Transfer) and op.stream == MAIN else op
        for beat in transfers
        for op in beat
    )
    return (moved + tuple(op for beat in computing for op in beat),)


def redone(part: Part) -> Part:
    """The part with its forward run again before its backward."""
    again = as_recompute(part.forward)
    return replace(part, input_grad=again + part.input_grad, whole_backward=again + part.backward)


def as_recompute(beats: OpSequence) -> OpSequence:
    return tuple(
        tuple(replace(op, purpose="recompute") if isinstance(op, Compute) else op for op in beat)
        for beat in beats
    )
