"""A process group that moves nothing: each peer is taken to hold what this rank holds.

As under NCCL, a blocking call runs on the caller's stream, and any other on the group's own.
Every call is marked in the trace, in the form that docs/recording.md gives.
"""

import json
from collections.abc import Callable, Sequence
from inspect import isfunction
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import record_function

Tensors = Sequence[torch.Tensor]
_CALLS = count(1)


class Work(dist.Work):
    """One call, or a batch of them. It holds their tensors until somebody waits."""

    def __init__(self, marks: list[tuple[int, Any]], outputs: Tensors, held: Any = None) -> None:
        super().__init__()
        self.marks, self.outputs, self.held = marks, list(outputs), held
        self.may_lag = False  # the outputs are right before the group's stream has run

    def is_completed(self) -> bool:
        return all(event is None or event.query() for _, event in self.marks)

    def wait(self, timeout: Any = None) -> bool:
        for number, event in self.marks:
            with record_function(f"standin-wait {number}"):
                if event is not None:
                    torch.cuda.current_stream().wait_event(event)
        self.outputs, self.held = [], None
        return True

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self.outputs)
        if self.may_lag and torch._C._current_graph_task_id() != -1:
            # DDP takes a future for each bucket, and waits only when the backward is over.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        else:
            self.wait()
        return future


