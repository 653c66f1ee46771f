"""CUDA graphs: the kernels of a captured scope are replayed with one launch."""

from schedules.layers.context import Context
from schedules.parts import Part, with_ops


def captured(ctx: Context, scope: str, parts: list[Part]) -> list[Part]:
    """The parts, marked as captured if `training.cuda_graphs` names their scope."""
    if scope not in ctx.cuda_graphs:
        return parts
    return [with_ops(part, lambda op: op.but(captured=True)) for part in parts]
