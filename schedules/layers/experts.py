"""A mixture of experts: route the tokens, dispatch them, run the experts, and combine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Self

from schedules import conditions as when
from schedules.keys import Condition, Flaw, Idle, key
from schedules.layers import eager_experts
from schedules.layers.context import Context, ExpertLoad
from schedules.layers.cuda_graphs import captured
from schedules.layers.dispatch import Dispatcher, Tokens, dispatcher_of, reads_counts
from schedules.layers.mlp import Mlp, feed_forward, first_projections
from schedules.layers.pointwise import activation, sized, unfused
from schedules.layers.projection import linear, on_every_tp_rank
from schedules.layers.recompute import as_module, with_input_remade
from schedules.layers.sublayer import Division, Sublayer, beyond_the_model
from schedules.layers.uneven import under_load
from schedules.parts import Part, Saved, collective, elementwise, with_weights

_ROUTER = "router"
_USED = (when.sublayer("experts", otherwise="without model.experts"),)
_PLACED = Condition(lambda job: job.model.sizes_of(Experts).experts, "without model.experts")
_SHARED = Condition(
    lambda job: job.model.sizes_of(Experts).shared_experts, "without model.shared_experts"
)
_BY_DEFAULT = Condition(lambda job: not job.model.layer_types, "beside model.layer_types")
_SOME_LAYER = Condition(
    lambda job: job.model.uses("experts") or not job.model.sizes_of(Experts).experts,
    "where no layer has experts",
    quiet=True,
)
_LIMITED = Condition(
    lambda job: (r := job.model.sizes_of(Experts).routing).max_groups < r.groups or r.groups == 1,
    "while a token may reach every group",
    "lower model.routing.max_groups",
    quiet=True,
)
_SPREAD = when.quiet(when.EP)  # on one rank, it does not matter which experts get the tokens


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How tokens spread over the experts."""

    skew: float = key(
        1.0, "the hottest expert's load over the mean (1, balanced)", applies=(_SPREAD,)
    )
    spread: float | None = key(
        None,
        "the coefficient of variation of the experts' loads; 0 is forced balance"
        " (0.2; 0 with a skew, on the ideal GPU and under textbook)",
        least=0,
        most=3,
        applies=(_SPREAD,),
    )
    groups: int = key(1, "groups of experts", applies=(_LIMITED,))
    max_groups: int = key(lambda known: known.groups, "how many groups one token may reach (all)")


