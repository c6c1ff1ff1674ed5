"""The backend "gradsync" of `torch.distributed`. It is written in Python, so nothing links against libtorch."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import HAS_UCX
from .._errors import UsageError
from .._group import Group
from .._launch import local_device
from . import _collectives
from ._backend_base import ProcessGroupBase
from ._collectives import Started, Tensors
from ._connections import Connections
from ._internals import profiled
from ._tensors import current_stream
from ._work import Work, end_later

NAME = "gradsync"

_Message = tuple[torch.Tensor, int]


def _listed(tensors: torch.Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _first_list(lists: Sequence[Any]) -> Tensors:
    """PyTorch nests a list in another for each device of a rank, which the shorthand of a method leaves out."""
    return lists[0] if lists and not isinstance(lists[0], torch.Tensor) else lists


def _op(opts: Any) -> Any:
    """A method's shorthand has the operator in place of the options."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> int:
    return 0 if opts is None else getattr(opts, "rootRank", opts)


class ProcessGroup(ProcessGroupBase):
    """Objects and barriers go through host memory if "cpu" is among `device_types`. Tensors may be on either device."""

    def __init__(self, connections: Connections, device_types: Sequence[str]) -> None:
        super().__init__(connections.rank, connections.size, device_types)
        self.connections = connections
        # The sends and the receives on a GPU that `batch_isend_irecv` has listed so far.
        self._batch: tuple[list[_Message], list[_Message]] | None = None

    def name(self) -> str:
        return NAME

    getBackendName = name

    def allreduce(self, tensors: torch.Tensor | Tensors, opts: Any = None, *, op: Any = None) -> dist.Work:
        tensors, op = _listed(tensors), _op(opts if op is None else op)
        if tensors[0].is_sparse:
            return self._allreduce_sparse(tensors, op)
        return self._run("all_reduce", opts, tensors, _collectives.allreduce, tensors, op)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self.allreduce(tensors, opts)

    def reduce(self, tensors: torch.Tensor | Tensors, opts: Any = None, op: Any = None) -> dist.Work:
        tensors, op = _listed(tensors), _op(op if isinstance(opts, int) else opts)
        return self._run("reduce", opts, tensors, _collectives.reduce, tensors, _root(opts), op)

    def broadcast(self, tensors: torch.Tensor | Tensors, opts: Any = None, *, root: int | None = None) -> dist.Work:
        tensors = _listed(tensors)
        return self._run("broadcast", opts, tensors, _collectives.broadcast, tensors, root or _root(opts))

    def allgather(self, outputs: Sequence[Any], inputs: torch.Tensor | Tensors, opts: Any = None) -> dist.Work:
        lists = [outputs] if isinstance(inputs, torch.Tensor) else outputs
        result = [part for parts in lists for part in parts]
        return self._run("all_gather", opts, result, _collectives.allgather_lists, lists, _listed(inputs))

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [own], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run("all_gather", opts, outputs, lambda g: _collectives.start(g, g.allgather, inputs, outputs))

    def gather(self, outputs: Sequence[Any], inputs: torch.Tensor | Tensors, opts: Any = None) -> dist.Work:
        own, parts = _listed(inputs)[0], _first_list(outputs)
        return self._run("gather", opts, parts or [own], _collectives.gather, parts, own, _root(opts))

    def gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> dist.Work:
        is_root = self.rank() == _root(opts)
        return self.gather(output.detach().view(self.size(), own.numel()).unbind() if is_root else [], own, opts)

    def scatter(self, outputs: torch.Tensor | Tensors, inputs: Sequence[Any], opts: Any = None) -> dist.Work:
        own = _listed(outputs)[0]
        return self._run("scatter", opts, [own], _collectives.scatter, own, _first_list(inputs), _root(opts))

    def reduce_scatter(self, outputs: torch.Tensor | Tensors, inputs: Sequence[Any], opts: Any = None) -> dist.Work:
        own = _listed(outputs)[0]
        start = _collectives.reduce_scatter_list
        return self._run("reduce_scatter", opts, [own], start, own, _first_list(inputs), _op(opts))

    def reduce_scatter_single(self, output: torch.Tensor, whole: torch.Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run("reduce_scatter", opts, outputs, _collectives.reduce_scatter, outputs, inputs, _op(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run("all_to_all", opts, outputs, lambda g: _collectives.start(g, g.alltoallv, inputs, outputs))

    def all_to_all_single(
        self, output: torch.Tensor, whole: torch.Tensor, rows_out: list[int], rows_in: list[int], opts: Any = None
    ) -> dist.Work:
        return self._run("all_to_all", opts, [output], _collectives.alltoall, output, whole, rows_out, rows_in)

    def barrier(self, opts: Any = None) -> dist.Work:
        completer, timeout = self.connections.completer, getattr(opts, "timeout", opts)
        seconds = timeout.total_seconds() if timeout is not None and timeout > timedelta(0) else None
        completer.wait_for_turn()
        group = self.connections.group_for(self._barrier_device(getattr(opts, "device_ids", None)))

        def wait_for_all() -> None:
            group.barrier(stream=current_stream(group.device), timeout=seconds)
            completer.wait_for_copies()

        if group.device is None and getattr(opts, "asyncOp", True):
            return Work(completer, completer.start_issuer(wait_for_all), [])
        with profiled("gradsync:barrier"):
            wait_for_all()
        return Work(completer, None, [])

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.connections.monitored_barrier(timeout)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self._message(tensors[0], peer, tag, is_send=True)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self._message(tensors[0], peer, tag, is_send=False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        if self.size() != 2:
            raise UsageError("gradsync, like NCCL, cannot receive from any rank; give `src`")
        return self.recv(tensors, 1 - self.rank(), tag)

    def start_batch(self) -> None:
        self._batch = [], []

    def end_batch(self) -> dist.Work:
        (sends, recvs), self._batch = self._batch or ([], []), None
        if not sends and not recvs:
            return Work(self.connections.completer, None, [])
        tensors = [tensor for tensor, _ in (*recvs, *sends)]
        return self._run("send_recv", None, tensors, _collectives.send_recv, sends, recvs)

    def abort(self) -> None:
        self.connections.abort("the process group was aborted")

    def shutdown(self) -> None:
        self.connections.close()

    def _run(self, name: str, opts: Any, result: Tensors, start: Callable[..., Started], *arguments: Any) -> dist.Work:
        """Calls `start(group, *arguments)` with the group for the device of `result`."""
        completer = self.connections.completer
        with profiled(f"gradsync:{name}"):
            completer.wait_for_turn()
            group = self.connections.group_for(result[0].device)
            started = start(group, *arguments)
            # PyTorch drops the `Work` of a collective in a batch, and keeps only that of `end_batch`.
            if getattr(opts, "asyncOp", True) and self._batch is None:
                return end_later(completer, started, result, group.device)
            started.wait()
        return Work(completer, None, result, group.device)

    def _allreduce_sparse(self, tensors: Tensors, op: Any) -> dist.Work:
        if op != dist.ReduceOp.SUM:
            raise UsageError("all_reduce of a sparse tensor takes only ReduceOp.SUM")
        group = self.connections.group_for(tensors[0].device)
        with torch.no_grad():
            for tensor in tensors:
                tensor.copy_(_collectives.sparse_sum(group, tensor))
        return Work(self.connections.completer, None, tensors, group.device)

    def _message(self, tensor: torch.Tensor, peer: int, tag: int, is_send: bool) -> dist.Work:
        if not 0 <= peer < self.size():
            raise UsageError(f"there is no rank {peer} in a group of {self.size()}")
        completer, channels = self.connections.completer, self.connections.channels
        if not tensor.is_cuda:
            return Work(
                completer, (channels.send if is_send else channels.recv)(tensor, peer, tag), [tensor], None, peer
            )
        is_alone = self._batch is None
        self._batch = self._batch or ([], [])
        self._batch[0 if is_send else 1].append((tensor, peer))
        return self.end_batch() if is_alone else Work(completer, None, [tensor])

    def _barrier_device(self, device_ids: Sequence[int] | None) -> torch.device:
        if "cpu" in self.device_types:
            return torch.device("cpu")
        if (own := self.connections.gpu()) is not None or device_ids:
            return torch.device("cuda", device_ids[0] if own is None and device_ids else own)
        # Device 0 is also the current one of a script that never sets it.
        return (
            torch.device("cuda", current) if (current := torch.cuda.current_device()) else torch.device(local_device())
        )


_lent: dict[Group, ProcessGroup] = {}


def lend(group: Group) -> ProcessGroup:
    """Returns the process group on `group`, which works without `init_process_group`."""
    if group not in _lent:
        _lent[group] = ProcessGroup(Connections.around(group), ["cpu" if group.device is None else "cuda"])
    return _lent[group]


def _create(options: Any, requested: object) -> ProcessGroup:
    """`install` passes the device types of the backend that it replaces, in place of that backend's options."""
    device_types = requested if isinstance(requested, tuple) else ("cpu", "cuda")
    if not HAS_UCX and "cuda" in device_types and torch.cuda.is_available():
        device_types = ("cuda",)
    connections = Connections(options.store, options.group_rank, options.group_size, options.timeout)
    # Gloo's ranks meet here too. A GPU's group must wait until the script has chosen its device.
    if "cpu" in device_types:
        connections.group_for(torch.device("cpu"))
    chosen = getattr(getattr(options, "process_group", None), "bound_device_id", None)
    if chosen is not None and chosen.type == "cuda":
        connections.group_for(chosen)
    return ProcessGroup(connections, device_types)


def register() -> None:
    if not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
