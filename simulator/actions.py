"""The notation for writing a pipeline schedule of your own.

A schedule is a function of (ranks, microbatches, chunks) that gives each rank's actions in order.
PyTorch's spelling, such as `"0F3"`, works too.

>>> import simulator
>>> from simulator.actions import B, F
>>> def last_in_first_out(ranks, microbatches, chunks):
...     batches = range(microbatches)
...     return [[F(r, i) for i in batches] + [B(r, i) for i in batches[::-1]] for r in range(ranks)]
>>> result = simulator.run("classroom-gpipe", {"parallel.schedule": last_in_first_out})
>>> result.summary()["step_time_s"]
0.033
"""

from schedules.pipelines.actions import Action, Pair

__all__ = ["B", "F", "I", "W", "pair"]


def F(stage: int, microbatch: int) -> Action:
    """The forward pass of a pipeline stage on a microbatch.

    >>> print(F(0, 3))
    0F3
    """
    return Action("F", stage, microbatch)


def B(stage: int, microbatch: int) -> Action:
    """The whole backward pass of a pipeline stage on a microbatch.

    >>> print(B(0, 3))
    0B3
    """
    return Action("B", stage, microbatch)


def I(stage: int, microbatch: int) -> Action:  # noqa: E743 - the papers' letter
    """The half of a backward that gives the input's gradient.

    >>> print(I(0, 3))
    0I3
    """
    return Action("I", stage, microbatch)


def W(stage: int, microbatch: int) -> Action:
    """The half of a backward that gives the weights' gradient.

    >>> print(W(0, 3))
    0W3
    """
    return Action("W", stage, microbatch)


def pair(forward: Action, backward: Action) -> Pair:
    """A forward and a backward that run together, each overlapping the other's all-to-alls.

    >>> print(pair(F(0, 3), B(3, 1)))
    (0F3;3B1)OVERLAP_F_B
    """
    return Pair(forward, backward)
