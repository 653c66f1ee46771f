"""What a sublayer is made of: parts, each with its ops, weights and saved tensors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from schedules.kernels import Elementwise, ElementwiseKind, Kernel
from schedules.ops import MAIN, Compute, Op, Transfer

ConcurrentOps = tuple[Op, ...]  # they start together, each on its own stream
OpSequence = tuple[ConcurrentOps, ...]  # each item waits for all the ops of the one before it


class Weight(NamedTuple):
    """A parameter, as one rank holds it after tensor and expert parallelism, and before ZeRO."""

    name: str
    shape: tuple[int, ...]
    expert: bool = False  # it is replicated among the expert replicas, not the dense ones
    on_every_tp_rank: bool = False
    trained: bool = True  # a frozen weight has no gradient and no optimizer state
    dtype: str | None = None  # as it is stored, where that is not the job's
    gemm_dtype: str = ""  # for a matrix of a layer: the precision that its GEMMs run in

    @property
    def elements(self) -> int:
        return prod(self.shape)


class Saved(NamedTuple):
    """A tensor that the forward keeps for the backward."""

    name: str
    size_bytes: float
    made_by: str = ""  # a module: if that is recomputed, the tensor need not be kept


class Cache(NamedTuple):
    """What a part keeps of each sequence in generation. Decoding reads it, and runs no forward."""

    token_bytes: int = 0
    token_flops: int = 0  # for a new token to attend to one cached token
    window: int = 0  # the last tokens that it keeps, if not all
    chosen: int = 0  # the most of those that a new token reads, if not all
    is_own: bool = True  # if not, it reads what an earlier layer keeps
    state_bytes: int = 0  # of a recurrent state, which each token reads and writes


@dataclass(frozen=True)
class Part:
    """A norm, a projection, an all-to-all: anything with a forward and a backward."""

    forward: OpSequence = ()
    input_grad: OpSequence = ()
    weight_grad: OpSequence = ()
    whole_backward: OpSequence | None = None  # where running both together allows more overlap
    saved: tuple[Saved, ...] = ()  # kept from the forward until the input gradient
    deferred_bytes: float = 0  # kept from the input gradient until a separate weight gradient
    weights: tuple[Weight, ...] = ()
    module: str = ""  # the name by which `training.recompute_modules` picks it
    kept: tuple[Saved, ...] = ()  # outputs that even a checkpointed layer keeps
    rerun: OpSequence | None = None  # what such a layer runs again, if that is not all the forward
    cache: Cache | None = None

    @property
    def backward(self) -> OpSequence:
        return self.whole_backward or self.input_grad + self.weight_grad

    @property
    def recomputed(self) -> OpSequence:
        return self.forward if self.rerun is None else self.rerun

    @property
    def kept_bytes(self) -> int:
        return round(sum([tensor.size_bytes for tensor in self.kept]))

    @property
    def saved_bytes(self) -> int:
        return round(sum([tensor.size_bytes for tensor in self.saved]))


@dataclass(frozen=True, eq=False)
class Layer:
    """The parts of a layer's sublayers, for one shape of microbatch on one rank."""

    parts: tuple[Part, ...]
    input_bytes: int  # what recomputation keeps
    output_bytes: int  # what goes to the next stage
    paired_scale: float = 1.0  # a profile's time in a pair, over its time alone
    is_end: bool = False  # the embedding or the head, which are neither recomputed nor offloaded
    halves: tuple["Layer", ...] = ()  # its parts again, in two runs that other layers have too

    @cached_property
    def weights(self) -> list[Weight]:
        return [weight for part in self.parts for weight in part.weights]

    @cached_property
    def saved_bytes(self) -> int:
        return sum(part.saved_bytes for part in self.parts)

    @cached_property
    def kept_bytes(self) -> int:
        return sum(part.kept_bytes for part in self.parts)

    def elements(self, expert: bool) -> int:
        """How many of the experts' weights it holds, or how many of the others."""
        return sum(weight.elements for weight in self.weights if weight.expert == expert)


EMBEDDING = -1  # its layer number; the head's follows the last layer's
Stage = Sequence[tuple[int, Layer]]  # layers, each with its number in the model


class LayerPass(NamedTuple):
    """One layer's share of a pipeline action, such as its forward."""

    phase: str  # F, B, I or W, or R for a recomputed forward
    number: int  # of the layer in the model
    layer: Layer
    saves: bool = True  # a forward keeps what the backward needs
    checkpoint: bool = False  # a forward keeps the layer's input; a backward lets it go
    keeps: bool = True  # a forward that does not save still keeps the outputs in `Part.kept`


def weights_of(layers: Iterable[Layer]) -> Counter[Weight]:
    """How many of each weight these layers have."""
    weights = Counter[Weight]()
    for layer, count in Counter(layers).items():
        for weight in layer.weights:
            weights[weight] += count
    return weights


def kernels_of(sequence: OpSequence) -> list[Kernel]:
    """All the kernels that these ops run."""
    return [k for ops in sequence for op in ops if isinstance(op, Compute) for k in op.kernels]


def with_weights(part: Part, **changes: Any) -> Part:
    """The part with these fields changed in each of its weights."""
    return replace(part, weights=tuple(weight._replace(**changes) for weight in part.weights))


def with_ops(part: Part, change: Callable[[Op], Op]) -> Part:
    """The part with a change made to each of its ops."""

    def changed(sequence: OpSequence) -> OpSequence:
        return tuple(tuple(map(change, ops)) for ops in sequence)

    return replace(
        part,
        forward=changed(part.forward),
        input_grad=changed(part.input_grad),
        weight_grad=changed(part.weight_grad),
        whole_backward=part.whole_backward and changed(part.whole_backward),
        rerun=part.rerun and changed(part.rerun),
    )


def run(name: str, *kernels: Kernel, workspace_bytes: float = 0) -> OpSequence:
    """One op that runs these kernels on the main stream, or nothing if there are none."""
    if not kernels:
        return ()
    return ((Compute(name=name, kernels=kernels, workspace_bytes=round(workspace_bytes)),),)


def elementwise(
    name: str, kind: ElementwiseKind, forward_bytes: float, backward_bytes: float, *saved: Saved
) -> Part:
    """A part that is bound by memory, given the bytes that it reads and writes in each pass."""
    backward = run(name, Elementwise(kind, backward_bytes)) if backward_bytes else ()
    return Part(run(name, Elementwise(kind, forward_bytes)), backward, saved=saved)


def collective(kind: str, size_bytes: float, role: str, axis: str, members: int) -> OpSequence:
    """A blocking collective, or nothing in a group of one."""
    if members == 1:
        return ()
    name = kind.replace("_", "-")
    return ((Transfer(name=name, kind=kind, size_bytes=size_bytes, role=role, axis=axis),),)


def overlapped(transfers: OpSequence, computing: OpSequence) -> OpSequence:
    """Runs transfers on streams of their own while the main stream computes."""
    moved = tuple(
        op.but(stream=op.axis) if isinstance(op, Transfer) and op.stream == MAIN else op
        for ops in transfers
        for op in ops
    )
    return (moved + tuple(op for ops in computing for op in ops),)
