"""The Megatron-LM flags that divide a job among its GPUs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.pipelines import splits
from simulator.exporters.megatron.model import Flag, hybrid_pattern, is_hybrid
from simulator.scenario.resolve.setup import Setup

_CP_STYLES = {"ring": "p2p", "all-gather": "all_gather", "ulysses": "a2a"}
_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}


def uses_fsdp(job: Job, refused: Collection[str]) -> bool:
    """Whether the launch has Megatron-FSDP. `refused` holds the keys that Megatron cannot run."""
    return job.zero in _STRATEGIES and "parallel.zero" not in refused


def layout_flags(setup: Setup, refused: Collection[str]) -> Iterator[Flag]:
    """The degrees of parallelism, the pipeline, the sharding and what overlaps."""
    job, mesh = setup.job, setup.job.mesh
    yield "tensor-model-parallel-size", mesh.tp
    if job.sequence_parallel or "parallel.sequence_parallel" in refused:
        yield ("sequence-parallel",)
        if "tp" in job.overlap:
            yield ("tp-comm-overlap",)
    if mesh.cp > 1:
        yield "context-parallel-size", mesh.cp
        yield "cp-comm-type", _CP_STYLES[job.cp_style]
    if job.model.uses("experts"):
        yield "expert-model-parallel-size", mesh.ep
        yield (
            "expert-tensor-parallel-size",
            1 if "parallel.expert_tp" in refused else mesh.expert_tp,
        )
    yield from _pipeline(setup, refused)
    if mesh.order.index("pp") < mesh.order.index("dp") and "parallel.order" not in refused:
        yield ("use-tp-pp-dp-mapping",)
        if mesh.cp > 1 and not job.model.uses("experts"):  # it lays out their ranks all the same
            yield "expert-tensor-parallel-size", mesh.tp * mesh.cp
    yield from _data_parallel(job, refused)


def _stages(setup: Setup) -> Sequence[int]:
    """The layers of each stage, under the nearest schedule that Megatron has."""
    job, split, pp = setup.job, setup.pipeline.split, setup.job.mesh.pp
    interleaves = setup.pipeline.name == "interleaved" or job.microbatches % pp == 0
    if len(split) == pp or (pp > 1 and len(split) % pp == 0 and interleaves):
        return split
    return splits.even(job.model.layers, pp)


def _pipeline(setup: Setup, refused: Collection[str]) -> Iterator[Flag]:
    job, split, pp = setup.job, _stages(setup), setup.job.mesh.pp
    chunks = len(split) // pp
    mtp_stage = len(split) - 1
    if job.mtp_stage is not None and split is setup.pipeline.split:
        mtp_stage = mtp_stage if "parallel.mtp_stage" in refused else job.mtp_stage
    yield "pipeline-model-parallel-size", pp
    if is_hybrid(job.model):
        yield "hybrid-layer-pattern", hybrid_pattern(job.model, split)
    elif len(set(split)) > 1:
        yield "pipeline-model-parallel-layout", _layout(split, job.model.mtp_layers, mtp_stage)
    elif chunks > 1:
        yield "num-virtual-stages-per-pipeline-rank", chunks
    if chunks > 1:
        group = setup.section.parallel.microbatch_group
        if group and setup.pipeline.name == "interleaved":
            yield "microbatch-group-size-per-virtual-pipeline-stage", group
        if "pp" not in job.overlap and pp > 2:
            yield ("no-overlap-p2p-communication",)
    pairs = "ep" in job.overlap and job.mesh.ep > 1 and (pp == 1 or chunks > 1)
    if pairs and "training.overlap.ep" not in refused:
        yield ("overlap-moe-expert-parallel-comm",)


def _layout(split: Sequence[int], mtp_layers: int, mtp_stage: int) -> str:
    """Spell each stage's embedding, layers, MTP modules and loss, as in `Et*3|(t*2|)*29tmL`."""
    stages = [f"t*{size}" if size > 1 else "t" * size for size in split]
    stages[0] = "E" + stages[0]
    stages[mtp_stage] += "m" * mtp_layers
    runs = [(stage, len(list(run))) for stage, run in groupby(stages[:-1])]
    before = "".join(f"({stage}|)*{n}" if n > 2 else f"{stage}|" * n for stage, n in runs)
    return f"{before}{stages[-1]}L"


def _data_parallel(job: Job, refused: Collection[str]) -> Iterator[Flag]:
    if job.zero:
        yield ("use-distributed-optimizer",)
        copies = job.mesh.replicas(False) // job.mesh.shards(False)
        if copies > 1 and "parallel.shard_group" not in refused:
            yield "num-distributed-optimizer-instances", copies
    if uses_fsdp(job, refused):
        yield ("use-megatron-fsdp",)
        yield "data-parallel-sharding-strategy", _STRATEGIES[job.zero]
        yield "ckpt-format", "fsdp_dtensor"
    if "dp" in job.overlap:
        yield ("overlap-grad-reduce",)
        if job.zero and (job.gathers_weights or "weights" in job.overlap):
            yield ("overlap-param-gather",)
        if job.bucket_bytes:
            yield "ddp-bucket-size", max(1, round(job.bucket_bytes / BYTES[job.grad_dtype]))
