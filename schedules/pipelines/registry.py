"""The schedules that a scenario can name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from schedules.pipelines import building_blocks, looped, v_shaped
from schedules.pipelines.actions import CountError, Orders


@dataclass(frozen=True)
class Entry:
    """A named schedule: its generator, and the options that it takes."""

    generate: Callable[..., Orders]
    chunks: int  # a rank, unless the scenario says otherwise
    takes_chunks: bool = False
    takes_group: bool = False
    copies: int = 1  # of each stage
    paired: Callable[..., Orders] | None = None  # its form when expert traffic is overlapped

    @property
    def summary(self) -> str:
        """The first line of the generator's docstring, which `clustersim list` shows."""
        return (self.generate.__doc__ or "").splitlines()[0]


SCHEDULES: Mapping[str, Entry] = {
    "naive": Entry(looped.naive, 1),
    "gpipe": Entry(looped.gpipe, 1),
    "1f1b": Entry(looped.one_f_one_b, 1, paired=looped.one_f_one_b_pairs),
    "interleaved": Entry(
        looped.interleaved,
        2,
        takes_chunks=True,
        takes_group=True,
        paired=looped.interleaved_pairs,
    ),
    "looped-bfs": Entry(looped.looped_bfs, 2, takes_chunks=True),
    "zb-h1": Entry(looped.zb_h1, 1, takes_chunks=True, takes_group=True),
    "zb-h2": Entry(looped.zb_h2, 1),
    "zb-v": Entry(v_shaped.zb_v, 2),
    "v-half": Entry(building_blocks.v_half, 2),
    "v-min": Entry(building_blocks.v_min, 2),
    "dualpipe": Entry(v_shaped.dualpipe, 2, copies=2),
    "dualpipe-v": Entry(v_shaped.dualpipe_v, 2),
}
AUTO = "auto"  # in place of a name: search for the order
# PyTorch's and the papers' names, without case or punctuation.
ALIASES: Mapping[str, str] = {
    "interleaved1f1b": "interleaved",
    "interleavedzerobubble": "zb-h1",
    "zb1p": "zb-h1",
    "zbvzerobubble": "zb-v",
}


def orders_of(
    name: str,
    p: int,
    m: int,
    v: int,
    runtime: str,
    group: int | None = None,
    paired: bool = False,
) -> Orders:
    """The orders of a named schedule, under the rules of a pipeline runtime."""
    entry = SCHEDULES[name]
    generate = (paired and entry.paired) or entry.generate
    if name == "1f1b" and runtime == "pytorch" and m < p:
        raise CountError(f"at least one microbatch a pipeline rank ({p}) under pytorch")
    if not entry.takes_group:
        return generate(p, m, v)
    if v == 1 and name == "zb-h1" and runtime != "pytorch":
        return generate(p, m, v, m)  # with one chunk the group changes nothing, so any m will do
    if group or (runtime == "megatron" and name == "interleaved"):
        return generate(p, m, v, looped.megatron_group(p, m, group))
    return generate(p, m, v, looped.pytorch_group(p, m))