@dataclass(frozen=True, kw_only=True)
class Experts(Sublayer):
    """Lepikhin et al., 2020 (arXiv:2006.16668). Shared experts are one more dense MLP."""

    name = "experts"
    has_table = False
    sees_documents = False
    axes = ("tp", "cp", "ep", "expert_tp")

    experts: int = key(0, "routed experts a layer", least=0, applies=(_SOME_LAYER,))
    top_k: int = key(0, "experts a token", least=0, applies=_USED)
    expert_ffn_hidden: int = key(
        lambda known: known.ffn_hidden if known.experts else 0,
        "an expert's width (ffn_hidden)",
        least=0,
        applies=_USED,
    )
    shared_experts: int = key(0, "experts that every token uses", least=0, applies=_USED)
    shared_expert_ffn_hidden: int | None = key(
        None, "a shared expert's width (expert_ffn_hidden)", applies=(*_USED, _SHARED)
    )
    shared_expert_gate: bool | None = key(
        None, "a sigmoid gate on their output, as in Qwen3-Next (false)", applies=(*_USED, _SHARED)
    )
    expert_latent: int | None = key(
        None, "width at which tokens reach routed experts, as in Nemotron 3 (hidden)", applies=_USED
    )
    dense_layers: tuple[int, ...] = key(
        (),
        "how many first layers have no experts, or a list of such layers (0)",
        unit="layers",
        applies=(_PLACED, _BY_DEFAULT),
    )
    routing: Routing = key(Routing(max_groups=1), "how tokens spread over experts", applies=_USED)
    load: ExpertLoad = ExpertLoad()

    @property
    def _shared_width(self) -> int:
        return self.shared_experts * (self.shared_expert_ffn_hidden or self.expert_ffn_hidden)

    def skewed_load(self, ep: int, seed: int, index: int, expert_rank: int) -> ExpertLoad:
        """The load of a layer with one hot expert, which the seed chooses."""
        skew, local = self.routing.skew, self.experts // ep
        cool = (self.experts - skew) / max(self.experts - 1, 1)
        hot = (skew + (local - 1) * cool) / local
        expert = Random(f"{seed} hot expert {index}").randrange(self.experts)
        hot_rank = expert * ep // self.experts
        return ExpertLoad(hot if expert_rank == hot_rank else cool, hot_rank, hot)

    def in_layer(self, ctx: Context, index: int, load: ExpertLoad) -> Self:
        return self if load == self.load else replace(self, load=load)

    def parts(self, ctx: Context) -> list[Part]:
        # Its norm runs ahead of the dispatch, in one op with the router.
        before, *rest = self.on_stream(ctx, self.body(ctx), _ROUTER)
        return [*captured(ctx, _ROUTER, [before]), *rest]

    def body(self, ctx: Context) -> list[Part]:
        hidden, bias, routing = ctx.hidden, ctx.model.sizes_of(Mlp).mlp_bias, self.routing
        outputs = {_ROUTER: self.experts}
        router = linear(
            ctx,
            _ROUTER,
            ctx.own_tokens,
            hidden,
            outputs,
            bias=bias,
            input_from="norm",
            quantized=False,
        )
        shared = []
        if self._shared_width:
            router = replace(router, saved=())  # the shared experts save the same input
            shared = feed_forward(ctx, self.name, self._shared_width, bias)
            shared += self._shared_gate(ctx)
        capacity = ctx.training.capacity_factor
        load = ExpertLoad(capacity) if capacity else self.load
        tokens = Tokens(self.experts, self.top_k, routing.groups, routing.max_groups, load)
        # Between these two projections, all is as in a model of the latent's width.
        narrow, down, up = self._latent(ctx)
        moves = dispatcher_of(narrow, tokens)

        def local(times: float) -> list[Part]:
            return self._local_experts(narrow, ctx.own_tokens * self.top_k * times, moves, bias)

        parts = [
            *captured(ctx, _ROUTER, [on_every_tp_rank(router), *down, moves.before]),
            moves.dispatch,
            *under_load(load, local),
            *captured(ctx, _ROUTER, as_module(ctx, "shared_experts", shared)),
            moves.combine,
            *up,
        ]
        return as_module(ctx, "moe", parts)

    def _shared_gate(self, ctx: Context) -> list[Part]:
        if not self.shared_expert_gate:
            return []
        tokens, hidden = ctx.own_tokens, ctx.hidden
        gate = linear(ctx, self.name, tokens, hidden, {"shared gate": 1}, quantized=False)
        size = ctx.hidden_bytes
        scale = elementwise(self.name, "gate", 2 * size, 3 * size, Saved("shared output", size))
        return [replace(on_every_tp_rank(gate), saved=()), scale]

    def _latent(self, ctx: Context) -> tuple[Context, list[Part], list[Part]]:
        """The context as routed experts see it, and the projections to and from their width."""
        if not (latent := self.expert_latent):
            return ctx, [], []
        tokens, hidden = ctx.own_tokens, ctx.hidden
        down = replace(linear(ctx, self.name, tokens, hidden, {"to latent": latent}), saved=())
        up = linear(ctx, self.name, tokens, latent, {"from latent": hidden})
        narrow = replace(ctx, hidden=latent)
        return narrow, [on_every_tp_rank(down)], [on_every_tp_rank(up)]

    def _local_experts(
        self, ctx: Context, copies: float, moves: Dispatcher, bias: bool
    ) -> list[Part]:
        """This rank's experts as grouped GEMMs, over the `copies` of tokens that reach it."""
        synced = partial(eager_experts.with_host_syncs, ctx)
        ctx = eager_experts.in_own_precision(ctx)
        split, local, hidden = ctx.mesh.expert_tp, self.experts // ctx.mesh.ep, ctx.hidden
        width, tokens = self.expert_ffn_hidden // split, copies * split
        mean_copies = ctx.own_tokens * self.top_k * (ctx.training.capacity_factor or 1)
        mean_bytes = split * mean_copies * hidden * ctx.element_bytes
        gather = collective("all_gather", mean_bytes, "expert-tp", "tp", split)
        scatter = collective("reduce_scatter", mean_bytes, "expert-tp", "tp", split)
        sort, unsort = moves.local_sorts(ctx, tokens)
        if work := eager_experts.work(ctx, local, tokens, bias):
            sort, unsort = (
                replace(unfused(self.name, "permute", tokens * hidden, sized(ctx, each)), saved=x)
                for each, x in ((work.sort, sort.saved), (work.unsort, unsort.saved))
            )
        grouped = partial(linear, ctx, self.name, tokens / local, bias=bias, experts=local)
        first = grouped(hidden, first_projections(ctx, width))
        down = grouped(width, {"down": hidden}, input_from="activation")
        activate = activation(ctx, self.name, tokens, width, work.activation if work else None)
        if "experts" in ctx.fusions:  # it runs inside the GEMMs
            activate = Part(saved=activate.saved)
        if ctx.style.remakes_expert_gates:
            activate = with_input_remade(ctx, activate, first)
        return [
            Part(gather, scatter),
            synced(sort),
            with_weights(first, expert=True),
            synced(activate),
            with_weights(down, expert=True),
            synced(unsort),
            Part(scatter, gather),
        ]

    def divisions(self, ctx: Context) -> Iterator[Division]:
        mesh = ctx.mesh
        stage = mesh.tp * mesh.cp * mesh.dp
        yield Division("tp", self._shared_width, "columns of the shared experts")
        yield Division("ep", self.experts, "experts")
        yield Division("expert_tp", self.expert_ffn_hidden, "columns of an expert")
        yield Division("expert_tp", stage, "ranks of a stage")
        ranks = stage if stage % mesh.expert_tp else stage // mesh.expert_tp
        yield Division("ep", ranks, "expert ranks of a stage")

    def warnings(self, ctx: Context) -> Iterator[Flaw]:
        yield from beyond_the_model(ctx, "dense_layers", self.dense_layers)
        for name, is_uneven in (("skew", self.routing.skew > 1), ("spread", self.routing.spread)):
            if ctx.training.capacity_factor and is_uneven:
                cause = "with training.capacity_factor, which pads or cuts every expert"
                yield Idle(f"model.routing.{name}", cause)
        if "step" in ctx.cuda_graphs and reads_counts(ctx):
            cause = "step cannot be captured while the host reads each expert's token count"
            fix = "use dispatcher: hybridep, or set training.capacity_factor"
            yield Flaw("training.cuda_graphs", cause, fix)

    def flaws(self) -> Iterator[Flaw]:
        experts, top_k, routing = self.experts, self.top_k, self.routing
        least = -(-top_k * routing.groups // max(experts, 1))  # groups that hold top_k experts
        if not experts:
            yield Flaw("model.experts", "is missing", "give the routed experts a layer")
        elif not 1 <= top_k <= experts:
            fix = f"give 1 to {experts} experts a token"
            yield Flaw("model.top_k", f"is {top_k or 'missing'}", fix)
        elif routing.skew > experts / top_k:
            cause = f"{routing.skew:g} would send the hot expert more tokens than there are"
            yield Flaw("model.routing.skew", cause, f"make it at most {experts / top_k:g}")
        elif experts % routing.groups:
            cause = f"{routing.groups} does not divide experts ({experts})"
            yield Flaw("model.routing.groups", cause, f"use a divisor of {experts}")
        elif not least <= routing.max_groups <= routing.groups:
            cause = f"{routing.max_groups} of {routing.groups} groups cannot give {top_k} experts"
            yield Flaw("model.routing.max_groups", cause, f"give {least} to {routing.groups}")
