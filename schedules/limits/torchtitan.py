"""What torchtitan 0.4.0 cannot run: its validation refuses it, or it has no setting for it."""

from collections.abc import Iterator

from schedules.job import Job
from schedules.limits.rule import Rule
from schedules.mesh import Mesh

# Its default policy saves the outputs of GEMMs and attention, and computes the rest again.
DEFAULT_REMAT = frozenset({"norm", "activation"})


def rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """The rules of the layout, of experts, and of the rest."""
    yield from _of_layout(job)
    yield from _of_experts(job, schedule)
    yield from _of_rest(job)


def _of_layout(job: Job) -> Iterator[Rule]:
    mesh, model = job.mesh, job.model
    yield "parallel.zero", job.zero == 1, "has no ZeRO-1", "use 2 or 3"
    key = "parallel.shard_group" if job.zero else "parallel.zero"
    cause = "always shards the weights among context-parallel ranks"
    yield key, _shards(job) % mesh.cp, cause, "use zero 2 or 3, over a multiple of cp"
    is_ring = mesh.cp > 1 and job.cp_style == "ring"
    yield "parallel.cp_style", is_ring, "has no ring attention", "use all-gather or ulysses"
    used, usual = ([a for a in m.order if getattr(mesh, a) > 1] for m in (mesh, Mesh()))
    yield "parallel.order", used != usual, "has only the order tp-cp-dp-pp", "remove it"
    is_tied = mesh.pp > 1 and model.tied_embeddings
    yield "parallel.pp", is_tied, "cannot pipeline a model with tied embeddings", "use pp 1"
    has_mtp = mesh.pp > 1 and model.mtp_layers
    yield "parallel.pp", has_mtp, "cannot pipeline multi-token prediction", "use pp 1"
    if model.uses("attention"):
        keys, is_ulysses = model.keys, mesh.cp > 1 and job.cp_style == "ulysses"
        heads = keys.get("kv_heads") or keys["heads"]
        cause = f"does not repeat the {heads} key-value heads"
        yield "parallel.tp", heads % mesh.tp, cause, "use a tp that divides them"
        is_split = is_ulysses and heads % (mesh.tp * mesh.cp)
        yield "parallel.cp_style", is_split, cause, "use all-gather, or a lower tp × cp"
        has_sinks = is_ulysses and keys.get("attention_sinks")
        yield "parallel.cp_style", has_sinks, "has no Ulysses for attention sinks", "use all-gather"


def _of_experts(job: Job, schedule: str | None) -> Iterator[Rule]:
    if not job.model.uses("experts"):
        return
    mesh = job.mesh
    yield "parallel.expert_tp", mesh.expert_tp > 1, "does not split an expert", "use 1"
    yield "parallel.ep", mesh.ep < mesh.tp, "needs ep to be at least tp", "raise ep, or lower tp"
    if mesh.ep == 1:
        return
    region = _shards(job) * mesh.tp
    cause = f"takes ep from the ranks that share one copy of the weights, here {region}"
    yield "parallel.ep", region % mesh.ep, cause, "use zero 2 or 3, over more ranks"
    gathers = job.dispatcher == "all-gather"
    yield "training.dispatcher", gathers, "has no all-gather dispatcher", "use all-to-all"
    pairs = (
        mesh.pp > 1 and "ep" in job.overlap and schedule in ("1f1b", "interleaved", "dualpipe-v")
    )
    yield "training.overlap.ep", pairs, "hides no all-to-alls in paired passes", "set it to false"


def _of_rest(job: Job) -> Iterator[Rule]:
    is_other = job.recompute == "selective" and job.recompute_modules != DEFAULT_REMAT
    cause, fix = "selects only the norms and activations", "list those in recompute_modules"
    yield "training.recompute", is_other, cause, fix
    is_alone = job.mesh.tp > 1 and "tp" in job.overlap and not job.sequence_parallel
    cause = "overlaps tp only with sequence parallelism"
    yield "training.overlap.tp", is_alone, cause, "turn that on"


def _shards(job: Job) -> int:
    return job.mesh.shards(False) if job.zero else 1
