"""The form in which a framework says what it can run. What it does not list, it cannot."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from schedules.frameworks.settings import ANY, SETTINGS, listed_items
from schedules.job import Job
from schedules.keys import Flaw
from schedules.pipelines.registry import AUTO
from schedules.stack import Framework

# A rule is the key to change, whether the job breaks it, the cause, and the fix. The cause follows
# the framework's name, as in "cannot split experts that have biases".
Rule = tuple[str, object, str, str]
# Rules take the job and the name of its schedule, which is None for one's own.
Rules = Callable[[Job, str | None], Iterator[Rule]]
Values = Mapping[str, Collection[Any]]  # by scenario key

HOPPER_AND_LATER = ("hopper", "blackwell", "blackwell-ultra")
YES, NO, SOME = (True,), (False,), (ANY,)
EVERYTHING: Values = {key: each.choices or SOME for key, each in SETTINGS.items()}


@dataclass(frozen=True)
class Statement:
    """What one release of a framework can run, beyond the plain values in `SETTINGS`."""

    framework: Framework
    native: Values  # what it has a setting of its own for
    plug_ins: Mapping[str, Values] = field(default_factory=dict)  # what each of them adds
    rules: tuple[Rules, ...] = ()  # which native values it refuses beside which others
    release: str = ""  # is named in warnings, where releases differ in what they have

    def __post_init__(self) -> None:
        for values in (self.native, *self.plug_ins.values()):
            for key, listed in values.items():
                for value in listed:
                    listed_items(key, value)

    @property
    def name(self) -> str:
        return f"{self.framework.title} {self.release}".strip()

    def has(self, key: str, item: Any) -> bool:
        """Whether it has this value natively, in at least some job."""
        return item in self.native.get(key, ()) or item in SETTINGS[key].plain

    def flaws(self, job: Job, schedule: str | None) -> Iterator[Flaw]:
        """Whatever in this job is not native: first the values it lacks, then broken rules."""
        lacking: set[str] = set()
        for key, setting in SETTINGS.items():
            for item in setting.items(setting.value(job, schedule)):
                is_moot = _NEEDS.get(key) in lacking
                if not (self.has(key, item) or is_moot) and setting.matters(job, schedule):
                    lacking.add(key)
                    yield self._lack(key, item)
        for rules in (*self.rules, _common_rules):
            for key, is_broken, cause, fix in rules(job, schedule):
                if is_broken and not lacking & {key, _NEEDS.get(key)}:
                    yield Flaw(key, f"{self.name} {cause}", fix)

    def _lack(self, key: str, item: Any) -> Flaw:
        setting, name = SETTINGS[key], self.name
        what = _WORDS[key].format(item) if key in _WORDS else _shown(item)
        others = [_shown(each) for each in setting.choices or setting.plain if self.has(key, each)]
        fix = f"it has {', '.join(others)}" if len(others) > 1 else "remove it"
        fix = f"use {others[0]}" if len(others) == 1 else fix
        needed = [plug_in for plug_in, adds in self.plug_ins.items() if item in adds.get(key, ())]
        fix += "".join(f"; this needs {plug_in}" for plug_in in needed)
        verb = "cannot run" if key == "parallel.schedule" else "has no"
        is_named = key in _WORDS or (isinstance(item, str) and item != ANY)
        return Flaw(key, f"{name} {verb} {what if is_named else 'such setting'}", fix)


def _common_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """What no real framework can run."""
    if not job.framework.real:
        return
    is_alone = job.mesh.pp == 1 and schedule not in (None, "1f1b", AUTO)
    yield "parallel.schedule", is_alone, f"runs {schedule} only in a pipeline", "remove it"
    name = SETTINGS["training.dispatcher"].value(job, schedule)
    is_absent = name in ("deepep", "hybridep") and job.gpu_architecture not in HOPPER_AND_LATER
    cause = f"has {name} only on NVIDIA's Hopper and later"
    yield "training.dispatcher", is_absent and not job.on_ideal_gpu, cause, "use all-to-all"


def _shown(item: Any) -> str:
    return "this" if item == ANY else str(item).lower()


# A key is not worth a warning of its own where the framework lacks the one that it refines.
_NEEDS = {
    **dict.fromkeys(("parallel.schedule", "training.overlap.pp"), "parallel.pp"),
    **dict.fromkeys(("training.dispatcher", "training.overlap.ep"), "parallel.ep"),
    **dict.fromkeys(("parallel.cp_style", "training.overlap.cp"), "parallel.cp"),
    "parallel.sequence_parallel": "parallel.tp",
    "training.recompute_modules": "training.recompute",
    "training.fp8_scaling": "training.precision",
    "training.lora.base": "training.lora",
    "training.sync.dtype": "training.sync",
}
_WORDS = {
    "parallel.tp": "tensor parallelism",
    "parallel.cp": "context parallelism",
    "parallel.pp": "pipeline parallelism",
    "parallel.ep": "expert parallelism",
    "parallel.expert_tp": "tensor parallelism within an expert",
    "parallel.sequence_parallel": "sequence parallelism",
    "parallel.zero": "ZeRO-{}",
    "parallel.shard_group": "sharding within groups of replicas",
    "parallel.cp_style": "{} attention",
    "parallel.order": "order but tp-cp-dp-pp",
    "training.overlap.tp": "overlap of tensor parallelism's transfers",
    "training.overlap.ep": "paired passes that hide all-to-alls",
    "training.lora": "LoRA",
    "training.sync": "DiLoCo",
    "training.sync.dtype": "synchronisation in {}",
    "training.compile": "torch.compile",
    "training.loss": "{} loss",
    "training.dispatcher": "{} dispatcher",
    "training.recompute": "{} recomputation",
    "training.recompute_modules": "recomputation of {} alone",
    "training.offload": "offload of {}",
    "training.fusions": "fused kernel for {}",
    "training.cuda_graphs": "CUDA graph of the {}",
    "training.fp8_scaling": "{} scaling",
}
