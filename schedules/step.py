"""Which phases a job's step has, and the programs that run them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from schedules.build import modes
from schedules.build.laid_out import Layout
from schedules.build.workload import Model, Phase, workload_of
from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.ops import Workload
from schedules.pipelines.actions import Orders


def _phases_of(job: Job, layout: Layout) -> list[Phase]:
    if post := job.post_training:
        from schedules.post_training.online import online_phases
        from schedules.post_training.supervised import supervised_phases

        return online_phases(job, layout) if post.generation else supervised_phases(job, layout)
    model = layout.of(job)
    return [Phase(model, modes.train), Phase(model, modes.update)]


def build_workload(
    job: Job,
    orders: Orders,
    split: Sequence[int],
    steps: int = 1,
    data: Sequence[Sequence[Microbatch]] | None = None,
    drawn: Sequence[int] = (0,),
    first_sync: int | None = None,
    first_only: bool = False,
) -> Workload:
    """A job's programs for this many steps, which take the `drawn` steps' data in turn.

    Under DiLoCo the first fragment leaves after step `first_sync`; with None, all are inner steps.
    `lay_out` describes the other arguments.
    """
    layouts = (Layout(orders, split, data, step, first_only) for step in drawn)
    first, *others = (_phases_of(job, layout) for layout in layouts)

    @cache
    def with_weights_of(model: Model, own: Model) -> Model:
        return replace(model, weights_of=own.weights_of or own)

    phases = [phase._replace(every=len(drawn)) for phase in first]
    phases += [
        phase._replace(model=with_weights_of(phase.model, own.model), every=len(drawn), first=n)
        for n, later in enumerate(others, 1)
        for phase, own in zip(later, first)
    ]
    if (sync := job.diloco) and first_sync is not None:
        model, finish = first[0].model, first_sync + sync.delay
        phases += [
            Phase(model, partial(modes.start_sync, sync), sync.interval, first_sync),
            Phase(model, partial(modes.finish_sync, sync), sync.interval, finish),
        ]
    return workload_of(phases, steps)
