"""The dispatchers, which send tokens to their experts and bring the results back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import comb
from typing import NamedTuple

from schedules.kernels import Elementwise, Gemm
from schedules.layers.context import Context, ExpertLoad
from schedules.ops import Compute, Exchange, Transfer
from schedules.parts import OpSequence, Part, Saved, run

FP8_SCALED_BYTES = 1 + 4 / 128  # an fp32 scale for every 128 elements
# Scores, top-k, counts and sorts: small kernels, counted in transformers 5.27's Mixtral.
_ROUTING_KERNELS = 8


class Tokens(NamedTuple):
    """How a layer routes its tokens."""

    experts: int
    top_k: int
    groups: int
    max_groups: int
    load: ExpertLoad


class Dispatcher(NamedTuple):
    """The parts that move one microbatch's tokens."""

    before: Part  # picks the experts, and sorts the copies of tokens by rank
    dispatch: Part = Part()
    combine: Part = Part()
    sorts_on_arrival: bool = True

    def local_sorts(self, ctx: Context, copies: float) -> tuple[Part, Part]:
        """Sorting the copies by expert; and sorting them back, summed by the router's weights."""
        size = copies * ctx.hidden * ctx.element_bytes
        sort = _moving(2 * size, 2 * size) if self.sorts_on_arrival else Part()
        if "routing" in ctx.fusions:
            return sort, _moving(3 * size, 3 * size)
        # Eager code scales each output in fp32, and saves it for the router's gradient.
        is_widened = ctx.style.fp32_expert_outputs and ctx.element_bytes < 4
        saved = Saved("expert outputs", size * (2 if is_widened else 1))
        return sort, replace(_moving(8 * size, 15 * size), saved=(saved,))


def _moving(forward_bytes: float, backward_bytes: float) -> Part:
    forward, backward = (
        Elementwise("permute", each, counted=True) for each in (forward_bytes, backward_bytes)
    )
    return Part(run("experts", forward), run("experts", backward))


def dispatcher_of(ctx: Context, tokens: Tokens) -> Dispatcher:
    """The job's dispatcher for a layer."""
    name = ctx.training.dispatcher
    moves = DISPATCHERS[name](ctx, tokens) if ctx.mesh.ep > 1 else Dispatcher(_route(ctx, 0))
    if ctx.training.capacity_factor and ctx.style.one_hot_dispatch:
        moves = _by_one_hot_products(ctx, tokens, moves)
    forward = _host_sync(ctx) + moves.dispatch.forward
    return moves._replace(dispatch=replace(moves.dispatch, forward=forward))


def reads_counts(ctx: Context) -> bool:
    """Whether the host must read how many tokens each expert gets, to size its buffers."""
    is_on_gpu = (
        ctx.training.dispatcher == "hybridep" if ctx.mesh.ep > 1 else ctx.style.counts_on_gpu
    )
    return not (ctx.training.capacity_factor or is_on_gpu)


def _all_to_all(ctx: Context, tokens: Tokens) -> Dispatcher:
    """Megatron's and torchtitan's: every copy of a token is sent, in 16 bits."""
    size = ctx.hidden_bytes * tokens.top_k * (ctx.training.capacity_factor or 1)
    exchange = Exchange(tokens.load.hot_rank, tokens.load.hot, pace=tokens.load.busiest)
    dispatch, combine = _exchanges(size, size, exchange)
    arrived = (Saved("dispatched", size * tokens.load.own * tokens.load.kept),)
    if ctx.style.remakes_expert_gates and ctx.training.recomputes("activation"):
        dispatch = replace(dispatch, saved=arrived)  # beside their sorted copy
    if ctx.training.recompute == "per-op":  # it keeps what an all-to-all brings, and sends once
        dispatch = replace(dispatch, kept=arrived, rerun=())
        combine = replace(combine, kept=(Saved("combined", size),), rerun=())
    return Dispatcher(_route(ctx, size), dispatch, combine)


def _all_gather(ctx: Context, tokens: Tokens) -> Dispatcher:
    """Every rank gathers all the group's tokens, and picks out those of its own experts."""
    size = ctx.hidden_bytes * ctx.mesh.ep

    def both(name: str, kind: str, adjoint: str) -> Part:
        return Part(_transfer(name, kind, size), _transfer(f"{name} gradient", adjoint, size))

    dispatch = both("dispatch", "all_gather", "reduce_scatter")
    return Dispatcher(_route(ctx, 0), dispatch, both("combine", "reduce_scatter", "all_gather"))


