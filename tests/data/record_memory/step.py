"""Runs two training steps of a job, and reports the second."""

import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from tracker import GEMMS, INFERRING, Tracker, tensors_in

MIDDLE = "layer 1"  # of three, so that it is like any further layer


def watch_layers(tracker, layers, head):
    """Tells the tracker when a layer's or the head's forward or backward starts."""

    def watch(module, place, before):
        def on_forward(_, args, kwargs):
            if tracker.phase != "forward":
                return
            tracker.enter("forward", place)
            x = tensors_in(args, kwargs)[0]
            if x.requires_grad:
                x.register_hook(lambda _: tracker.enter("backward", before))

        module.register_forward_pre_hook(on_forward, with_kwargs=True, prepend=True)

    places = ["embedding", *(f"layer {i}" for i in range(len(layers))), "norm", "loss"]
    for module, place, before in zip([*layers, *head], places[1:], places):
        watch(module, place, before)


def watch_modules(tracker, layer):
    """Names each op after the module that runs it."""

    def leave(*_):
        tracker.modules.pop()

    for name, module in layer.named_modules():
        name = name.replace("_checkpoint_wrapped_module", "").strip(".") or "residual"
        module.register_forward_pre_hook(lambda *_, name=name: tracker.modules.append(name))
        module.register_forward_hook(leave, always_call=True)


@contextmanager
def inferring_shapes():
    INFERRING.append(True)
    try:
        yield
    finally:
        INFERRING.pop()


def inside(owner, method, context):
    plain = getattr(owner, method)

    def wrapped(*args, **kwargs):
        with context():
            return plain(*args, **kwargs)

    return patch.object(owner, method, wrapped)


def faking(contexts, gpus, make_mesh):
    """Enters the contexts in which tensors and other ranks are fake. Gives a tracker and a mesh."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    tracker = Tracker(fake_mode)
    dist.init_process_group("fake", rank=0, world_size=gpus, store=FakeStore())
    contexts.callback(dist.destroy_process_group)
    mesh = make_mesh()
    contexts.enter_context(fake_mode)
    for method in "unshard", "wait_for_unshard", "post_backward":
        contexts.enter_context(inside(FSDPParamGroup, method, lambda: tracker.making("fsdp")))
    contexts.enter_context(inside(DeviceMesh, "__init__", unset_fake_temporarily))
    method = "_propagate_tensor_meta_non_cached"
    contexts.enter_context(inside(ShardingPropagator, method, inferring_shapes))
    return tracker, mesh


def measure(job, stack, optimizer, explain):
    """The job's figures. `stack` is the module that builds and runs the job's framework."""
    compiled = job["training"].get("compile", False)
    with ExitStack() as contexts:
        tracker, mesh = faking(contexts, job["cluster"]["gpus"], lambda: stack.mesh_of(job))
        model, layers, head, forward = stack.build(job, mesh)
        watch_layers(tracker, layers, head)
        if not compiled:
            watch_modules(tracker, layers[1])
        weights = list(model.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        adam = torch.optim.AdamW(trained, **{optimizer: True})
        for weight in trained:
            weight.register_post_accumulate_grad_hook(
                lambda w: tracker.label([w.grad], "gradients")
            )
        tracker.label(weights, "weights")
        tokens = torch.zeros(job["batch"]["micro"], job["batch"]["seq_len"], dtype=torch.long)
        contexts.enter_context(stack.step_context(job))
        contexts.enter_context(tracker)
        for _ in range(2):
            tracker.start_step()
            loss = forward(tokens)
            layer, after_loss = tracker.live(MIDDLE), tracker.live("loss")
            saved = [(e.place, e.origin, n) for e, n in tracker.sizes() if e.kind == "activations"]
            tracker.enter("backward", "loss")
            loss.backward()
            del loss
            tracker.enter("optimizer", "step")
            with tracker.making("temporaries"):
                adam.step()
            tracker.label(tensors_in(list(adam.state.values())), "moments")
            adam.zero_grad()
    if explain:
        print_details(tracker, saved, job)
    figures = {
        "layer_saved_bytes": layer["activations"],
        "layer_weight_copy_bytes": layer["weight_copies"],
        "loss_saved_bytes": after_loss["activations"],
    }
    # A compiled graph runs here op by op, so it has temporaries that fusion would remove.
    return figures if compiled else figures | peaks(tracker)


def peaks(tracker):
    def working(phase, place):
        return tracker.peaks[phase, place].total()

    before_head = tracker.at_start["forward", "loss"]
    moment = max(tracker.peaks, key=lambda moment: working(*moment))
    return {
        "layer_backward_extra_bytes": working("backward", MIDDLE)
        - tracker.at_start["backward", MIDDLE],
        "loss_forward_peak_bytes": working("forward", "loss") - before_head,
        "loss_backward_peak_bytes": working("backward", "loss") - before_head,
        "peak_bytes": working(*moment),
        "peak_at": " ".join(moment),
        "peak_parts": dict(tracker.peaks[moment]),
    }


def print_details(tracker, saved, job):
    """Lists saved tensors, and each module's kernels, in bytes a token."""
    tokens = job["batch"]["micro"] * job["batch"]["seq_len"]
    for place in MIDDLE, "loss":
        for at, origin, size in saved:
            if at == place and size >= tokens:
                print(f"  saved {place}: {origin} {size / tokens:g}", file=sys.stderr)
        for phase in "forward", "backward":
            ops, moved = defaultdict(list), Counter()
            for module, op, size in tracker.kernels[phase, place]:
                if op not in GEMMS and "attention" not in op:
                    ops[module].append(op)
                    moved[module] += size / tokens
            for module, names in ops.items():
                line = f"{len(names)} kernels, {moved[module]:.0f}: {' '.join(names)}"
                print(f"  {phase} {place}: {module} {line}", file=sys.stderr)
    for moment, parts in tracker.peaks.items():
        sizes = {kind: round(size / 2**20) for kind, size in parts.items()}
        print(f"  peak MiB {moment}: {parts.total() / 2**20:.0f} {sizes}", file=sys.stderr)
