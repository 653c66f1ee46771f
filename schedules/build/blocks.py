"""Layer passes become blocks of ops on streams: one pass, or a forward and a backward paired."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, reduce
from itertools import groupby, zip_longest
from operator import add
from typing import NamedTuple

from schedules.build.passes import ops_of
from schedules.ops import MAIN, Block, Compute, InstructionList, Memory, Op, Transfer
from schedules.parts import ConcurrentOps, LayerPass


class _Item(NamedTuple):
    phase: str
    layer: int
    ops: ConcurrentOps


class Blocks:
    """Builds each distinct block once. Stages with the same layers share theirs."""

    def __init__(self, hides_exchanges: bool) -> None:
        self._hides_exchanges = hides_exchanges
        self._layer_items = cache(self._joined_items)
        self._alone = cache(self._build_alone)
        self.paired = cache(self._build_paired)

    def alone(self, layer_passes: Sequence[LayerPass], follows_transfer: bool) -> tuple[Block, int]:
        """The block, and the layer that its own layer numbers count from."""
        base = layer_passes[0].number
        relative = tuple([_numbered(each, each.number - base) for each in layer_passes])
        return self._alone(relative, follows_transfer), base

    def pieces(
        self, layer_passes: Sequence[LayerPass], follows_transfer: bool
    ) -> tuple[tuple[Block, ...], int]:
        """Return the block that `alone` would, or one for each half of a single layer."""
        phase, number, layer, saves, checkpoint, keeps = layer_passes[0]
        if not (layer.halves and keeps and len(layer_passes) == 1):
            block, base = self.alone(layer_passes, follows_transfer)
            return (block,), base
        first, last = layer.halves if phase in "FR" else reversed(layer.halves)
        return (
            self._alone((LayerPass(phase, 0, first, saves),), follows_transfer),
            self._alone((LayerPass(phase, 0, last, saves, checkpoint),), False),
        ), number

    @staticmethod
    def _joined_items(layer_pass: LayerPass, weights_apart: bool) -> list[_Item]:
        return _joined([_Item(phase, 0, ops) for phase, ops in ops_of(layer_pass, weights_apart)])

    def _items(self, layer_pass: LayerPass, weights_apart: bool = False) -> list[_Item]:
        items, number = (
            self._layer_items(_numbered(layer_pass, 0), weights_apart),
            layer_pass.number,
        )
        return [_Item(phase, number, ops) for phase, _, ops in items] if number else items

    def _build_alone(self, layer_passes: tuple[LayerPass, ...], follows_transfer: bool) -> Block:
        instructions = InstructionList()
        items = [item for layer_pass in layer_passes for item in self._items(layer_pass)]
        _emit(instructions, items, ())
        # An embedding has no input gradient, but a block ends with an op.
        if not instructions.instructions:
            instructions.add(Op(name="nothing"))
        return Block(
            name="pass",
            instructions=tuple(instructions.instructions),
            follows_transfer=follows_transfer,
        )

    def _build_paired(self, layer_passes: tuple[LayerPass, ...]) -> Block:
        """Each pass computes up to its next all-to-all, starts it, and lets the other compute."""
        chains: dict[bool, list[_Item]] = {True: [], False: []}
        for layer_pass in layer_passes:
            exchanges = self._hides_exchanges and any(map(_is_exchange, self._items(layer_pass)))
            items = self._items(layer_pass, weights_apart=exchanges)
            chains[layer_pass.phase == "F"] += [
                _scaled(i, layer_pass.layer.paired_scale) for i in items
            ]
        forward, backward = (list(_turns(c, self._hides_exchanges)) for c in chains.values())
        # A backward opens with little but its combine, which the forward's attention can hide.
        sides = (backward, forward) if len(backward) > 1 else (forward, backward)
        instructions = InstructionList()
        pending: list[tuple[int, ...]] = [(), ()]
        for turns in zip_longest(*sides):
            for side, turn in enumerate(turns):
                if turn is None:
                    continue
                before, exchange, weights = turn
                waits = _emit(instructions, before, pending[side])
                if exchange:
                    (op,) = exchange.ops
                    assert isinstance(op, Transfer)
                    op = op.but(stream=op.axis, on_reserved_sms=True)
                    after = waits + instructions.here()
                    waits = (instructions.add(op, after, None, exchange.phase, exchange.layer),)
                pending[side] = waits + _emit(instructions, weights, ())
        return Block(
            name="pair", instructions=tuple(instructions.instructions), follows_transfer=True
        )


def _numbered(layer_pass: LayerPass, number: int) -> LayerPass:
    phase, _, layer, saves, checkpoint, keeps = layer_pass
    return tuple.__new__(LayerPass, (phase, number, layer, saves, checkpoint, keeps))


def _is_exchange(item: _Item) -> bool:
    op = item.ops[0]
    return isinstance(op, Transfer) and op.role == "ep"


def _turns(
    chain: list[_Item], cuts: bool
) -> Iterator[tuple[list[_Item], _Item | None, list[_Item]]]:
    """Cuts a pass at each all-to-all. Nothing waits for weight gradients, so they run beside it."""
    before: list[_Item] = []
    weights: list[_Item] = []
    for item in chain:
        if cuts and _is_exchange(item):
            yield _joined(before), item, _joined(weights)
            before, weights = [], []
        else:
            (weights if item.phase == "W" else before).append(item)
    yield _joined(before), None, _joined(weights)


def _emit(
    instructions: InstructionList, items: list[_Item], waits: tuple[int, ...]
) -> tuple[int, ...]:
    """Adds the items' ops after `waits`. Returns what the next op must wait for."""
    for phase, layer, ops in items:
        start, side = waits + instructions.here(), []
        for op in ops:
            if op.stream != MAIN:
                side.append(instructions.add(op, start, None, phase, layer))
        for op in ops:
            if op.stream == MAIN:
                instructions.add(op, waits, None, phase, layer)
        waits = tuple(side)
    return waits


