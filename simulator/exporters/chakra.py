"""A job's ops as MLCommons Chakra execution traces, a file for each rank, as ASTRA-sim takes them.

The network is left to the reader, so a transfer has a size and no duration. The host's launches
are a chain of CPU nodes. Chakra counts whole microseconds, so each duration is the difference of
two rounded running totals, and errors do not add up.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from io import BytesIO
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from schedules.ops import MAIN
from simulator.engine.inputs import to_ns
from simulator.errors import Problem, refuse
from simulator.ops import Groups, Op
from simulator.scenario.read.files import as_unicode
from simulator.simulation.streams import JobPrograms, Ops
from simulator.units import format_bytes
from topologies.network import Ints

_BYTES_PER_OP = 140  # with its launch and a long name
_LONGEST_NAME = 60  # a recorded kernel's may run to thousands of characters
_MOST_BYTES = 50e9
_VERSION = "0.0.4"  # of the schema, as ASTRA-sim's own examples state it
_TYPES = {
    "compute": "COMP_NODE",
    "send": "COMM_SEND_NODE",
    "recv": "COMM_RECV_NODE",
    "to_host": "MEM_STORE_NODE",
    "from_host": "MEM_LOAD_NODE",
}

Needs = tuple[int, ...]  # the ids of nodes
End = tuple[Groups, str]  # a role, and `send`, `recv` or `group`


class _Transfer(NamedTuple):
    """A node that is finished for each rank, as it names the rank's group."""

    node: bytes
    kind: str
    end: End
    number: int  # among the rank's transfers at this end of the group


class _Place(NamedTuple):
    """What a rank's transfers at one end of a role have in common."""

    address: bytes  # the encoded attributes that name its group, or its pair
    peers: frozenset[tuple[Any, str]]  # the programs that it meets, each with its end


