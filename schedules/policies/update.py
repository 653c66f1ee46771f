"""The optimizer's update: on the GPU, on the GPU in offloaded pieces, or on the CPU."""

from collections import Counter
from collections.abc import Callable
from math import ceil

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise, HostUpdate, Kernel
from schedules.ops import Compute, Memory
from schedules.optimizers.optimizer import Update
from schedules.optimizers.registry import OPTIMIZERS
from schedules.parts import OpSequence, Weight
from schedules.policies import model_state
from schedules.policies.offload import copy

_OFFLOAD_PIECES = 16  # offloaded state passes through the GPU in this many pieces
# For each weight: three passes over its fp32 gradient (the norm, the clip, the update), and 8 bytes
# to write it from the master copy.
_BYTES_BESIDE_STATE = 3 * 4 + 8
_FOREACH_PASSES = 2  # PyTorch's foreach Adam moves twice the bytes of a fused one
_ELEMENTS_A_LAUNCH, _TENSORS_A_LAUNCH = 320 * 65536, 48  # of its multi-tensor kernels


def update(job: Job, weights: Counter[Weight]) -> OpSequence:
    """The ops that update these weights, once their gradients have been reduced."""
    trained = Counter({weight: count for weight, count in weights.items() if weight.trained})

    def total(each: Callable[[Job, Weight], float]) -> float:
        """The sum of a size for each element, over the elements that this rank updates."""
        return sum(
            count * weight.elements * each(job, weight) / job.optimizer_shards(weight.expert)
            for weight, count in trained.items()
        )

    elements, state = total(lambda *_: 1), total(model_state.optimizer_bytes)
    optimizer = OPTIMIZERS[job.optimizer]
    further = optimizer.further_ops(Update(trained, job.optimizer_shards, BYTES[job.reduce_dtype]))
    traffic = elements * _BYTES_BESIDE_STATE + 2 * state
    if elements and model_state.updates_on_cpu(job):
        gradients = elements * BYTES[job.grad_dtype]
        return further + _on_cpu(
            job, gradients, elements * 10 + 2 * state, total(model_state.stored_bytes)
        )
    kernel = Elementwise("optimizer", traffic + model_state.resident(job, weights).gradients)
    if job.sharding.fp32_weights:
        stored = total(model_state.stored_bytes)
        kernel = _without_master(elements, stored, state, trained.total())
    if elements and "optimizer" in job.offload:
        return further + _in_pieces(state, kernel.size_bytes)
    workspace = 0.0
    if not job.fuses("optimizer") and not optimizer.always_fused:
        # It holds the square roots of all second moments at once.
        kernel = kernel._replace(size_bytes=_FOREACH_PASSES * kernel.size_bytes)
        workspace = elements * BYTES[job.moment_dtype]
    if job.gathers_weights and job.master_dtype == "fp32" and BYTES[job.grad_dtype] < 4:
        workspace += 4 * min(elements, job.sharding.fp32_gradient_piece)
    return (*further, (_running(kernel, workspace),))


def _without_master(elements: float, stored: float, state: float, tensors: int) -> Elementwise:
    """PyTorch's: a norm reads the gradients, clipping rewrites them, and Adam reads them again.

    Gradients have the dtype of the weights, which Adam rewrites with its state.
    """
    launches = 3 * ceil(max(elements / _ELEMENTS_A_LAUNCH, tensors / _TENSORS_A_LAUNCH))
    return Elementwise("optimizer", 6 * stored + 2 * state, launches, True, 2 * elements)


def _on_cpu(job: Job, gradient_bytes: float, traffic: float, weight_bytes: float) -> OpSequence:
    """Gradients go down unless they are there already, and the new weights come up if they must."""
    down = () if model_state.offloads_gradients(job) else ((copy("to_host", gradient_bytes),),)
    up = () if "parameters" in job.offload else ((copy("from_host", weight_bytes),),)
    return (*down, (_running(HostUpdate(traffic)),), *up, (_running(Elementwise("optimizer", 0)),))


def _in_pieces(state_bytes: float, traffic: float) -> OpSequence:
    piece = round(state_bytes / _OFFLOAD_PIECES)
    memory = Memory(optimizer=piece)
    fetch, store = copy("from_host", piece, takes=memory), copy("to_host", piece, frees=memory)
    step = _running(Elementwise("optimizer", traffic / _OFFLOAD_PIECES))
    middle = ((store, fetch), (step,)) * (_OFFLOAD_PIECES - 1)
    return (fetch,), (step,), *middle, (store,), (_running(Elementwise("optimizer", 0)),)


def _running(kernel: Kernel, workspace_bytes: float = 0) -> Compute:
    return Compute(
        name="optimizer",
        kernels=(kernel,),
        purpose="optimizer",
        workspace_bytes=round(workspace_bytes),
    )