def _joined(items: list[_Item]) -> list[_Item]:
    """Join each run of computes of one name into one op for each purpose, and one for its wait."""
    joined: list[_Item] = []
    for key, run in groupby(items, _run_key):
        if key is None:
            joined += run
        else:
            ops = tuple([item.ops[0] for item in run])
            joined += [_Item(key[0], key[1], (op,)) for op in _joined_run(ops)]
    return joined


def _run_key(item: _Item) -> tuple[str, int, str, bool] | None:
    phase, layer, ops = item
    alone = len(ops) == 1 and isinstance(op := ops[0], Compute)
    return (phase, layer, op.name, op.captured) if alone else None


@lru_cache(maxsize=256)  # so that blocks share these ops, which are then priced once
def _joined_run(ops: tuple[Compute, ...]) -> list[Compute]:
    alike = defaultdict(list)
    for op in ops:
        alike[op.purpose != "recompute", bool(op.awaited)].append(op)
    return [_join(alike[kind]) for kind in sorted(alike)]


def _join(ops: list[Compute]) -> Compute:
    if len(ops) == 1:
        return ops[0]
    return ops[0].but(
        kernels=sum([op.kernels for op in ops], ()),
        awaited=sum([op.awaited for op in ops], ()),
        time_s=reduce(add, [op.time_s for op in ops]),
        syncs_host=any(op.syncs_host for op in ops),
        takes=Memory(*map(sum, zip(*[op.takes for op in ops]))),
        frees=Memory(*map(sum, zip(*[op.frees for op in ops]))),
        workspace_bytes=max([op.workspace_bytes for op in ops]),
    )


def _scaled(item: _Item, scale: float) -> _Item:
    if scale == 1:
        return item
    ops = (op.but(time_s=op.time_s * scale) if isinstance(op, Compute) else op for op in item.ops)
    return item._replace(ops=tuple(ops))
