"""Does the layout divide the GPUs, the batch and the model? If not, what would?"""

from collections.abc import Callable, Iterator
from math import gcd, log

from schedules.job import Job
from schedules.layers.experts import Experts
from schedules.mesh import Mesh
from simulator.errors import Problem, ScenarioError, refuse
from simulator.scenario.schema import sections as schema


def divisors(number: int) -> list[int]:
    """All the divisors of a number, in order."""
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def nearest(given: int, works: Callable[[int], bool], reach: int = 4096) -> list[int]:
    """The next value below and the next above that work."""
    below = next(filter(works, range(given - 1, max(0, given - reach), -1)), None)
    above = next(filter(works, range(given + 1, given + reach)), None)
    return [value for value in (below, above) if value]


def either(values: list[int]) -> str:
    """Numbers joined by "or", for a fix."""
    return " or ".join(map(str, values))


def resolve_mesh(parallel: schema.Parallel, gpus: int, shard_group: int | None) -> Mesh:
    """The rank mesh of a layout. Data parallelism takes the GPUs that the other axes leave."""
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


def check_layout(section: schema.JobSection, job: Job) -> None:
    """Refuses a job whose degrees do not divide its batch or its model, and offers some that do."""
    mesh = job.mesh
    problems = [*_batch(section.batch, mesh)]
    if mesh.shard_group and mesh.replicas(False) % mesh.shard_group:
        problems.append(
            _indivisible("shard_group", mesh.shard_group, mesh.replicas(False), "replicas")
        )
    problems += _axes(job)
    if job.model.has_shape:
        problems += [*_divisions(job), *_sequence(section, job)]
        problems += [
            Problem(*flaw) for each in job.model.used for flaw in each.refusals(job.context)
        ]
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


def _axes(job: Job) -> Iterator[Problem]:
    """Every sublayer must allow tp and cp. Only experts use ep and expert_tp."""
    model = job.model
    for axis in ("tp", "cp", "ep", "expert_tp"):
        if getattr(job.mesh, axis) == 1:
            continue
        key, unable = f"parallel.{axis}", [each for each in model.used if axis not in each.axes]
        if not model.has_shape:
            fix = "time the layer with it, and leave the key out; or give the model's shape"
            yield Problem(key, "a profiled layer cannot be split", fix)
        elif axis in ("tp", "cp") and unable:
            yield Problem(key, f"{unable[0].name} sublayers cannot run under {axis}", "remove it")
        elif axis not in ("tp", "cp") and not model.keys["experts"]:
            yield Problem(key, "the model has no experts", "remove it")


def _divisions(job: Job) -> Iterator[Problem]:
    mesh = job.mesh
    sublayers = list(job.model.used)
    if max(mesh.ep, mesh.expert_tp) > 1 and not job.model.uses("experts"):  # all layers are dense
        sublayers.append(job.model.sizes_of(Experts))
    divisions = [division for each in sublayers for division in each.divisions(job.context)]
    for axis, total, what in divisions:
        if total % (degree := getattr(mesh, axis)):
            others = [each.total for each in divisions if each.axis == axis]
            # These two axes take their ranks from data parallelism.
            others += [degree * mesh.dp] if axis in ("tp", "cp") else []
            yield _indivisible(axis, degree, total, what, *others)


def _sequence(section: schema.JobSection, job: Job) -> Iterator[Problem]:
    mesh, length, style = job.mesh, section.batch.seq_len, job.cp_style
    if length is None:
        yield Problem("batch.seq_len", "is missing", "give the tokens a sequence, such as 4096")
        return
    if section.post_training and section.post_training.responses:
        return  # it is only a cap, and each microbatch is padded as far as it must be
    pieces = mesh.cp * (mesh.tp if job.sequence_parallel else 1)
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
