"""The kernel of the engine: ops wait for their stream, transfers for their peers."""

from collections.abc import Callable

from schedules.ops import MAIN, Transfer
from simulator.engine.clock import Clock, Work
from simulator.engine.scripts import Script
from simulator.engine.sharing import Contention, Sharing
from simulator.engine.system import Channel, Course
from simulator.engine.tracks import FULL_SPEED, Rank, Track

Posting = tuple[Track, int]


class Streams:
    """Runs tracks. The hooks let a whole replay add fusing, faults and an end."""

    def __init__(self, contention: Contention, state: int) -> None:
        self.clock = Clock()
        self.on_block: Callable[[Track, int], None] = self.unfold
        self.on_meeting: Callable[[list[Posting]], bool] = lambda members: False  # True: handled
        self.on_stall: Callable[[int], None] = lambda lane: None
        self.on_step: Callable[[Track], None] = lambda track: None
        self.on_end: Callable[[Track], None] = lambda track: None
        self.step_ends: dict[Track, int] = {}  # the issue at whose end `on_step` is called
        self.sharing = Sharing(self.clock, contention, state, lambda lane: self.on_stall(lane))
        self.arrived: dict[Channel, list[Posting]] = {}

    def begin(self, track: Track, first: int | None = None) -> None:
        for index in track.script.roots if first is None else (first,):
            self._post(track, index)

    def unfold(self, track: Track, index: int) -> None:
        """Run a block op by op."""
        script = track.script.tasks[index]
        assert isinstance(script, Script)
        inner = Track(script, track.rank, track, index)
        track.inner[index] = inner, 0
        self.begin(inner)

    def finish(self, track: Track, index: int) -> None:
        track.end[index] = self.clock.now
        if self.step_ends and self.step_ends.get(track) == index:
            self.on_step(track)
        waiting = track.waiting
        for freed in track.script.frees[index]:
            waiting[freed] -= 1
            if not waiting[freed]:
                self._post(track, freed)
        track.left -= 1
        if not track.left:
            if track.parent:
                self.finish(track.parent, track.index)
            else:
                self.on_end(track)

    def update_speed(self, rank: Rank) -> None:
        """After a change to its health, or to the SMs that its collectives hold."""
        sms = rank.actor.gpu.sms
        free = 1 - max(rank.borrowed) / sms if sms and rank.borrowed else 1
        rank.speed = max(round(FULL_SPEED * rank.health * free), int(rank.health > 0))
        if rank.computing:
            self.clock.pace(rank.computing, rank.speed)

    def _post(self, track: Track, index: int) -> None:
        clock = self.clock
        track.posted[index] = now = clock.now
        task = track.script.tasks[index]
        if isinstance(task, int):
            track.start[index] = now
            track.rank.computing = work = Work(task * FULL_SPEED, self._computed, track, index)
            clock.pace(work, track.rank.speed)
        elif isinstance(task, tuple):
            channel = track.rank.actor.channels[task]
            arrived = self.arrived.setdefault(channel, [])
            arrived.append((track, index))
            if len(arrived) == len(channel.members):
                del self.arrived[channel]
                if track.parent is None or not self.on_meeting(arrived):
                    self._transfer(channel, arrived)
        else:
            track.start[index] = now
            self.on_block(track, index)

    def _computed(self, track: Track, index: int) -> None:
        track.rank.computing = None
        self.finish(track, index)

    def _transfer(self, channel: Channel, members: list[Posting]) -> None:
        now = self.clock.now
        track, index = members[0]
        op = track.script.instructions[index].op
        assert isinstance(op, Transfer)
        course = channel.courses.get(op) or channel.course(op)
        for track, index in members:
            track.start[index] = now
            if course.sms and track.script.instructions[index].op.stream != MAIN:
                track.rank.borrowed.append(course.sms)
                self.update_speed(track.rank)
        if course.delay_ns or not course.stretches:
            self.clock.at(now + course.delay_ns, self._advance, (op, course, members), 0)
        else:
            self._advance((op, course, members), 0)

    def _advance(self, transfer: tuple[Transfer, Course, list[Posting]], phase: int) -> None:
        op, course, members = transfer
        if phase < len(course.stretches):
            self.sharing.start(course.stretches[phase], op.axis, self._advance, transfer, phase + 1)
            return
        for track, index in members if op.is_collective else ():
            if track.script.instructions[index].op.stream != MAIN:
                track.rank.collectives_done += track.parent is None
                if course.sms:
                    track.rank.borrowed.remove(course.sms)
                    self.update_speed(track.rank)
        for track, index in members:
            self.finish(track, index)
