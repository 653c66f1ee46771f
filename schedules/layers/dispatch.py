"""The all-to-alls that send tokens to their experts and bring the results back."""

from schedules.job import Job
from schedules.layers.parts import OpSequence, Part
from schedules.ops import Exchange, Transfer

FP8_SCALED_BYTES = 1 + 4 / 128  # an fp32 scale for every 128 elements


def all_to_alls(job: Job, copies: int, exchange: Exchange) -> tuple[Part, Part]:
    """The dispatch and the combine of a rank that sends this many copies of tokens."""
    if job.mesh.ep == 1:
        return Part(), Part()
    elements = copies * job.model.hidden
    size = elements * job.element_bytes
    inward_size = elements * FP8_SCALED_BYTES if job.precision == "fp8" else size

    def inward(name: str) -> OpSequence:
        return _all_to_all(name, inward_size, exchange)

    def outward(name: str) -> OpSequence:
        return _all_to_all(name, size, exchange._replace(reverse=True))

    return (
        Part(_host_sync(job) + inward("dispatch"), outward("dispatch gradient")),
        Part(outward("combine"), inward("combine gradient")),
    )


def _all_to_all(name: str, size_bytes: float, exchange: Exchange) -> OpSequence:
    op = Transfer(
        name=name, kind="all_to_all", size_bytes=size_bytes, role="ep", axis="ep", exchange=exchange
    )
    return ((op,),)


def _host_sync(job: Job) -> OpSequence:
    """The host reads the token counts before it can launch a dispatch, and the GPU idles."""
    if not job.dispatch_sync_s:
        return ()
    op = Transfer(
        name="host sync",
        kind="all_gather",
        size_bytes=0,
        role="self",
        axis="ep",
        delay_s=job.dispatch_sync_s,
    )
    return ((op,),)
