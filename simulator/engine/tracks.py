"""The state of a replay, which is also its record."""

from simulator.engine.clock import NEVER, Work
from simulator.engine.scripts import Script
from simulator.engine.system import Actor

FULL_SPEED = 10**9  # a GPU's speed is counted in billionths


class Rank:
    __slots__ = (
        "actor",
        "borrowed",
        "collectives_done",
        "computing",
        "died_ns",
        "health",
        "speed",
        "step",
    )

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.health = 1.0  # its speed under faults and jitter
        self.borrowed: list[int] = []  # SMs, by each of its running collectives
        self.speed = FULL_SPEED
        self.computing: Work | None = None
        self.collectives_done = 0  # of those beside the main stream, outside blocks
        self.step = 0
        self.died_ns: int | None = None


class Track:
    """One run of a script on a rank. An issue is *posted* when all that it needs has ended.

    A transfer starts when its last member has posted it; anything else starts at once.
    """

    __slots__ = (
        "end",
        "index",
        "inner",
        "left",
        "parent",
        "posted",
        "rank",
        "script",
        "start",
        "waiting",
    )

    def __init__(
        self, script: Script, rank: Rank, parent: "Track | None" = None, index: int = 0
    ) -> None:
        self.script, self.rank = script, rank
        self.parent, self.index = parent, index  # a block's place in its program
        self.waiting = script.waiting.copy()
        self.left = size = len(script.tasks)
        self.posted = [NEVER] * size
        self.start = [NEVER] * size
        self.end = [NEVER] * size
        self.inner: dict[int, tuple[Track, int]] = {}  # for each block: its track, a shift in time
