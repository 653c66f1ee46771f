"""Times the script's steps, profiles the last, and ends the process."""

import gc
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from .ending import TRACE, end, scratch
from .overlay import Overlay
from .patches import Function, patch, skipped
from .steps import Steps
from .streams import EventMarks
from .world import groups

WARM_UP_STEPS = 2  # the first makes the optimizer's state, and in the second DDP sorts its buckets


class Measurement:
    """The steps are warm-ups, then timed ones, and one last under the profiler, which slows it."""

    def __init__(self, gpus: int, last: int, overlay: Overlay) -> None:
        self.gpus, self.last, self.warm_up = gpus, last, min(WARM_UP_STEPS, last - 2)
        self.steps = Steps(lambda: setattr(overlay, "sealed", True), self._step_ended)
        self.marks = EventMarks()
        self.times_s: list[float] = []
        self.began_s = 0.0
        self.facts: dict[str, Any] = {}
        self.profiler: Any = None

    def install(self) -> None:
        """Listen to the script, and silence its own profiler, since only one can run."""
        stepped = torch._disable_dynamo(lambda optimizer, *_: self.steps.stepped(optimizer))

        def engine_step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
            original(engine, *args, **kwargs)
            stepped(engine)

        def only_ours(original: Function, profiler: Any, *args: Any, **kwargs: Any) -> Any:
            return original(profiler, *args, **kwargs) if profiler is self.profiler else None

        register_optimizer_step_post_hook(stepped)
        patch("deepspeed.runtime.engine", "DeepSpeedEngine._take_model_step", engine_step)
        patch("torch.autograd", "_engine_run_backward", self.steps.backward)
        for name in ("start", "stop", "step", "export_chrome_trace"):
            patch("torch.profiler.profiler", f"profile.{name}", only_ours)
        patch("torch.profiler.profiler", "profile.export_memory_timeline", skipped)
        no_events = torch.autograd.profiler_util.EventList
        patch("torch.profiler.profiler", "profile.key_averages", lambda *_, **__: no_events())

    def _step_ended(self, number: int) -> None:
        on_gpu = torch.cuda.is_initialized()
        if self.gpus > 1 and not dist.is_initialized():
            end("alone")
        if on_gpu:
            torch.cuda.synchronize()
        self.times_s.append(perf_counter() - self.began_s)
        if number == 1 and self.profiler:  # another optimizer has turned up
            self.profiler.stop()
            self.profiler, self.marks.on = None, False
        if number == 1 and on_gpu:
            torch.cuda.empty_cache()  # the whole model may have been built here, then sharded
        if number == self.warm_up:
            self.times_s.clear()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
        elif number == self.last - 1:
            self._start_profiler(on_gpu)
        elif number == self.last:
            self._finish(on_gpu)
        self.began_s = perf_counter()

    def _start_profiler(self, on_gpu: bool) -> None:
        self.facts = {
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "gpu_times": on_gpu,
            "step_s": median(self.times_s),
            "steps_s": list(self.times_s),
            "peak_allocated_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
            "peak_reserved_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
            "torch": str(torch.__version__),
        }
        kinds = torch.profiler.ProfilerActivity
        self.profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU],
            record_shapes=True,
            schedule=lambda _: torch.profiler.ProfilerAction.RECORD,  # to have a ProfilerStep
            experimental_config=torch._C._profiler._ExperimentalConfig(
                enable_cuda_sync_events=on_gpu
            ),
        )
        self.marks.on = True
        self.profiler.start()

    def _finish(self, on_gpu: bool) -> None:
        if on_gpu:
            self.marks.name_streams()
            torch.cuda.synchronize()
        self.profiler.stop()
        self.profiler.export_chrome_trace(scratch(TRACE))
        end("recorded", **self.facts, parameters=_parameters(), groups=groups())


def _parameters() -> int | None:
    """Count the largest model that is trained, unless its shards hide their whole size."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
    models = (list(each.parameters()) for each in modules if "_parameters" in vars(each))
    trained = [model for model in models if any(weight.requires_grad for weight in model)]
    for weight in (weight for model in trained for weight in model):
        if any(getattr(weight, flag, False) for flag in _HIDDEN_SHARDS):
            return None
    sizes = (sum(getattr(each, "ds_numel", each.numel()) for each in model) for model in trained)
    return max(sizes, default=None)


_HIDDEN_SHARDS = ("tensor_model_parallel", "_is_flat_param", "_fsdp_flattened")  # Megatron, FSDP1
