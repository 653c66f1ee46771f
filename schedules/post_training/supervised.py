"""DPO and distillation, whose losses compare the policy with a model that only runs forward."""

from functools import cache, partial

from schedules.build import modes
from schedules.build.laid_out import LaidOut, Layout, Share
from schedules.build.layers import ModelLayers
from schedules.build.passes import in_flight_bytes
from schedules.build.workload import Phase
from schedules.job import Job
from schedules.kernels import Elementwise, Kernel
from schedules.layers import ends
from schedules.layers.context import Microbatch
from schedules.layers.loss import LOSSES
from schedules.models.model import Model
from schedules.ops import Compute, InstructionList, Memory, Op
from schedules.parts import kernels_of
from schedules.policies.model_state import has_passing_gradients
from schedules.policies.rank_schedule import AsyncOp
from schedules.post_training.scorers import frozen_job, reference_phase, teacher_phase


def supervised_phases(job: Job, layout: Layout) -> list[Phase]:
    """The forwards of the reference or the teacher, if there is one, and then the update."""
    post = job.post_training
    assert post
    policy = layout.of(job)
    scoring = [teacher_phase(job, layout)] if post.teacher else []
    scoring += [reference_phase(job, layout, policy)] if post.reference else []
    return [*scoring, *update_phases(job, policy)]


def update_phases(job: Job, policy: LaidOut[Share]) -> list[Phase]:
    """The policy's passes and its optimizer step, beside what the other model has in flight."""
    post = job.post_training
    assert post
    train: modes.Mode = modes.train
    if post.teacher or post.reference:
        train = partial(_train_beside, _Scorer(job, post.teacher or job.model))
    return [Phase(policy, mode, name="update") for mode in (train, modes.update)]


class _Scorer:
    """What a forward-only model adds to a microbatch of the policy's, by its shape."""

    def __init__(self, policy: Job, model: Model) -> None:
        self.job = job = frozen_job(policy, model)
        self._layers = ModelLayers(job)
        *layers, (_, head) = self._layers.stage(range(model.layers), False, True)
        is_apart = not (policy.lora and model is policy.model)
        # TRL does not freeze it, so autocast caches its casts. Where those of a checkpointed policy
        # count as resident, these take their place.
        has_room = policy.recompute == "full" and not has_passing_gradients(policy)
        cached = sum(layer.elements(False) for _, layer in layers) * job.autocasts * is_apart
        self._cast_bytes = 0 if has_room else cached * job.element_bytes
        # With no backward to follow, FSDP never frees the head that it gathered.
        stays = job.gathers_weights and job.sharding.keeps_root_gathered and job.mesh.pp == 1
        stays &= is_apart and job.mesh.shards(False) > 1
        self.resident = Memory(buffers=head.elements(False) * job.element_bytes * stays)
        self.forward = cache(self._forward)
        self.logits = cache(self._logits)

    def _forward(self, shape: Microbatch) -> Op:
        """Its memory alone, since its time is that of its own phase."""
        layers = self._layers.stage(range(self.job.model.layers), False, True, shape)
        most = max(max(in_flight_bytes(x), default=0) for x in {layer for _, layer in layers})
        return Compute(name="memory", workspace_bytes=most + self._cast_bytes)

    def _logits(self, shape: Microbatch) -> tuple[Op, Op]:
        """Two ops: the loss reads a teacher's logits and holds them, and its backward ends that."""
        ctx = self.job.context.for_microbatch(shape)
        loss, count = LOSSES[self.job.loss](ctx), ctx.tokens * ends.table(ctx).shape[0]
        held = Memory(activations=round((loss.saved or loss.forward_workspace) * count))
        reading: list[Kernel] = [Elementwise("loss", 2 * ctx.element_bytes * count, loss.chunks)]
        if loss.reruns_head:
            reading += kernels_of(ends.head(ctx, True).parts[1].forward)
        return Compute(name="head", kernels=tuple(reading), takes=held), Op(name="free", frees=held)


def _train_beside(scorer: _Scorer, out: InstructionList, share: Share) -> modes.Work:
    """TRL runs the other model between a microbatch's forward and its backward.

    Its activations then lie on top of the policy's. A pipeline has run all its forwards before.
    """
    schedule, job = share.schedule, share.schedule.job
    assert job.post_training
    beside, head = [], job.model.layers + job.model.mtp_layers
    for position, action in schedule.actions("FBI"):
        shape, slots = share.shapes[action.microbatch].plain, [*schedule.slots(position, action)]
        is_forward = action.kind == "F"
        slot, layer_pass = slots[-1 if is_forward else 0]
        if is_forward and job.mesh.pp == 1:
            beside.append(AsyncOp(scorer.forward(shape), slot))
        if job.post_training.teacher and job.model.has_shape and layer_pass.number == head:
            beside.append(AsyncOp(scorer.logits(shape)[not is_forward], slot))
    work = modes.train(out, share, beside)
    return work._replace(resident=work.resident.plus(scorer.resident))
