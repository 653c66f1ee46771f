"""The schedules that a scenario can name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from schedules.pipelines import ladders
from schedules.pipelines.actions import CountError, Orders


@dataclass(frozen=True)
class Entry:
    generate: Callable[..., Orders]
    chunks: int  # a rank, unless the scenario says otherwise
    takes_chunks: bool = False
    takes_group: bool = False

    @property
    def summary(self) -> str:
        return (self.generate.__doc__ or "").splitlines()[0]


SCHEDULES: Mapping[str, Entry] = {
    "naive": Entry(ladders.naive, 1),
    "gpipe": Entry(ladders.gpipe, 1),
    "1f1b": Entry(ladders.one_f_one_b, 1),
    "interleaved": Entry(ladders.interleaved, 2, takes_chunks=True, takes_group=True),
}
ALIASES: Mapping[str, str] = {"interleaved1f1b": "interleaved"}  # PyTorch's names, squashed


def orders_of(
    name: str, p: int, m: int, v: int, framework: str, group: int | None = None
) -> Orders:
    """A named schedule, with the framework's choice of group and its refusals."""
    entry = SCHEDULES[name]
    if name == "1f1b" and framework == "pytorch" and m < p:
        raise CountError(f"at least one microbatch a pipeline rank ({p}) under pytorch")
    if not entry.takes_group:
        return entry.generate(p, m, v)
    if group or (framework == "megatron" and name == "interleaved"):
        return entry.generate(p, m, v, ladders.megatron_group(p, m, group))
    return entry.generate(p, m, v, ladders.pytorch_group(p, m))
