"""The scenario keys in which frameworks differ, and the values of them that a job uses."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from schedules import conditions as when
from schedules.job import Job
from schedules.keys import Condition, Declared, declared_keys
from schedules.mesh import ISLAND_ORDER, Mesh
from schedules.pipelines.registry import AUTO, SCHEDULES
from schedules.training import Lora, Sync, Training

ANY = "any"  # stands for every number, order or table but the key's plain one
# Every framework can be told these, or they do not describe the launch.
FREE_KEYS = (
    "post_training",
    *("model", "cluster", "placement", "batch", "parallel.dp", "parallel.layer_split"),
    *("parallel.virtual_stages", "parallel.microbatch_group", "parallel.memory_limit"),
    *("training.loss_chunks", "training.dispatch_sync", "training.lora.rank"),
    *("training.lora.targets", "training.framework", "training.sharding"),
    *("training.sync.every", "training.sync.fragments", "training.sync.delay"),
)
_FLAG = (False, True)
Matters = Callable[[Job, str | None], object]
_REPLICATED = Condition(lambda job: job.model.has_weights and job.mesh.replicas(False) > 1, "")


class Setting(NamedTuple):
    """One key. Its functions take a job and the name of the job's schedule."""

    value: Callable[[Job, str | None], Any]  # a frozenset if the key is a list
    plain: Collection[Any]  # the values that every framework has
    choices: Collection[Any] = ()  # all of its values; if empty, the others count as `ANY`
    matters: Matters = lambda job, schedule: True

    def items(self, value: Any) -> Iterable[Any]:
        """The value, or the items of a list, in the form in which a framework lists them."""
        if isinstance(value, frozenset | list | tuple) and self.choices:
            return sorted(value)
        if value is None or value in tuple(self.plain):
            return ()
        return (value if self.choices else ANY,)


def _where(*conditions: Condition) -> Matters:
    return lambda job, _: all(each.holds(job) for each in conditions)


def _degree(axis: str) -> Setting:
    return Setting(lambda job, _: getattr(job.mesh, axis), (1,))


def _overlap(axis: str, usual: bool, matters: Matters) -> Setting:
    return Setting(lambda job, _: axis in job.overlap, (usual,), _FLAG, matters)


def _training(declared: Declared, *plain: Any) -> Setting:
    field, key = declared.field, declared.key
    return Setting(
        lambda job, _: getattr(job, field),
        plain or [key.default] * (not callable(key.default) and declared.type != frozenset[str]),
        _FLAG if declared.type is bool else tuple(key.choices),
        _where(*key.applies),
    )


def _order(job: Job, schedule: str | None) -> str | None:
    """The job's order, if it differs from the usual one in the axes that the job uses."""
    mesh = job.mesh
    usual = Mesh.order if mesh.islands == 1 else ISLAND_ORDER  # each island is a launch of its own
    return "-".join(mesh.order) if mesh.used(mesh.order) != mesh.used(usual) else None


def _dispatcher(job: Job, schedule: str | None) -> str | None:
    return job.dispatcher if job.mesh.ep > 1 and job.model.uses("experts") else None


def _may_pair(job: Job, schedule: str | None) -> bool:
    """Under other schedules `overlap.ep` is on by default, and these alone act on it."""
    pairs_anyway = schedule in ("dualpipe", "dualpipe-v")
    return schedule in ("1f1b", "interleaved") or (pairs_anyway and job.mesh.ep > 1)


_TRAINING = declared_keys(Training)
# Where these are not just the key's default.
_PLAIN = {
    "precision": ("bf16", "fp32"),
    "master_dtype": ("fp32",),
    "grad_dtype": ("bf16", "fp16", "fp32"),
    "reduce_dtype": ("bf16", "fp16", "fp32"),
    "moment_dtype": ("fp32",),
    "attention": ("flash2", "flash3"),
    "loss": ("plain",),
    "recompute": ("none", "full"),
}
SETTINGS: Mapping[str, Setting] = {
    **{f"parallel.{axis}": _degree(axis) for axis in ("tp", "cp", "pp", "ep", "expert_tp")},
    "parallel.schedule": Setting(lambda _, name: name, (), (*SCHEDULES, AUTO), _where(when.PP)),
    "parallel.zero": Setting(lambda job, _: job.zero, (0,), range(4)),
    "parallel.shard_group": Setting(
        lambda job, _: job.mesh.shard_group,
        (),
        matters=lambda job, _: job.zero and job.mesh.shards(False) < job.mesh.replicas(False),
    ),
    "parallel.bucket_size": Setting(
        lambda job, _: job.bucket_bytes, (), matters=_where(_REPLICATED, when.BUCKETS)
    ),
    "parallel.prefetch": Setting(
        lambda job, _: job.prefetch, (1,), matters=_where(_REPLICATED, when.SHARDED_WEIGHTS)
    ),
    "parallel.sequence_parallel": Setting(lambda job, _: job.sequence_parallel, (False,), _FLAG),
    "parallel.cp_style": Setting(
        lambda job, _: job.cp_style, (), ("ring", "all-gather", "ulysses"), _where(when.CP)
    ),
    "parallel.order": Setting(_order, ("-".join(Mesh.order),)),
    "parallel.mtp_stage": Setting(lambda job, _: job.mtp_stage, ()),
    "training.overlap.dp": _overlap("dp", True, _where(_REPLICATED)),
    "training.overlap.weights": _overlap(
        "weights", True, _where(_REPLICATED, when.GATHERS_BUCKETS)
    ),
    "training.overlap.tp": _overlap("tp", False, _where(when.SEQUENCE_PARALLEL)),
    "training.overlap.cp": _overlap("cp", True, _where(when.RING)),
    "training.overlap.pp": _overlap("pp", True, _where(when.PP)),
    "training.overlap.ep": _overlap("ep", False, _may_pair),
    "training.overlap.steps": _overlap(  # which is a part of zb-h2
        "steps", False, lambda job, schedule: job.mesh.pp > 1 and schedule != "zb-h2"
    ),
    **{
        f"training.{name}": _training(declared, *_PLAIN.get(name, ()))
        for name, declared in _TRAINING.items()
        if f"training.{name}" not in FREE_KEYS
    },
    "training.sync": Setting(lambda job, _: job.diloco, ()),
    "training.sync.dtype": Setting(
        lambda job, _: job.diloco and job.diloco.dtype,
        ("fp32",),
        tuple(declared_keys(Sync)["dtype"].key.choices),
    ),
    "training.lora.base": Setting(
        lambda job, _: job.lora and job.lora.base,
        ("bf16",),
        tuple(declared_keys(Lora)["base"].key.choices),
    ),
    "training.dispatcher": Setting(
        _dispatcher, ("all-to-all",), tuple(_TRAINING["dispatcher"].key.choices)
    ),
}


def listed_items(key: str, value: Any) -> list[Any]:
    """The items of a value that only some frameworks have. A misspelt key or value raises."""
    if key not in SETTINGS:
        if f"{key}.".startswith(tuple(f"{free}." for free in FREE_KEYS)):
            return []
        raise KeyError(f"{key} is not a key that frameworks differ in")
    setting = SETTINGS[key]
    items = list(setting.items(value))
    if unknown := [each for each in items if each not in (setting.choices or (ANY,))]:
        raise ValueError(f"{key} has no value {unknown[0]!r}")
    return items
