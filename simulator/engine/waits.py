"""Who waits on whom, when a replay cannot go on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from schedules.ops import MAIN, Transfer
from simulator.engine.clock import NEVER
from simulator.engine.system import System
from simulator.engine.tracks import Track


class Wait(NamedTuple):
    job: int
    rank: int
    alike: int  # how many ranks are in the same position, this one included
    op: str
    since_ns: int
    missing: tuple[int, ...]  # peers that are dead or have not posted it; none if it is on a link

    def __str__(self) -> str:
        others = f" (and {self.alike - 1:,} like it)" if self.alike > 1 else ""
        peers = ", ".join(map(str, self.missing[:4])) + (", …" if len(self.missing) > 4 else "")
        on = (
            f"for rank{'s' * (len(self.missing) > 1)} {peers}" if self.missing else "on the network"
        )
        return f"rank {self.rank}{others} waits in {self.op} {on}"


def waits_of(system: System, tracks: Sequence[Track]) -> list[Wait]:
    """Every transfer that has been posted and has not ended, the longest wait first."""
    postings = [
        (number, track, index) for number, top in enumerate(tracks) for track, index in _open(top)
    ]
    present = {(number, track.script.tasks[index]) for number, track, index in postings}
    waits = []
    for _, track, index in postings:
        if track.rank.died_ns is not None:
            continue
        actor, op = track.rank.actor, track.script.instructions[index].op
        assert isinstance(op, Transfer)
        channel = actor.channels[op.role, op.receives]
        seat = op.role, channel.paired and not op.receives  # of its peers
        missing = [
            system.actors[member].rank
            for member in channel.members
            if system.actors[member].channels.get(seat) is channel
            and ((member, seat) not in present or tracks[member].rank.died_ns is not None)
        ]
        outer, place = (track.parent, track.index) if track.parent else (track, index)
        step = outer.script.instructions[place].step
        name = f"{op.name} of {step}" if step else f"{op.name} (op {place})"
        since_ns = track.posted[index]
        if op.receives:  # it is posted long before it is needed
            since_ns = max(since_ns, _last_pass_ns(outer))
        waits.append(Wait(actor.job, actor.rank, actor.count, name, since_ns, tuple(missing)))
    return sorted(waits, key=lambda wait: (wait.since_ns, wait.job, wait.rank, wait.op))


def _last_pass_ns(track: Track) -> int:
    return max(
        (
            end
            for end, instruction in zip(track.end, track.script.instructions)
            if instruction.op.stream == MAIN
        ),
        default=0,
    )


def _open(track: Track) -> Iterator[tuple[Track, int]]:
    for index, (posted, end) in enumerate(zip(track.posted, track.end)):
        if posted != NEVER and end == NEVER:
            if index in track.inner:
                yield from _open(track.inner[index][0])
            elif isinstance(track.script.instructions[index].op, Transfer):
                yield track, index
