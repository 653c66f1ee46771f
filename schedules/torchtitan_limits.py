"""What torchtitan 0.4.0 cannot run: its validation refuses it, or it has no setting for it."""

from collections.abc import Iterator

from schedules.job import Job
from schedules.keys import Flaw
from schedules.mesh import Mesh

# Its default policy saves the outputs of GEMMs and attention, and computes the rest again.
DEFAULT_REMAT = frozenset({"norm", "activation"})
_NAME = "torchtitan 0.4"


def beyond_torchtitan(job: Job, schedule: str | None) -> Iterator[Flaw]:
    """Warnings for what the current release cannot run. None is one's own schedule."""
    for is_so, key, cause, fix in (*_of_layout(job), *_of_experts(job, schedule), *_of_rest(job)):
        if is_so:
            yield Flaw(key, f"{_NAME} {cause}", fix)


_Rule = tuple[object, str, str, str]


def _of_layout(job: Job) -> Iterator[_Rule]:
    mesh, model = job.mesh, job.model
    yield job.zero == 1, "parallel.zero", "has no ZeRO-1", "use 2 or 3"
    key = "parallel.shard_group" if job.zero else "parallel.zero"
    cause = "always shards the weights among context-parallel ranks"
    yield _shards(job) % mesh.cp, key, cause, "use zero 2 or 3, over a multiple of cp"
    is_ring = mesh.cp > 1 and job.cp_style == "ring"
    yield is_ring, "parallel.cp_style", "has no ring attention", "use all-gather or ulysses"
    used, usual = ([a for a in m.order if getattr(mesh, a) > 1] for m in (mesh, Mesh()))
    yield used != usual, "parallel.order", "has only the order tp-cp-dp-pp", "remove it"
    is_tied = mesh.pp > 1 and model.tied_embeddings
    yield is_tied, "parallel.pp", "cannot pipeline a model with tied embeddings", "use pp 1"
    has_mtp = mesh.pp > 1 and model.mtp_layers
    yield has_mtp, "parallel.pp", "cannot pipeline multi-token prediction", "use pp 1"
    if model.uses("attention"):
        keys, is_ulysses = model.keys, mesh.cp > 1 and job.cp_style == "ulysses"
        heads = keys.get("kv_heads") or keys["heads"]
        cause = f"does not repeat the {heads} key-value heads"
        yield heads % mesh.tp, "parallel.tp", cause, "use a tp that divides them"
        is_split = is_ulysses and heads % (mesh.tp * mesh.cp)
        yield is_split, "parallel.cp_style", cause, "use all-gather, or a lower tp × cp"
        has_sinks = is_ulysses and keys.get("attention_sinks")
        yield has_sinks, "parallel.cp_style", "has no Ulysses for attention sinks", "use all-gather"


def _of_experts(job: Job, schedule: str | None) -> Iterator[_Rule]:
    if not job.model.uses("experts"):
        return
    mesh = job.mesh
    yield mesh.expert_tp > 1, "parallel.expert_tp", "does not split an expert", "use 1"
    yield mesh.ep < mesh.tp, "parallel.ep", "needs ep to be at least tp", "raise ep, or lower tp"
    if mesh.ep == 1:
        return
    region = _shards(job) * mesh.tp
    cause = f"takes ep from the {region} ranks that share one copy of the weights"
    yield region % mesh.ep, "parallel.ep", cause, "use zero 2 or 3, over more ranks"
    gathers = job.dispatcher == "all-gather"
    yield gathers, "training.dispatcher", "has no all-gather dispatcher", "use all-to-all"
    pairs = (
        mesh.pp > 1 and "ep" in job.overlap and schedule in ("1f1b", "interleaved", "dualpipe-v")
    )
    yield pairs, "training.overlap.ep", "hides no all-to-alls in paired passes", "set it to false"


def _of_rest(job: Job) -> Iterator[_Rule]:
    is_other = job.recompute == "selective" and job.recompute_modules != DEFAULT_REMAT
    cause, fix = "selects only the norms and activations", "list those in recompute_modules"
    yield is_other, "training.recompute", cause, fix
    is_alone = job.mesh.tp > 1 and "tp" in job.overlap and not job.sequence_parallel
    cause = "overlaps tp only with sequence parallelism"
    yield is_alone, "training.overlap.tp", cause, "turn that on"


def _shards(job: Job) -> int:
    return job.mesh.shards(False) if job.zero else 1