class ChakraFiles(Mapping[str, bytes]):
    """The contents of each file by its name. A file is made when it is read."""

    def __init__(self, name: str, programs: JobPrograms) -> None:
        if find_spec("chakra") is None:
            cause = "chakra needs MLCommons' package, mlc-chakra"
            raise refuse("--to", cause, "pip install 'clustersim[chakra]'")
        from chakra.schema.protobuf import et_def_pb2
        from chakra.src.third_party.utils.protolib import encodeMessage

        self.stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:50] or "job"
        self.programs, self._schema, self._encode = programs, et_def_pb2, encodeMessage
        self.groups_file = f"{self.stem}.groups.json"
        self._ranks = {f"{self.stem}.{rank}.et": rank for rank in range(len(programs))}
        self._pieces, self._sizes = cache(self._pieces_of), cache(self._sizes_of)
        self._peers = cache(self._peers_of)
        self._templates: dict[object, tuple[list[bytes], Ints]] = {}
        # ASTRA-sim reads 0 as the group of all ranks.
        self._first_ids, first = {}, 1
        for groups in programs.groups:
            self._first_ids[groups], first = first, first + len(groups.rows)

    @property
    def warnings(self) -> list[Problem]:
        """What the traces leave out."""
        distinct = {each.shared for each in self.programs}
        merges = any(op.transfer and op.transfer.times > 1 for ops in distinct for op in ops())
        cause = (
            "each of the generator's nodes stands for comm_count collectives, whose bytes it sums;"
            " a reader that ignores this counts their latency only once"
        )
        return [*self.programs.warnings, *[Problem("post_training.generation", cause)] * merges]

    def check_room(self, free_bytes: float) -> None:
        """Refuse files that would take half of the free space, or a long time to write."""
        size_bytes = self.programs.op_count * _BYTES_PER_OP
        if size_bytes > min(free_bytes / 2, _MOST_BYTES):
            limit = f"half of the {format_bytes(free_bytes)} that is free there"
            if free_bytes / 2 > _MOST_BYTES:
                limit = f"the limit of {format_bytes(_MOST_BYTES)}"
            cause = (
                f"{len(self.programs):,} ranks with {self.programs.op_count:,} ops would take up to"
                f" {format_bytes(size_bytes)}, which is over {limit}"
            )
            raise refuse("--out", cause, "export fewer GPUs, microbatches, layers or steps")

    def __len__(self) -> int:
        return len(self._ranks) + 1

    def __iter__(self) -> Iterator[str]:
        return iter([*self._ranks, self.groups_file])

    def __getitem__(self, name: str) -> bytes:
        return self._groups_text() if name == self.groups_file else self._trace(self._ranks[name])

    def _groups_text(self) -> bytes:
        distinct = {each.shared for each in self.programs}
        used = {end[0] for each in distinct for end in self._sizes(each) if end[1] == "group"}
        lines = (
            f'  "{number}": {json.dumps(row)}'
            for groups, first in self._first_ids.items()
            if groups in used
            for number, row in enumerate(groups.rows.tolist(), first)
        )
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    def _trace(self, rank: int) -> bytes:
        """A program is encoded once for ranks whose traces differ only in their addresses."""
        shared = self.programs[rank].shared
        places = {end: self._place(rank, *end) for end in self._sizes(shared)}
        key = shared, *((len(each.address), each.peers) for each in places.values())
        if key not in self._templates:
            self._templates[key] = self._template(shared, places)
        template, ends = self._templates[key]
        parts = template.copy()
        addresses = np.array([each.address for each in places.values()], object)
        parts[1::2] = addresses[ends].tolist()
        return b"".join(parts)

    def _place(self, rank: int, groups: Groups, end: str) -> _Place:
        row = groups.places[end == "recv"][rank]
        message = self._schema.Node()
        if end == "group":
            message.attr.add(name="pg_name", string_val=str(self._first_ids[groups] + row))
        else:
            for name, member in zip(("comm_src", "comm_dst"), groups.rows[row].tolist()):
                message.attr.add(name=name, int32_val=member)
        return _Place(message.SerializeToString(), self._peers(groups, row, end == "group"))

    def _peers_of(self, groups: Groups, row: int, is_group: bool) -> frozenset[tuple[Any, str]]:
        shared = (self.programs[rank].shared for rank in groups.rows[row].tolist())
        return frozenset(zip(shared, repeat("group") if is_group else ("send", "recv")))

    def _template(self, shared: Any, places: Mapping[End, _Place]) -> tuple[list[bytes], Ints]:
        """Cut a trace so that every second part is an address, and give each one's place."""
        # Uneven data gives members different sizes. As in a replay, the greatest holds.
        sizes = {
            end: np.max([self._sizes(peer)[end[0], side] for peer, side in place.peers], 0).tolist()
            for end, place in places.items()
        }
        numbers, roles = {end: n for n, end in enumerate(places)}, self.programs.groups
        parts, ends = [self._encoded(self._schema.GlobalMetadata(version=_VERSION))], []
        for piece in self._pieces(shared):
            if isinstance(piece, bytes):
                parts[-1] += piece
                continue
            node, kind, end, number = piece
            groups, address = end[0], places[end].address
            message = self._schema.Node.FromString(node)
            # Chakra's size is the collective's input, which for a gather is one shard.
            shards = groups.rows.shape[1] if kind == "all_gather" else 1
            message.attr.add(name="comm_size", int64_val=max(1, round(sizes[end][number] / shards)))
            message.MergeFromString(address)
            if kind in ("send", "recv"):
                tag = number * len(roles) + roles.index(groups)
                message.attr.add(name="comm_tag", int32_val=tag)
            before, _, after = self._encoded(message).rpartition(address)
            parts[-1:] = parts[-1] + before, address, after
            ends.append(numbers[end])
        return parts, np.array(ends, np.int64)

    def _encoded(self, message: Any) -> bytes:
        out = BytesIO()
        self._encode(out, message)
        return out.getvalue()

    def _sizes_of(self, shared: Any) -> dict[End, list[float]]:
        """The sizes of a program's transfers at each end of each role, in order."""
        sizes = defaultdict(list)
        for op in shared():
            if op.is_transfer and not op.kind.endswith("_host"):
                sizes[op.ranks, _end(op)].append(op.size_bytes)
        return sizes

    def _pieces_of(self, shared: Any) -> list[bytes | _Transfer]:
        """A program's nodes. Those that are the same on all its ranks are already encoded."""
        pieces: list[bytes | _Transfer] = []
        out, counts = BytesIO(), defaultdict[object, int](int)
        for number, (name, op, time_us, needs) in enumerate(_nodes(shared())):
            kind = op.kind if op else "compute"
            node = self._schema.Node(id=number, name=name, duration_micros=time_us, data_deps=needs)
            node.type = getattr(self._schema, _TYPES.get(kind, "COMM_COLL_NODE"))
            node.attr.add(name="is_cpu_op", bool_val=op is None)
            if kind not in _TYPES:
                node.attr.add(name="comm_type", int64_val=getattr(self._schema, kind.upper()))
            if op and op.transfer and op.transfer.times > 1:
                node.attr.add(name="comm_count", int64_val=op.transfer.times)
            if op and kind.endswith("_host"):
                node.attr.add(name="tensor_size", uint64_val=round(op.size_bytes))
            elif op and op.is_transfer and isinstance(op.ranks, Groups):
                end = op.ranks, _end(op)
                own = _Transfer(node.SerializeToString(), kind, end, counts[end])
                pieces += [out.getvalue(), own]
                out, counts[end] = BytesIO(), counts[end] + 1
                continue
            self._encode(out, node)
        return [*pieces, out.getvalue()]


