"""The models that score a policy's sequences: a reference, a teacher and PPO's critic."""

from collections.abc import Sequence
from dataclasses import replace

from schedules.build import modes
from schedules.build.laid_out import LaidOut, Layout, Share
from schedules.build.workload import Phase
from schedules.job import Job
from schedules.models.model import Model
from schedules.ops import InstructionList
from schedules.policies.offload import copy
from schedules.training import Lora


def frozen_job(job: Job, model: Model) -> Job:
    """A model that only runs forward, on the job's mesh and with its software.

    As in TRL, it is sharded wherever the trained weights are, and is otherwise replicated.
    """
    layers = job.framework.layers
    # The Trainer keeps a model as it was loaded. FSDP upcasts only the weights that it trains.
    is_upcast = layers.loads == "16 bits" and (job.gathers_weights or job.lora)
    base = "fp32" if job.fp32_weights and layers.autocasts and not is_upcast else "bf16"
    if job.lora and model is job.model:
        base = job.lora.base
    return replace(
        job.of_model(replace(model, mtp_layers=0)),
        lora=Lora(targets=frozenset(), base=base),  # which freezes every weight
        recompute="none",
        offload=job.offload & {"parameters"},
        optimizer_in_backward=False,
    )


def critic_job(job: Job) -> Job:
    """PPO's critic is trained as the policy is, and has one output for each token."""
    model = replace(job.model, tied_embeddings=False, mtp_layers=0)
    return replace(job.of_model(model), scalar_head=True)


def reference_phase(job: Job, layout: Layout, policy: LaidOut[Share]) -> Phase:
    """The reference's forwards. Under LoRA it is the `policy` without its adapters."""
    model = layout.of(frozen_job(job, job.model))
    shared = replace(model, weights_of=policy) if job.lora else model
    return Phase(shared, modes.forward_only, name="reference")


def reference_rounds(job: Job, layout: Layout, policy: LaidOut[Share], times: int) -> list[Phase]:
    """RL's reference waits on the host, and takes the place of the policy's weights for its turn.

    NeMo-RL does just that, and verl's offloading holds as little. TRL keeps both on the GPU.
    """
    phase = reference_phase(job, layout, policy)
    if job.lora or job.on_ideal_gpu or not job.framework.takes_turns:
        return [phase] * times
    exchange = phase._replace(mode=_exchange)
    in_place = phase._replace(model=replace(phase.model, weights_of=policy))
    return [exchange, *[in_place] * times, exchange]


def _exchange(out: InstructionList, share: Share) -> modes.Work:
    """One model's weights leave for pinned memory, and the other's come from there."""
    size_bytes = sum(modes.forward_only(out, share).resident)
    copies = tuple((copy(kind, size_bytes),) for kind in ("to_host", "from_host"))
    return modes.in_turn(out, copies)._replace(host_bytes=size_bytes)


def teacher_phase(job: Job, layout: Layout) -> Phase:
    """The teacher's forwards. Its layers are divided evenly among the student's stages."""
    assert job.post_training and job.post_training.teacher
    teacher = job.post_training.teacher
    layout = layout._replace(split=split_for(teacher, layout.split))
    return Phase(layout.of(frozen_job(job, teacher)), modes.forward_only, name="teacher")


def split_for(model: Model, split: Sequence[int]) -> Sequence[int]:
    """The policy's split, or an even one over its stages if this model has other layers."""
    layers, stages = model.layers, len(split)
    if layers == sum(split):
        return split
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]