class StandIn(dist.ProcessGroup):
    """The methods are PyTorch's, under the names of old and new releases."""

    supports_coalescing, supports_splitting = True, False

    def __init__(self, place: int, members: Sequence[int], name: str) -> None:
        super().__init__(place, len(members))
        self.place, self.members, self.own_name = place, list(members), name
        self.stream: Any = None
        self.batch: list[Work] | None = None
        self.batch_id = 0

    def size(self) -> int:
        return len(self.members)

    def getBackendName(self) -> str:
        return "standin"

    def getGroupName(self) -> str:
        return self.own_name

    group_name = property(getGroupName)

    def _get_backend(self, device: Any) -> "StandIn":
        return self

    def _ignore(self, *_: Any, **__: Any) -> None:
        """There is no connection to set up, time out or close."""

    set_timeout = _set_default_timeout = _add_ephemeral_timeout = shutdown = abort = _ignore
    _set_sequence_number_for_group = monitored_barrier = _ignore

    def _start_coalescing(self, device: Any) -> None:
        self.batch, self.batch_id = [], next(_CALLS)

    def _end_coalescing(self, device: Any) -> Work:
        works, self.batch = self.batch or [], None
        return Work([mark for work in works for mark in work.marks], [], works)

    def _run(
        self,
        kind: str,
        counted: Tensors,
        outputs: Tensors,
        fill: Callable[[], object],
        opts: Any,
        **more: Any,
    ) -> Work:
        """Mark a call, and fill its outputs. nccl-tests would count the bytes of `counted`."""
        ranks, number = sorted(self.members), next(_CALLS)
        blocking = not getattr(opts, "asyncOp", True) and self.batch is None
        label = {
            "group": self.own_name,
            "ranks": len(ranks),
            "stride": ranks[1] - ranks[0] if ranks[1:] else 1,
            "id": number,
            "kind": kind,
            "bytes": sum(tensor.nbytes for tensor in counted),
            "blocking": blocking,
            **more,
            **({} if self.batch is None else {"batch": self.batch_id}),
        }
        on_gpu = any(tensor.is_cuda for tensor in (*counted, *outputs))
        on_host = not on_gpu and torch.cuda.is_initialized()  # Gloo would carry it, and not NCCL
        mark = f"standin{'-host' * on_host} " + json.dumps(label).replace('"', "'")
        event = None
        with torch.no_grad(), record_function(mark):
            if on_gpu:
                event = self._on_stream(fill, blocking)
            else:
                fill()
        # The filling holds the inputs, which must not be freed while the group's stream reads them.
        work = Work([] if blocking or on_host else [(number, event)], outputs, (counted, fill))
        if self.batch is not None:
            self.batch.append(work)
        return work

    def _on_stream(self, fill: Callable[[], object], blocking: bool) -> Any:
        if self.stream is None:
            self.stream, self.tick = torch.cuda.Stream(), torch.zeros(1, device="cuda")
        stream = caller = torch.cuda.current_stream()
        if not blocking:
            stream = self.stream
            stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            fill()
            self.tick.zero_()  # so that every call leaves a kernel on its stream
            return None if blocking else stream.record_event()

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        # Counts and scalars are really summed. Activations would overflow, layer by layer.
        tensors = _listed(tensors)
        is_sum = opts is None or getattr(opts, "reduceOp", opts) == dist.ReduceOp.SUM
        exact = [t for t in tensors if is_sum and (t.numel() == 1 or not t.is_floating_point())]
        exact = [tensor for tensor in exact if tensor.dtype != torch.bool]
        work = self._run(
            "all_reduce", tensors, tensors, lambda: [t.mul_(self.size()) for t in exact], opts
        )
        work.may_lag = not any(tensor.is_cuda for tensor in exact)
        return work

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._rooted("reduce", _listed(tensors), _listed(tensors), lambda: None, opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._rooted("broadcast", _listed(tensors), _listed(tensors), lambda: None, opts)

    def _rooted(self, kind: str, counted: Tensors, outputs: Tensors, fill: Any, opts: Any) -> Work:
        root = self.members[getattr(opts, "rootRank", opts or 0)]
        return self._run(kind, counted, outputs, fill, opts, root=root)

    def barrier(self, opts: Any = None) -> Work:
        """NCCL's barrier reduces one number, and then the host waits for it."""
        on_gpu = torch.cuda.is_initialized()
        flag = [torch.empty(1, dtype=torch.float32, device="cuda" if on_gpu else "cpu")]
        self._run("all_reduce", flag, flag, lambda: None, opts).wait()
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return Work([], [])

    def all_gather_single_coalesced(self, wholes: Tensors, own: Tensors, opts: Any = None) -> Work:
        def fill() -> None:
            for whole, piece in zip(wholes, own):
                rows, row = whole.view(self.size(), piece.numel()), piece.reshape(1, -1)
                if rows[self.place].data_ptr() != row.data_ptr():  # it may lie in its place
                    rows[self.place].copy_(row[0])
                rows[: self.place].copy_(row)
                rows[self.place + 1 :].copy_(row)

        return self._run("all_gather", wholes, wholes, fill, opts)

    def all_gather_single(self, whole: Any, piece: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([whole], [piece], opts)

    def allgather(self, lists: Sequence[Tensors], pieces: Tensors, opts: Any = None) -> Work:
        pairs = [(out, piece) for outs, piece in zip(lists, pieces) for out in outs]
        outputs = [out for out, _ in pairs]
        return self._run("all_gather", outputs, outputs, _copying(pairs), opts)

    def reduce_scatter_single_coalesced(
        self, own: Tensors, wholes: Tensors, opts: Any = None
    ) -> Work:
        pairs = [
            (out, whole.reshape(self.size(), out.numel())[self.place])
            for out, whole in zip(own, wholes)
        ]
        return self._run("reduce_scatter", wholes, own, _copying(pairs), opts)

    def reduce_scatter_single(self, piece: Any, whole: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([piece], [whole], opts)

    def reduce_scatter(self, own: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work:
        pairs = [(out, pieces[self.place]) for out, pieces in zip(own, lists)]
        counted = [piece for pieces in lists for piece in pieces]
        return self._run("reduce_scatter", counted, own, _copying(pairs), opts)

    def gather(self, lists: Sequence[Tensors], own: Tensors, opts: Any = None) -> Work:
        pairs = [(out, own[0]) for outs in lists for out in outs]
        return self._rooted("gather", [own[0]] * self.size(), own, _copying(pairs), opts)

    def scatter(self, own: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Work:
        is_root = bool(lists and lists[0])
        fill = _copying([(own[0], lists[0][self.place])]) if is_root else lambda: _invent(own)
        return self._rooted("scatter", [own[0]] * self.size(), own, fill, opts)

    def all_to_all_single(
        self, output: Any, sent: Any, output_splits: Any, splits: Any, opts: Any = None
    ) -> Work:
        """Each peer sends back what it is sent, so that counts and tokens stay in agreement."""
        row_bytes = sent.nbytes // max(len(sent), 1)
        more = {"splits": [int(rows) * row_bytes for rows in splits]} if splits else {}
        return self._run("all_to_all", [sent], [output], _copying([(output, sent)]), opts, **more)

    def alltoall(self, outputs: Tensors, sent: Tensors, opts: Any = None) -> Work:
        fill, splits = _copying(list(zip(outputs, sent))), [each.nbytes for each in sent]
        return self._run("all_to_all", sent, outputs, fill, opts, splits=splits)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._run("send", tensors, tensors, lambda: None, None, peer=self.members[peer])

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        source = self.members[peer]
        return self._run("recv", tensors, tensors, lambda: _invent(tensors), None, peer=source)

    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


# NCCL's methods are C++, which torch.compile does not trace. It must not trace these either.
for _kind in (Work, StandIn):
    for _name, _method in list(vars(_kind).items()):
        if isfunction(_method) and _name != "__init__":
            setattr(_kind, _name, torch._disable_dynamo(_method))


def _listed(tensors: Any) -> Tensors:
    return [tensors] if torch.is_tensor(tensors) else list(tensors)


def _copying(pairs: Sequence[tuple[Any, Any]]) -> Callable[[], None]:
    """Return what copies each source to its output, cut short or padded with zeros."""

    def fill() -> None:
        for output, source in pairs:
            if output.numel() != source.numel():
                shared = min(output.numel(), source.numel())
                output.view(-1)[shared:].zero_()
                output.view(-1)[:shared].copy_(source.reshape(-1)[:shared])
            elif output.data_ptr() != source.data_ptr():
                output.copy_(source.reshape(output.shape))

    return fill


def _invent(tensors: Tensors) -> None:
    """Fill what only a peer could know. Zeros would send every token to one expert."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            tensor.normal_()
        else:
            tensor.fill_(1)  # to PyTorch's pipelines, this says that the peer knows its shapes
