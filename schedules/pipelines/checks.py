"""Can someone's own schedule run? Every missing, doubled or misplaced action is named."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

from schedules.pipelines.actions import Action, Orders, Pair, ScheduleItem

Places = dict[Action, tuple[int, int]]  # rank, position


def flaws(orders: Orders, ranks: int, microbatches: int) -> list[str]:
    """Why these orders cannot run, as sentences. Empty if they can."""
    if len(orders) != ranks:
        return [f"it has {len(orders)} rows for {ranks} pipeline ranks"]
    places: Places = {}
    found = [f"rank {rank} has no actions" for rank, order in enumerate(orders) if not order]
    for rank, order in enumerate(orders):
        for position, step in enumerate(order):
            kinds = "".join(action.kind for action in step.actions)
            if isinstance(step, Pair) and kinds not in ("FB", "FI"):
                found.append(f"{step} on rank {rank} does not pair a forward with a backward")
            for action in step.actions:
                if action in places:
                    found.append(
                        f"{action} is doubled: on rank {places[action][0]}, then on rank {rank}"
                    )
                elif action.microbatch >= microbatches:
                    found.append(
                        f"{action} on rank {rank} is beyond the step's {microbatches} microbatches"
                    )
                else:
                    places[action] = rank, position
    stages = sorted({action.stage for action in places})
    if gaps := [stage for stage, there in enumerate(stages) if stage != there]:
        return [*found, f"stage {gaps[0]} is missing altogether"]
    for stage in stages:
        for microbatch in range(microbatches):
            found += _pass_flaws(places, stage, microbatch)
    return found or list(_deadlock(orders, len(stages)))


def _pass_flaws(places: Places, stage: int, microbatch: int) -> Iterator[str]:
    f, b, i, w = (Action(kind, stage, microbatch) for kind in "FBIW")
    halves = [half for half in (i, w) if half in places]
    if b in places and halves:
        yield f"{halves[0]} is doubled: {b} already includes it"
        return
    chain = (f, i, w) if halves else (f, b)
    yield from (f"{action} is missing" for action in chain if action not in places)
    for before, after in pairwise(chain):
        if before in places and after in places:
            (home, first), (rank, second) = places[before], places[after]
            if rank != home:
                yield f"{after} is misplaced: it is on rank {rank}, but {before} is on rank {home}"
            elif second <= first:
                yield f"{after} is misplaced: it does not come after {before} on rank {rank}"


def _deadlock(orders: Orders, stages: int) -> Iterator[str]:
    done: set[tuple[bool, int, int]] = set()
    queues = [deque(order) for order in orders]

    def unmet(step: ScheduleItem) -> Action | None:
        for kind, stage, microbatch in step.actions:
            source = stage - 1 if kind == "F" else stage + 1
            has_source = kind != "W" and 0 <= source < stages
            if has_source and (kind == "F", source, microbatch) not in done:
                return Action(kind, source, microbatch)
        return None

    while ready := [queue for queue in queues if queue and not unmet(queue[0])]:
        for queue in ready:
            while queue and not unmet(queue[0]):
                actions = queue.popleft().actions
                done.update(
                    (a.kind == "F", a.stage, a.microbatch) for a in actions if a.kind != "W"
                )
    waits = [f"rank {r} waits at {q[0]} for {unmet(q[0])}" for r, q in enumerate(queues) if q]
    if waits:
        yield f"it deadlocks: {'; '.join(waits[:8])}{'; …' * (len(waits) > 8)}"
