"""The agenda of events, and work that drains at a rate which may change."""

import numpy as np

from simulator.engine.compiled.jit import inlined, prefetch
from simulator.engine.compiled.state import FAR_NS, NONE, Records, State
from simulator.engine.rates import UNLIMITED
from simulator.engine.record import NEVER


@inlined
def push(heap: Records, size: int, key: float, item: int) -> None:
    """Adds to a binary heap of this size, which is ordered by key and then by item."""
    place = size
    while place:
        parent = heap[(place - 1) >> 1]
        if (parent.key < key) | ((parent.key == key) & (parent.item < item)):
            break
        heap[place] = parent
        place = (place - 1) >> 1
    heap[place].key, heap[place].item = key, item


@inlined
def drop_first(heap: Records, size: int) -> None:
    """Removes the least entry of a heap of this size."""
    place, child, last = 0, 1, size - 1
    while child < last:
        left, right = heap[child], heap[child + 1]
        child += (right.key < left.key) | ((right.key == left.key) & (right.item < left.item))
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    if place < last:
        push(heap, place, heap[last].key, heap[last].item)


@inlined
def later(time_ns: int, duration_ns: int) -> int:
    """The sum, capped so that it cannot overflow."""
    return min(time_ns + duration_ns, FAR_NS)


@inlined
def at(s: State, time_ns: int, kind: int, a: int, b: int, ahead: bool) -> None:
    """Schedules an event. The order of those of one instant decides nothing.

    An event that is `ahead` runs before the clock moves on, though it is told its own time.
    """
    clock = s.clock[0]
    number = clock.free
    event = s.events[number]
    clock.free = event.next
    clock.spare -= 1
    event.time_ns, event.kind, event.a, event.b = time_ns, kind, a, b
    if ahead or time_ns == clock.now_ns:
        # In turn, like events follow each other, so the processor overlaps their cache misses.
        if clock.due == NONE:
            clock.due = number
        else:
            s.events[clock.last_due].next = number
        event.next, clock.last_due = NONE, number
        return
    recent = s.recent[(time_ns ^ (time_ns >> 10)) & (len(s.recent) - 1)]
    if recent.time_ns == time_ns:
        first = s.events[recent.event]
        s.events[first.last].next, event.next, first.last = number, NONE, number
    else:
        event.next, event.last, recent.time_ns, recent.event = NONE, number, time_ns, number
        push(s.instants, clock.instants, time_ns, number)
        clock.instants += 1


@inlined
def take_due(s: State) -> tuple[int, int, int, int]:
    """Removes an event that is due, and returns its time, kind and arguments."""
    clock = s.clock[0]
    number = clock.due
    event = s.events[number]
    clock.due, event.next, clock.free = event.next, clock.free, number
    clock.spare += 1
    prefetch(s.events[clock.due])
    return event.time_ns, event.kind, event.a, event.b


@inlined
def duration_ns(amount: float, amount_low: np.uint64, rate: int) -> int:
    """The time that an amount takes at a rate, to the nearest nanosecond.

    Amounts outgrow 64 bits, so each is held as a float and as its lowest 64 bits. The float gives
    the quotient nearly. The remainder is then small, so the low bits give it exactly.
    """
    if rate >= UNLIMITED:
        return 0
    if amount / rate >= FAR_NS:
        return FAR_NS
    quotient = int(amount / rate + 0.5)
    remainder = int(np.int64(amount_low - np.uint64(quotient) * np.uint64(rate))) + (rate >> 1)
    if not 0 <= remainder < rate:
        quotient += remainder // rate
    return max(quotient, 0)


@inlined
def catch_up(work: Records, now_ns: int) -> None:
    """Takes what has drained by now off what is left."""
    elapsed_ns = now_ns - work.since_ns
    work.left -= float(work.rate) * elapsed_ns
    work.left_low -= np.uint64(work.rate) * np.uint64(elapsed_ns)
    work.since_ns = now_ns


@inlined
def set_rate(s: State, work: Records, rate: int, kind: int, owner: int) -> None:
    """Lets the work drain at this rate from now on, with an event of this kind at its end."""
    now_ns = s.clock[0].now_ns
    if work.end_ns == now_ns or work.rate == rate:
        return
    catch_up(work, now_ns)
    work.rate, work.end_ns = rate, NEVER
    if rate:
        work.end_ns = now_ns + duration_ns(work.left, work.left_low, rate)
        at(s, work.end_ns, kind, owner, NONE, False)
