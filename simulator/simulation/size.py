"""How many ops a replay may have, summed over the ranks that folding leaves."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from schedules.ops import Block, Program
from simulator.engine.choice import INSTALL_FAST, may_compile
from simulator.errors import refuse

MAX_OPS = 400_000_000
MAX_INSTRUCTIONS = 60_000_000  # each takes some 100 bytes in the compiled replay
MAX_SIMPY_OPS = 50_000_000


class Size(NamedTuple):
    """The size of the programs of all the ranks to replay."""

    ranks: int
    instructions: int  # of their programs: passes, and the transfers around them
    fused_ops: int  # with the ops of each rank's distinct blocks, which SimPy must run once
    ops: int  # with the ops of every use of a block


def size_of(programs: Iterable[Program]) -> Size:
    """Measure the size of a replay from the program of each rank."""
    counts = Counter(programs)
    instructions = once = inside = 0
    for program, ranks in counts.items():
        uses = Counter(map(itemgetter(0), program.instructions))
        blocks = [(len(op.instructions), n) for op, n in uses.items() if isinstance(op, Block)]
        instructions += ranks * len(program.instructions)
        once += ranks * sum(size for size, _ in blocks)
        inside += ranks * sum(size * count for size, count in blocks)
    return Size(counts.total(), instructions, instructions + once, instructions + inside)


def engine_for(size: Size, engine: str) -> str:
    """`engine`, or the only replay that can take this size. Refuses a size that none can."""
    limit = MAX_INSTRUCTIONS if size.instructions > MAX_INSTRUCTIONS else MAX_OPS
    could_compile = size.instructions <= MAX_INSTRUCTIONS and size.ops <= MAX_OPS
    compiled = could_compile and may_compile(engine)
    if engine != "compiled" and size.fused_ops <= MAX_SIMPY_OPS:
        return engine if compiled else "simpy"
    if compiled:
        return "compiled"
    fix = "use fewer GPUs, microbatches, steps or cp; jitter, ecmp and --no-fold keep all ranks"
    if could_compile:
        how = "leave out --engine" if may_compile("auto") else INSTALL_FAST
        limit, fix = MAX_SIMPY_OPS, f"{how}, for the compiled replay; or {fix}"
    cause = f"{size.ranks:,} ranks differ, and their ops are over the limit of {limit:,}"
    raise refuse("", cause, fix)
