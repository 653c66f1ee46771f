"""The activations and gradients that pipeline ranks send each other."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import NamedTuple, Self

from schedules.ops import Transfer
from schedules.pipelines.actions import Action, Orders, placement

Key = tuple[bool, int, int]  # the action that needs a message: is a forward, stage, microbatch


class Message(NamedTuple):
    """An activation or a gradient on its way to another pipeline rank."""

    key: Key
    source: Action
    send: Transfer
    receive: Transfer


class P2PPlan:
    """A pipeline's sends and receives. Between two ranks, they go in the sender's order."""

    def __init__(self, orders: Orders, output_bytes: Sequence[Sequence[int]]) -> None:
        """`output_bytes` has the size of each stage's output, for each microbatch."""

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
                    size_bytes = output_bytes[microbatch][min(stage, target)]
                    send, receive = ends(peer - rank, size_bytes, forward)
                    message = Message((forward, target, microbatch), action, send, receive)
                    self.sent[action] = message
                    self.sender[message.key] = rank
                    self.queues[rank, peer].append(message)

    def forwards_only(self) -> Self:
        """The same plan without its gradients."""
        plan = copy(self)
        plan.queues = {
            ranks: [each for each in queue if each.source.kind == "F"]
            for ranks, queue in self.queues.items()
        }
        return plan

    def pairs(self) -> dict[str, list[tuple[int, int]]]:
        """The pipeline ranks that send and receive in each role."""
        pairs = defaultdict(list)
        for ranks, queue in self.queues.items():
            pairs[queue[0].send.role].append(ranks)
        return pairs
