"""Ops for `simulator.replay`, to write a rank's program by hand.

An op waits for the op before it on its stream, and for those in `after`. Everything is on the
`compute` stream unless told otherwise, so a transfer blocks until it is given another.

>>> import simulator
>>> from simulator.ops import collective, compute
>>> backward = compute("10ms")
>>> program = [backward, collective("all_reduce", "1GB", stream="dp", after=backward)]
>>> program.append(compute("10ms"))
>>> cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "100GB/s"}
>>> simulator.replay([program, program], cluster).summary()["step_time_s"]
0.02
"""

from collections.abc import Iterable
from dataclasses import dataclass

from schedules.ops import AXES, MAIN
from simulator import units
from simulator.errors import refuse
from simulator.scenario.schema.fields import argument, choose

__all__ = ["Op", "collective", "compute", "recv", "send"]

Quantity = float | str


@dataclass(frozen=True, eq=False)
class Op:
    """What the functions of this module return. Its fields are not part of the interface."""

    kind: str
    name: str
    amount: float  # seconds or bytes
    ranks: tuple[int, ...] | None  # the group, or the peer
    stream: str
    axis: str
    after: tuple["Op", ...]


After = Op | Iterable[Op]
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce")


def compute(time: Quantity, *, name: str = "compute", after: After = ()) -> Op:
    """Keep the GPU busy for a time, in seconds or as in `"5ms"`.

    >>> program = [compute("5ms"), compute(0.01, name="backward")]
    """
    return _op("compute", name, argument("time", units.seconds, time), (), MAIN, "dp", after)


def send(
    size: Quantity,
    to: int,
    *,
    stream: str = MAIN,
    after: After = (),
    name: str = "send",
    axis: str = "pp",
) -> Op:
    """Send bytes to a rank. The n-th send between two ranks meets the n-th receive.

    >>> forward = compute("5ms")
    >>> program = [forward, send("1GB", to=1, stream="pp", after=forward)]
    """
    return _op("send", name, argument("size", units.message_bytes, size), [to], stream, axis, after)


def recv(source: int, *, stream: str = MAIN, after: After = (), name: str = "receive") -> Op:
    """Receive what a rank sends.

    >>> program = [recv(0), compute("5ms")]
    """
    return _op("recv", name, 0, [source], stream, "pp", after)


def collective(
    kind: str,
    size: Quantity,
    ranks: Iterable[int] | None = None,
    *,
    stream: str = MAIN,
    after: After = (),
    name: str | None = None,
    axis: str = "dp",
) -> Op:
    """A collective among `ranks`, by default all. `size` is the whole buffer.

    `axis` is where the breakdown counts it.

    >>> program = [collective("all_gather", "1GB", ranks=range(8), axis="tp")]
    """
    kind = argument("kind", lambda value: choose(value, KINDS), kind)
    size_bytes = argument("size", units.message_bytes, size)
    return _op(kind, name or kind.replace("_", "-"), size_bytes, ranks, stream, axis, after)


def _op(
    kind: str,
    name: str,
    amount: float,
    ranks: Iterable[int] | None,
    stream: str,
    axis: str,
    after: After,
) -> Op:
    needs = tuple(after) if isinstance(after, Iterable) else (after,)
    if not all(isinstance(need, Op) for need in needs):
        raise refuse(
            "after", "should hold ops", "pass what compute, send, recv or collective returned"
        )
    if not 0 <= amount <= 1e15:
        raise refuse(name, f"{amount:g} is out of range", "use a time or size of 0 or more")
    members = (
        None if ranks is None else argument("ranks", lambda r: tuple(map(units.whole, r)), ranks)
    )
    axis = argument("axis", lambda value: choose(value, AXES), axis)
    return Op(kind, str(name), amount, members, str(stream), axis, needs)