def _deepep(ctx: Context, tokens: Tokens) -> Dispatcher:
    """A token crosses the network once for each node that it reaches."""
    size, exchange = _merged(ctx, tokens)
    in_fp8 = ctx.style.dispatches_fp8 and ctx.training.precision in ("fp8", "mxfp8")
    inward_size = size / ctx.element_bytes * FP8_SCALED_BYTES if in_fp8 else size
    return Dispatcher(_route(ctx, 0), *_exchanges(inward_size, size, exchange))


def _hybridep(ctx: Context, tokens: Tokens) -> Dispatcher:
    """HybridEP is like DeepEP in 16 bits, and writes each token straight to its expert's buffer."""
    size, exchange = _merged(ctx, tokens)
    return Dispatcher(_route(ctx, 0), *_exchanges(size, size, exchange), sorts_on_arrival=False)


DISPATCHERS: Mapping[str, Callable[[Context, Tokens], Dispatcher]] = {
    "all-to-all": _all_to_all,
    "all-gather": _all_gather,
    "deepep": _deepep,
    "hybridep": _hybridep,
}


def _merged(ctx: Context, tokens: Tokens) -> tuple[float, Exchange]:
    """The bytes and the traffic pattern when copies are merged by rank, and again by node."""
    experts, top_k, groups, max_groups, load = tokens
    if max_groups >= min(groups, top_k):  # then the groups do not limit where a token goes
        groups, max_groups = experts, top_k
    copies, pace = float(top_k), load.busiest
    if ctx.real:  # DeepEP sends a token once to a rank, for all of its experts there
        reachable = experts * max_groups // groups if max_groups < top_k else experts
        local = min(experts // ctx.mesh.ep, reachable)
        copies = reachable / local * (1 - comb(reachable - local, top_k) / comb(reachable, top_k))
        # More of the copies merge on the busiest rank, which gets each token once at most.
        reached = min(copies / ctx.mesh.ep, 1)
        pace = (1 - (1 - reached) ** pace) / reached if pace > 1 else 1
    exchange = Exchange(load.hot_rank, load.hot, (copies, groups, max_groups), pace=pace)
    return ctx.hidden_bytes * copies * (ctx.training.capacity_factor or 1), exchange


def _route(ctx: Context, sorted_bytes: float) -> Part:
    """Picks each token's experts, and sorts this many bytes by rank."""
    kernels = _ROUTING_KERNELS if ctx.real and not ctx.is_compiled else 1
    work = Elementwise("routing", max(2 * sorted_bytes, ctx.real), kernels, counted=True)
    forward = Compute(name="router", kernels=(work,), syncs_host=reads_counts(ctx))
    return Part(((forward,),), run("router", work))


def _exchanges(inward_size: float, outward_size: float, exchange: Exchange) -> tuple[Part, Part]:
    """The dispatch and the combine. Tokens and the outputs' gradients travel inward, to experts."""

    def inward(name: str) -> OpSequence:
        return _transfer(name, "all_to_all", inward_size, exchange)

    def outward(name: str) -> OpSequence:
        return _transfer(name, "all_to_all", outward_size, exchange._replace(reverse=True))

    dispatch = Part(inward("dispatch"), outward("dispatch gradient"))
    return dispatch, Part(outward("combine"), inward("combine gradient"))


def _transfer(
    name: str, kind: str, size_bytes: float, exchange: Exchange | None = None
) -> OpSequence:
    op = Transfer(
        name=name, kind=kind, size_bytes=size_bytes, role="ep", axis="ep", exchange=exchange
    )
    return ((op,),)


def _by_one_hot_products(ctx: Context, tokens: Tokens, moves: Dispatcher) -> Dispatcher:
    """GShard's form: each sequence is multiplied by a matrix of tokens by experts' slots."""
    length, hidden = ctx.own_tokens / ctx.micro, ctx.hidden
    slots = length * tokens.top_k * (ctx.training.capacity_factor or 1)
    fill = Gemm(slots, hidden, length, ctx.training.activation_dtype, ctx.micro, one_launch=True)
    empty = fill._replace(m=length, k=slots)
    weigh = fill._replace(m=length, n=slots, k=hidden)  # the gradient of the router's weights
    combine = Part(
        moves.combine.forward + run("experts", empty),
        run("experts", fill, weigh) + moves.combine.input_grad,
    )
    before = Part(run("router", fill), run("router", empty))
    return Dispatcher(before, moves.dispatch, combine, sorts_on_arrival=False)


def _host_sync(ctx: Context) -> OpSequence:
    """The further wait for the host that `training.dispatch_sync` asks for."""
    if not ctx.training.dispatch_sync_s or ctx.mesh.ep == 1:
        return ()
    op = Transfer(
        name="host sync",
        kind="all_gather",
        size_bytes=0,
        role="self",
        axis="ep",
        delay_s=ctx.training.dispatch_sync_s,
    )
    return ((op,),)
