"""A training job with every choice made: what the programs are built from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from schedules.documents import Documents
from schedules.keys import values_of
from schedules.layers.context import Context
from schedules.mesh import Mesh
from schedules.models.model import Model
from schedules.post_training_keys import PostTraining
from schedules.stack import FUSED, TEXTBOOK, Framework, Sharding
from schedules.training import Sync, Training


@dataclass(frozen=True, kw_only=True)
class Job(Training):
    """The `training` keys, with the model, the batch and the layout. See docs/scenario.md."""

    model: Model
    mesh: Mesh
    micro: int  # sequences a microbatch
    microbatches: int
    seq_len: int
    data: Documents | None = None  # without it, each sequence is one document
    generated: Documents | None = None  # in its place: one step's prompts with their responses
    packing: str = "packed"
    framework: Framework = TEXTBOOK
    zero: int = 0
    bucket_bytes: float | None = None
    prefetch: int = 1
    sequence_parallel: bool = False
    cp_style: str = "ring"
    overlap: frozenset[str] = frozenset()  # axes, and "steps"
    mtp_stage: int | None = None  # that holds multi-token prediction, if it is not the last
    sites: int = 1  # that its GPUs are at
    seed: int = 0
    on_ideal_gpu: bool = True
    gpu_architecture: str = ""  # some libraries run only on some
    gpu_bytes: float = inf  # the memory of one GPU, of which a generator takes a share
    post_training: PostTraining | None = None
    scalar_head: bool = False  # its head gives each token a value, as a critic's does

    @property
    def context(self) -> Context:
        """What its sublayers see, for a microbatch in which each sequence is one full document."""
        framework = self.framework
        return Context(
            model=self.model,
            hidden=self.model.hidden,
            micro=self.micro,
            seq_len=self.seq_len,
            mesh=self.mesh,
            sequence_parallel=self.sequence_parallel,
            cp_style=self.cp_style,
            overlap=self.overlap,
            training=self,
            autocasts=self.autocasts,
            under_autocast=self.autocasts
            or (framework.layers.autocasts and self.sharding.autocast and self.element_bytes < 4),
            sees_fp32_weights=self.fp32_weights and not self.gathers_weights,
            gathers_quantized=self.fp8_gather and self.zero > 0,
            gathers_modules=self.gathers_weights and self.sharding.gathers_modules,
            adds_gradients=not framework.sharding.frees_gradients,
            style=framework.layers,
            scalar_head=self.scalar_head,
            real=framework.real,
            is_compiled=self.is_compiled,
            fusions=frozenset(filter(self.fuses, (*FUSED, "experts"))),
            cuda_graphs=frozenset() if self.on_ideal_gpu else self.cuda_graphs,
        )

    @property
    def sharding(self) -> Sharding:
        """How its data parallelism behaves."""
        return self.framework.sharding

    @property
    def diloco(self) -> Sync | None:
        """How its sites synchronise, unless they sum their gradients in every step."""
        return self.sync if self.mesh.islands > 1 else None

    @property
    def overlaps_steps(self) -> bool:
        """Whether stages begin a step apart. Its time is then a period, with no fill or drain."""
        return "steps" in self.overlap and self.mesh.pp > 1

    @property
    def global_batch(self) -> int:
        """The sequences of one step, over all data-parallel replicas."""
        return self.micro * self.microbatches * self.mesh.dp

    @property
    def gathers_weights(self) -> bool:
        """Whether weights are stored in shards and gathered layer by layer."""
        return self.zero >= self.sharding.fsdp_from_stage

    @property
    def fp32_weights(self) -> bool:
        """Whether the trained weights are stored in fp32, as their own master copy."""
        return self.sharding.fp32_weights and self.master_dtype == "fp32"

    @property
    def fp32_frozen(self) -> bool:
        """Whether the frozen weights that are not quantized are stored in fp32 too."""
        base = self.lora.base if self.lora else ""
        is_loaded_so = base == "nf4" and self.framework.layers.loads == "fp32"
        return self.fp32_weights and (base == "fp32" or is_loaded_so)

    @property
    def autocasts(self) -> bool:
        """Whether the residual stream is in fp32, and each GEMM casts its operands to 16 bits."""
        is_mixed = self.fp32_weights and self.activation_dtype != "fp32"
        is_mixed &= not self.lora or self.fp32_frozen
        return is_mixed and self.sharding.autocast and not self.gathers_weights

    @property
    def is_compiled(self) -> bool:
        """Whether a compiler fuses the layers' element-wise kernels, and drops unused work."""
        style = self.framework.layers
        compiles = style.compiled or (self.compile and not style.fuses_all)
        return compiles and self.model.has_shape

    def of_model(self, model: Model) -> "Job":
        """Another model on the same GPUs. A dense one leaves out the axes of experts."""
        mesh = self.mesh if model.uses("experts") else replace(self.mesh, ep=1, expert_tp=1)
        return replace(self, model=model, mesh=mesh, mtp_stage=None)

    def optimizer_shards(self, expert: bool) -> int:
        """Among how many ranks a weight's update and optimizer state are divided."""
        return self.mesh.shards(expert) if self.zero else 1

    def fuses(self, kernel: str) -> bool:
        """Whether this kind of element-wise work, such as `norm`, runs as one kernel."""
        if kernel == "optimizer":
            return kernel in self.fusions or self.sharding.fused_optimizer
        if kernel == "experts":  # Transformer Engine has that kernel only for Blackwell
            is_there = self.on_ideal_gpu or self.gpu_architecture.startswith("blackwell")
            return is_there and kernel in self.fusions
        style = self.framework.layers
        comes_along = "norm" in self.fusions and kernel in style.with_fused_norm
        return self.is_compiled or comes_along or kernel in self.fusions or kernel in style.fusions


def training_values(
    given: Mapping[str, Any], framework: Framework, mesh: Mesh, zero: int, gpu_attention: str
) -> dict[str, Any]:
    """The fields of `Training`. The defaults of keys that are not `given` depend on the rest."""
    known = {"framework": framework, "mesh": mesh, "zero": zero, "gpu_attention": gpu_attention}
    return values_of(Training, given, known | {"given": given})


def textbook_job(model: Model, seq_len: int) -> Job:
    """One sequence on one GPU with default settings, from which to count weights and FLOPs."""
    training = training_values({}, TEXTBOOK, Mesh(), 0, "flash3")
    return Job(model=model, mesh=Mesh(), micro=1, microbatches=1, seq_len=seq_len, **training)
