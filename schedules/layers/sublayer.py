"""What every kind of sublayer provides. docs/extending.md shows how to add one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Self

from schedules.keys import Flaw
from schedules.layers.context import Context, ExpertLoad
from schedules.layers.cuda_graphs import captured
from schedules.layers.pointwise import norm, residual
from schedules.parts import Part


class Division(NamedTuple):
    """Something that an axis splits, so that the axis's degree must divide its size."""

    axis: str
    total: int
    what: str  # as in "the 32 heads"


class Sublayer:
    """Attention, an MLP, a Mamba mixer: a function of the residual stream that is added to it.

    A kind of sublayer is a frozen dataclass whose fields are its keys. It must have a `name` and a
    `body`; the other methods have defaults.
    """

    name = ""  # in `model.layer_types`
    has_table = True  # its keys are `model.NAME.KEY`, and not `model.KEY`
    sees_documents = True  # if not, microbatches with equal tokens share its parts
    builds_on: tuple[str, ...] = ()  # other kinds whose keys it reads
    axes: tuple[str, ...] = ("tp", "cp")  # those that it can run under, beside dp and pp

    @property
    def label(self) -> str:
        """The name of its ops in a timeline. `training.cuda_graphs` can capture some labels."""
        return self.name

    def body(self, ctx: Context) -> list[Part]:
        """The parts between its norm and its residual sum, for one microbatch on one rank."""
        raise NotImplementedError

    def parts(self, ctx: Context) -> list[Part]:
        """All its parts, in the order of the forward pass."""
        return captured(ctx, self.label, self.on_stream(ctx, self.body(ctx), self.label))

    def on_stream(self, ctx: Context, body: list[Part], norm_label: str) -> list[Part]:
        """A body between its norm and its residual sum."""
        tokens, hidden = ctx.own_tokens, ctx.hidden
        after = [norm(ctx, self.label, tokens, hidden)] if ctx.model.post_norms else []
        before = norm(ctx, norm_label, tokens, hidden, of_stream=True)
        if after and ctx.model.pre_norms is False:
            before = Part()
        return [before, *body, *after, residual(ctx, self.label)]

    def in_layer(self, ctx: Context, index: int, load: ExpertLoad) -> Self:
        """The sublayer as it is in one layer, where that differs from layer to layer."""
        return self

    def divisions(self, ctx: Context) -> Iterator[Division]:
        """The sizes that tensor, context and expert parallelism split."""
        yield from ()

    def refusals(self, ctx: Context) -> Iterator[Flaw]:
        """Layouts and settings that it cannot run under, beyond `axes` and `divisions`."""
        yield from ()

    def warnings(self, ctx: Context) -> Iterator[Flaw]:
        """What is not modelled in this job."""
        yield from ()

    def flaws(self) -> Iterator[Flaw]:
        """Values of its own keys that do not go together."""
        yield from ()

    def stream_bytes(self, ctx: Context) -> tuple[int, int]:
        """The sizes of its input and its output."""
        return ctx.hidden_bytes * (2 if ctx.autocasts else 1), ctx.hidden_bytes

    @property
    def has_weights(self) -> bool:
        return True

    @property
    def paired_scale(self) -> float:
        """Its time when a forward and a backward run as a pair, over their time apart."""
        return 1.0


def beyond_the_model(ctx: Context, key: str, layers: tuple[int, ...]) -> Iterator[Flaw]:
    """A warning if a key of `model` lists a layer that the model does not have."""
    if (last := max(layers, default=0)) >= ctx.model.layers:
        fix = f"count from 0 to {ctx.model.layers - 1}"
        yield Flaw(f"model.{key}", f"there is no layer {last}", fix)