def _end(op: Op) -> str:
    return op.kind if op.kind in ("send", "recv") else "group"


def _us(time_ns: int) -> int:
    return (time_ns + 500) // 1000


def _nodes(ops: Ops) -> list[tuple[str, Op | None, int, Needs]]:
    """Each node's name, op (None on the host), microseconds and needs, with every wait spelt out.

    An op that takes no time has no node, and passes its needs on.
    """
    nodes: list[tuple[str, Op | None, int, Needs]] = []

    def added(name: str, op: Op | None, time_us: int, needs: Needs) -> Needs:
        nodes.append((name, op, time_us, needs))
        return (len(nodes) - 1,)

    ends: dict[Op, Needs] = {}
    last: dict[object, Needs] = {}  # on each stream, and at each end of each role
    host: Needs = ()
    host_ns = host_us = 0
    totals_ns: dict[str, int] = defaultdict(int)

    def rounded_us(stream: str, time_ns: int) -> int:
        totals_ns[stream] += time_ns
        return _us(totals_ns[stream]) - _us(totals_ns[stream] - time_ns)

    for op in ops:
        queues = [op.stream, *[(op.ranks, _end(op))] * op.is_transfer]
        waits = [*(last.get(queue, ()) for queue in queues), *(ends[each] for each in op.after)]
        time_ns = to_ns(op.time_s)
        if op.launch_s is not None:
            # A compute runs while its later kernels are launched.
            launch_ns = to_ns(op.launch_s)
            ready_us = _us(host_ns + max(launch_ns - time_ns * (op.stream == MAIN), 0))
            if ready_us > host_us:
                host, host_us = added("launch", None, ready_us - host_us, host), ready_us
            host_ns += launch_ns
            waits.append(host)
        needs = tuple(sorted(set().union(*waits)))
        if op.is_transfer and op.transfer and op.transfer.delay_s:
            delay_us = rounded_us(op.stream, to_ns(op.transfer.delay_s))
            needs = added(f"before {op.name}", None, delay_us, needs)
        time_us = rounded_us(op.stream, time_ns)
        if time_us or op.is_transfer:
            where = f" ({op.action})" if op.action else ""
            needs = added(as_unicode(op.name[:_LONGEST_NAME]) + where, op, time_us, needs)
        ends[op] = needs
        last |= dict.fromkeys(queues, needs)
        if op.syncs_host:
            host, host_us = needs, _us(host_ns)
    return nodes
