"""Does the layout divide the GPUs, the batch and the model? If not, what would?"""

from collections.abc import Callable, Iterator
from math import gcd, log

from schedules.mesh import Mesh
from schedules.models.shapes import Model, Profiled, Transformer
from simulator.errors import Problem, ScenarioError, refuse
from simulator.scenario.schema import sections as schema


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def nearest(given: int, works: Callable[[int], bool], reach: int = 4096) -> list[int]:
    """The next value below and the next above that work."""
    below = next(filter(works, range(given - 1, max(0, given - reach), -1)), None)
    above = next(filter(works, range(given + 1, given + reach)), None)
    return [value for value in (below, above) if value]


def either(values: list[int]) -> str:
    return " or ".join(map(str, values))


def resolve_mesh(parallel: schema.Parallel, gpus: int) -> Mesh:
    degrees = {"tp": parallel.tp, "cp": parallel.cp, "pp": parallel.pp}
    replica = parallel.tp * parallel.cp * parallel.pp
    product = f"tp × cp × pp = {' × '.join(map(str, degrees.values()))} = {replica}"
    if gpus % replica:
        options = sorted(
            (abs(log(other / degree)), axis, other)
            for axis, degree in degrees.items()
            for other in divisors(gpus)
            if degree > 1 and gpus % (replica // degree * other) == 0
        )[:3]
        fixes = [f"{axis}: {other}" for _, axis, other in options]
        fixes.append(f"{-(-gpus // replica) * replica} GPUs")
        axis = options[0][1] if options else max(degrees, key=degrees.__getitem__)
        raise refuse(
            f"parallel.{axis}",
            f"{product} does not divide {gpus} GPUs",
            f"use {', or '.join(fixes)}",
        )
    dp = gpus // replica
    if parallel.dp not in (None, dp):
        cause = f"is {parallel.dp}, but {gpus} GPUs over {product} leave {dp}"
        raise refuse("parallel.dp", cause, f"remove it, or use {replica * (parallel.dp or 1)} GPUs")
    order = tuple(parallel.order.split("-"))
    shard_group = parallel.shard_group if parallel.zero else None
    return Mesh(
        parallel.tp,
        parallel.cp,
        dp,
        parallel.pp,
        parallel.ep,
        parallel.expert_tp,
        shard_group,
        order,
    )


def check_layout(
    section: schema.JobSection, model: Model, mesh: Mesh, sequence_parallel: bool
) -> None:
    problems = [*_batch(section.batch, mesh)]
    if mesh.shard_group and mesh.replicas(False) % mesh.shard_group:
        problems.append(
            _indivisible("shard_group", mesh.shard_group, mesh.replicas(False), "replicas")
        )
    if isinstance(model, Profiled):
        fix = "time the layer with it, and leave the key out; or give the model's shape"
        problems += [
            Problem(f"parallel.{axis}", "a profiled layer cannot be split", fix)
            for axis in ("tp", "cp", "ep", "expert_tp")
            if getattr(mesh, axis) > 1
        ]
    else:
        problems += [*_weights(model, mesh), *_sequence(section, model, mesh, sequence_parallel)]
    if problems:
        raise ScenarioError(*{problem.key: problem for problem in reversed(problems)}.values())


def _indivisible(axis: str, degree: int, total: int, what: str, *others: int) -> Problem:
    """Offers the nearest degrees that divide `total`, and the `others` that they must too."""
    options = sorted(sorted(divisors(gcd(total, *others)), key=lambda d: abs(log(d / degree)))[:2])
    return Problem(
        f"parallel.{axis}", f"{degree} does not divide the {total} {what}", f"use {either(options)}"
    )


def _batch(batch: schema.Batch, mesh: Mesh) -> Iterator[Problem]:
    unit = mesh.dp * batch.micro
    if batch.global_ is None:
        yield Problem(
            "batch.global", "is missing", f"give the sequences a step, a multiple of {unit}"
        )
    elif batch.global_ % unit:
        below = batch.global_ // unit * unit
        cause = f"{batch.global_} is not a multiple of dp × micro = {mesh.dp} × {batch.micro}"
        yield Problem(
            "batch.global", cause, f"use {either([n for n in (below, below + unit) if n])}"
        )


def _weights(model: Transformer, mesh: Mesh) -> Iterator[Problem]:
    tp = mesh.tp
    dense = not all(map(model.has_experts, range(model.layers)))
    stage = tp * mesh.cp * mesh.dp
    mlp, shared = model.ffn_hidden * dense, model.shared_experts * model.expert_ffn_hidden
    for total, what in (
        (model.heads, "heads"),
        (model.kv_heads if tp % model.kv_heads and not model.mla else tp, "key-value heads"),
        (mlp, "columns of the MLP"),
        (shared, "columns of the shared experts"),
    ):
        if total % tp:
            yield _indivisible("tp", tp, total, what, tp * mesh.dp, model.heads, mlp, shared)
    if not model.experts:
        for axis in ("ep", "expert_tp"):
            if getattr(mesh, axis) > 1:
                yield Problem(f"parallel.{axis}", "the model has no experts", "remove it")
        return
    ranks, width = stage // gcd(stage, mesh.expert_tp), model.expert_ffn_hidden
    if model.experts % mesh.ep:
        yield _indivisible("ep", mesh.ep, model.experts, "experts", ranks)
    elif width % mesh.expert_tp:
        yield _indivisible("expert_tp", mesh.expert_tp, width, "columns of an expert", stage)
    elif stage % mesh.expert_tp:
        yield _indivisible("expert_tp", mesh.expert_tp, stage, "ranks of a stage", width)
    elif ranks % mesh.ep:
        yield _indivisible("ep", mesh.ep, ranks, "expert ranks of a stage", model.experts)


def _sequence(
    section: schema.JobSection, model: Transformer, mesh: Mesh, sequence_parallel: bool
) -> Iterator[Problem]:
    length, style = section.batch.seq_len, section.parallel.cp_style
    if length is None:
        yield Problem("batch.seq_len", "is missing", "give the tokens a sequence, such as 4096")
        return
    pieces = mesh.cp * (mesh.tp if sequence_parallel else 1)
    if mesh.cp > 1 and style != "ulysses" and pieces % (2 * mesh.cp):
        pieces *= 2  # zig-zag gives each rank two
    if length % pieces:
        below = length // pieces * pieces
        cause = (
            f"{length} does not divide into {pieces} pieces for context and sequence parallelism"
        )
        yield Problem(
            "batch.seq_len", cause, f"use {either([n for n in (below, below + pieces) if n])}"
        )
    local = model.heads // mesh.tp
    if style == "ulysses" and local and local % mesh.cp:
        what = "heads of a rank, which Ulysses splits"
        yield _indivisible("cp", mesh.cp, local, what, mesh.cp * mesh.dp)
