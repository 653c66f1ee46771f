"""A time that no order can beat."""

from math import gcd, inf

from schedules.pipelines.search.problem import OrderProblem


def lower_bound_ns(problem: OrderProblem) -> float:
    """The largest of each rank's bounds. It is infinite if a lone microbatch does not fit."""
    if not problem.fits(problem.one_at_a_time()):
        return inf
    return max(_of_rank(problem, rank) for rank in range(len(problem.passes_of)))


def _of_rank(problem: OrderProblem, rank: int) -> float:
    time_ns, kept, start_ns = problem.time_ns, problem.kept_bytes, problem.earliest_ns
    own, count, room = problem.passes_of[rank], problem.microbatches, problem.room_bytes[rank]
    forwards = [n for n in own if n % 3 == 0]
    first, last = forwards[0], forwards[-1]
    end_ns = start_ns[2] + time_ns[2]  # of a lone microbatch

    # Until the first backward arrives, the rank can run only the forwards that it has room for.
    warmup_ns = _most_time_ns([(kept[n], time_ns[n]) for n in forwards], count, room)
    idle_first_ns = max(start_ns[first], start_ns[last + 1] - warmup_ns)
    # After its last forward, it can run only the backwards of what it holds, while the last
    # microbatch goes down the pipeline and comes back.
    held = [(kept[n] + min(0, kept[n + 1]), time_ns[n + 1] + time_ns[n + 2]) for n in forwards]
    drain_ns = end_ns - start_ns[last] - time_ns[last]
    idle_last_ns = max(0, drain_ns - _most_time_ns(held, count, room))
    if warmup_ns < count * sum(time_ns[n] for n in forwards):
        idle_ns = idle_first_ns + idle_last_ns
    else:  # all forwards may run in the warm-up, and then the two waits may be the same one
        idle_ns = max(idle_first_ns, start_ns[first] + idle_last_ns)
    by_work = count * sum(time_ns[n] for n in own) + idle_ns

    # Each pass takes its microbatches in turn, and the last has the rest of its way to go.
    by_pass = max(
        (start_ns[n] + time_ns[n] if n % 3 == 2 else end_ns) + (count - 1) * time_ns[n] for n in own
    )

    # Each microbatch holds its memory at least from its forward to its backward (Little's law).
    byte_ns = sum(
        kept[n] * (start_ns[n + 2] - start_ns[n]) + (kept[n] + kept[n + 1]) * time_ns[n + 2]
        for n in forwards
    )
    by_memory = start_ns[first] + count * byte_ns / room if room else 0
    return max(by_work, by_pass, by_memory)


def _most_time_ns(passes: list[tuple[int, int]], count: int, room: float) -> float:
    """The most time that passes, `count` of each size and time, can take within the room."""
    if (unit := gcd(*(size for size, _ in passes))) and room < inf:
        room -= room % unit
    total_ns = 0.0
    for size, time_ns in sorted(passes, key=lambda each: each[0] / each[1]):
        taken = min(count, room / size) if size > 0 else count
        total_ns, room = total_ns + taken * time_ns, room - taken * size
    return total_ns
