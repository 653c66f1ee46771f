"""The activations and gradients that pipeline ranks send each other."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from schedules.ops import Transfer
from schedules.pipelines.actions import Action, Orders, placement

Key = tuple[
    bool, int, int
]  # of the action that takes a message: is it a forward, stage, microbatch


class Message(NamedTuple):
    key: Key
    source: Action
    send: Transfer
    receive: Transfer


def key_of(action: Action) -> Key:
    return action.kind == "F", action.stage, action.microbatch


class P2PPlan:
    """Between two ranks, messages travel in the order in which the sender makes them."""

    def __init__(self, orders: Orders, output_bytes: Sequence[int]) -> None:
        @cache
        def ends(offset: int, size_bytes: int, forward: bool) -> tuple[Transfer, ...]:
            return tuple(
                Transfer(
                    name=f"{verb} {'activation' if forward else 'gradient'}",
                    stream=f"{verb} {offset:+d}",
                    kind="send_recv",
                    size_bytes=size_bytes,
                    role=f"pp{offset:+d}",
                    axis="pp",
                    receives=verb == "receive",
                )
                for verb in ("send", "receive")
            )

        rank_of = placement(orders)
        self.sent: dict[Action, Message] = {}
        self.sender: dict[Key, int] = {}
        self.queues: dict[tuple[int, int], list[Message]] = defaultdict(list)  # by (from, to)
        for rank, order in enumerate(orders):
            for action in (a for step in order for a in step.actions if a.kind != "W"):
                kind, stage, microbatch = action
                forward = kind == "F"
                target = stage + 1 if forward else stage - 1
                peer = rank_of.get((target, microbatch), rank)
                if peer != rank:
                    send, receive = ends(peer - rank, output_bytes[min(stage, target)], forward)
                    message = Message((forward, target, microbatch), action, send, receive)
                    self.sent[action] = message
                    self.sender[message.key] = rank
                    self.queues[rank, peer].append(message)

    def pairs(self) -> dict[str, list[tuple[int, int]]]:
        """For each role, the pipeline ranks that send and receive in it."""
        pairs = defaultdict(list)
        for ranks, queue in self.queues.items():
            pairs[queue[0].send.role].append(ranks)
        return pairs
