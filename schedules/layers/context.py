"""What a sublayer sees while it builds the ops of one microbatch on one rank."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from schedules.layers.backbone import Dimensions
from schedules.mesh import Mesh
from schedules.stack import Layers
from schedules.training import Training


class ExpertLoad(NamedTuple):
    """How one layer's tokens spread over the expert ranks. Loads are multiples of the mean."""

    own: float = 1.0  # on the rank whose ops are being built
    hot_rank: int = 0
    hot: float = 1.0  # on that rank
    # The rest multiply those, and come from the spread of the experts' loads.
    busiest: float = 1.0  # in the mean microbatch, on the rank that all wait for
    saved: float = 1.0  # in what a rank has saved at a run's worst moment
    kept: float = 1.0  # likewise, in what its checkpointed layers keep


Loads = tuple[tuple[int, ExpertLoad], ...]  # with their layers' numbers


class Microbatch(NamedTuple):
    """The shape that a pass is built for. Microbatches of equal shape share their ops."""

    sequences: int
    seq_len: int
    # Their lengths, in the order in which they fill the sequences; if empty, each sequence is one.
    documents: tuple[int, ...] = ()
    expert_loads: Loads = ()  # of the layers in which they are uneven
    cp_rank: int | None = None  # whose part of the documents it is; None for the mean rank's
    is_mean: bool = False  # it has a whole step's documents, whose mean attention it takes

    @property
    def plain(self) -> "Microbatch":
        """Its tokens alone, which is all that most sublayers depend on."""
        return Microbatch(self.sequences, self.seq_len)


@dataclass(frozen=True, kw_only=True)
class Context:
    """A sublayer's view of a job, without the step's batch, its schedule or its ZeRO stage."""

    model: Dimensions
    hidden: int  # the width of the input, which is the model's unless a sublayer narrows it
    scalar_head: bool  # the head has one output, and no softmax
    # Tokens and mask, as in `Microbatch`
    micro: int
    seq_len: int
    documents: tuple[int, ...] = ()
    cp_rank: int | None = None
    # Mesh
    mesh: Mesh
    sequence_parallel: bool
    cp_style: str
    overlap: frozenset[str]
    # Precision
    training: Training  # the scenario's `training` keys
    autocasts: bool  # the residual stream is in fp32, and each GEMM casts its operands
    under_autocast: bool  # LayerNorm and powers run in fp32, whatever the stream's dtype
    sees_fp32_weights: bool  # trained weights reach their modules in fp32, not gathered in 16 bits
    gathers_quantized: bool  # weights arrive quantized, and need no cast
    gathers_modules: bool  # the host gathers each module's weights as it is called
    adds_gradients: bool  # a weight's gradient is added to a buffer, and not written anew
    # Kernels
    style: Layers
    real: bool  # kernels have workspace and bookkeeping, which the closed forms leave out
    is_compiled: bool
    fusions: frozenset[str]  # the element-wise work that runs as single kernels
    cuda_graphs: frozenset[str]  # the scopes that are captured

    def for_microbatch(self, shape: Microbatch) -> Self:
        """The same context, with this microbatch's tokens and mask."""
        return replace(
            self,
            micro=shape.sequences,
            seq_len=shape.seq_len,
            documents=shape.documents,
            cp_rank=shape.cp_rank,
        )

    def with_keys(self, **changes: Any) -> Self:
        """The same context, for a layer that departs from some `training` keys."""
        return replace(self, training=replace(self.training, **changes))

    @property
    def is_eager(self) -> bool:
        """Whether the model is plain PyTorch code, with a kernel for each of its operations."""
        return not (self.style.fuses_all or self.is_compiled)

    @property
    def has_fp32_experts(self) -> bool:
        """Whether routed experts run in their weights' fp32. Autocast skips the grouped GEMM."""
        return self.autocasts and self.style.stacks_experts

    @property
    def element_bytes(self) -> int:
        return self.training.element_bytes

    @property
    def tokens(self) -> int:
        """The microbatch's tokens on one context-parallel rank."""
        return self.micro * self.seq_len // self.mesh.cp

    def bytes_of(self, width: int) -> int:
        """The size of an activation of this width for each of those tokens."""
        return self.tokens * width * self.element_bytes

    @property
    def own_tokens(self) -> int:
        """Its tokens outside the tensor-parallel regions, where sequence parallelism cuts them."""
        return self.tokens // self.mesh.tp if self.sequence_parallel else self.tokens

    @property
    def hidden_bytes(self) -> int:
        """The size of a sublayer's input, for the rank's own tokens."""
        return self.own_tokens * self.hidden * self.element_bytes
