"""Ops for `simulator.replay`, to write a rank's program by hand or change a job's.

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

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from schedules.ops import AXES, MAIN, NOTHING, Memory, Transfer
from schedules.pipelines.actions import ScheduleItem
from simulator import units
from simulator.cost.model import CostModel
from simulator.errors import refuse, suggest
from simulator.scenario.schema.fields import argument, choose
from topologies.network import Ints

__all__ = ["Op", "collective", "compute", "recv", "send"]

Quantity = float | str
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce")
STEP_END, WARMUP_END = "step_end", "warmup_end"
_MOST = 1e15  # seconds or bytes


@dataclass(frozen=True, eq=False)
class Groups:
    """A role in a job, such as its tensor groups. Each rank meets the others of its own group."""

    name: str
    rows: Ints  # the ranks of each group; for a send, the sender and the receiver
    costs: CostModel  # the job's, which says how late the members of a group arrive

    @cached_property
    def places(self) -> tuple[dict[int, int], dict[int, int]]:
        """Each rank's row: wherever it stands, with senders first; and where it stands last."""
        columns = [{rank: n for n, rank in enumerate(each)} for each in self.rows.T.tolist()]
        return {rank: n for each in columns[::-1] for rank, n in each.items()}, columns[-1]

    def of(self, rank: int, receives: bool = False) -> list[int]:
        """The group of this rank. A pair is the one in which it sends, unless it `receives`."""
        row = self.places[receives].get(rank)
        return [] if row is None else list(self.rows[row].tolist())

    def __repr__(self) -> str:
        return f"<groups {self.name!r}: {len(self.rows):,} of {self.rows.shape[1]:,} ranks>"


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One compute, transfer or mark. docs/api.md lists the fields that are public."""

    kind: str
    name: str
    time_s: float = 0.0
    size_bytes: float = 0.0
    ranks: tuple[int, ...] | Groups | None = None  # the group, or the peer
    stream: str = MAIN
    axis: str | None = None
    after: tuple["Op", ...] = ()
    takes: Memory = NOTHING
    frees: Memory = NOTHING
    launch_s: float | None = None  # the host's work; with None, the op does not wait for the host
    syncs_host: bool = False
    action: ScheduleItem | None = None
    layer: int | None = None
    purpose: str = "compute"
    transfer: Transfer | None = None  # the job's own, with the details of its traffic
    original: "Op | None" = None  # the op that this one stands for in others' `after`
    is_from_job: bool = False

    @property
    def is_transfer(self) -> bool:
        return self.axis is not None

    def changed(self, **fields: Any) -> "Op":
        """A copy with other fields. Ops that come `after` the original come after the copy.

        >>> compute("5ms").changed(time_s="2ms")
        <compute 'compute' 2 ms>
        """
        own = ("size_bytes", "ranks", "stream", "axis") if self.is_transfer else ()
        allowed = [*own, *["time_s"] * (self.kind == "compute"), *_ON_EVERY_OP]
        for name in fields.keys() - allowed:
            raise refuse(name, f"cannot be changed in {self!r}", suggest(name, allowed))
        return replace(self, original=self.original or self, **_checked(fields))

    def __repr__(self) -> str:
        words = [self.kind, repr(self.name[:60])]
        if self.is_transfer:
            words += [units.format_bytes(self.size_bytes)] * bool(self.size_bytes)
            words += [f"({self.axis})", f"on {self.stream!r}"]
        elif self.kind == "compute":
            words.append(units.format_time(self.time_s))
        words += [f"in {self.action}"] * (self.action is not None)
        words += [f"layer {self.layer}"] * (self.layer is not None)
        return f"<{' '.join(words)}>"


After = Op | Iterable[Op]


def compute(
    time: Quantity,
    *,
    name: str = "compute",
    after: After = (),
    takes: Quantity = 0,
    frees: Quantity = 0,
) -> Op:
    """Keep the GPU busy for a time, in seconds or as in `"5ms"`.

    It `takes` bytes of activations as it starts, and `frees` some as it ends.

    >>> program = [compute("5ms", takes="1GB"), compute(0.01, name="backward", frees="1GB")]
    """
    time_s = argument("time", units.seconds, time)
    return _op("compute", name, time_s=time_s, after=after, takes=takes, frees=frees)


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
    size = argument("size", units.message_bytes, size)
    return _op("send", name, size_bytes=size, ranks=[to], stream=stream, axis=axis, after=after)


def recv(source: int, *, stream: str = MAIN, after: After = (), name: str = "receive") -> Op:
    """Receive what a rank sends.

    >>> program = [recv(0), compute("5ms")]
    """
    return _op("recv", name, ranks=[source], stream=stream, axis="pp", after=after)


def collective(
    kind: str,
    size: Quantity,
    ranks: Iterable[int] | Groups | None = None,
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
    size, name = argument("size", units.message_bytes, size), name or kind.replace("_", "-")
    return _op(kind, name, size_bytes=size, ranks=ranks, stream=stream, axis=axis, after=after)


def _op(kind: str, name: str, **fields: Any) -> Op:
    return Op(kind, **_checked(fields | {"name": name}))


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    found = {name: argument(name, _READERS[name], value) for name, value in fields.items()}
    for amount in (found.get(name) or 0 for name in ("time_s", "size_bytes", "launch_s")):
        if not 0 <= amount <= _MOST:
            cause = f"{amount:g} is out of range"
            raise refuse(found.get("name", ""), cause, "use a time or size of 0 or more")
    return found


def _needs(after: After) -> tuple[Op, ...]:
    needs = tuple(after) if isinstance(after, Iterable) else (after,)
    if not all(isinstance(need, Op) for need in needs):
        raise refuse(
            "after", "should hold ops", "pass what compute, send, recv or collective returned"
        )
    return needs


def _ranks(ranks: Iterable[int] | Groups | None) -> tuple[int, ...] | Groups | None:
    return ranks if ranks is None or isinstance(ranks, Groups) else tuple(map(units.whole, ranks))


def _memory(size: Memory | Quantity) -> Memory:
    return size if isinstance(size, Memory) else Memory(activations=round(units.size_bytes(size)))


_ON_EVERY_OP = ("name", "after", "takes", "frees", "launch_s", "syncs_host")
_READERS: dict[str, Callable[[Any], Any]] = {
    "name": str,
    "time_s": units.seconds,
    "size_bytes": units.message_bytes,
    "ranks": _ranks,
    "stream": str,
    "axis": lambda value: choose(value, AXES),
    "after": _needs,
    "takes": _memory,
    "frees": _memory,
    "launch_s": lambda value: None if value is None else units.seconds(value),
    "syncs_host": bool,
}
