"""Runs a group's collectives on tensors of any layout and dtype, and with each of PyTorch's reduction operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp
from torch.utils.dlpack import to_dlpack

from .. import _group
from .._errors import UsageError
from .._group import Group
from ._completer import wait_for_turn
from ._tensors import NATIVE_DTYPES, current_stream, flat_copy, flat_view, overwrite

Tensors = Sequence[torch.Tensor]

_NATIVE_OPS: dict[str, Any] = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}
_FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Started(NamedTuple):
    """An operation that has been issued."""

    work: _group.Work
    finish: Callable[[], None] | None = None
    """Puts the result in the caller's tensors, if the operation does not write them itself. It follows the wait."""

    def wait(self) -> None:
        self.work.wait()
        if self.finish is not None:
            self.finish()


class Exported:
    """`Tensor.__dlpack__` is slow, and rejects a tensor that is not on the current GPU."""

    def __init__(self, flat: torch.Tensor) -> None:
        self._flat = flat

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return to_dlpack(self._flat)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (2, self._flat.get_device()) if self._flat.is_cuda else (1, 0)


def start(group: Group, call: Callable[..., _group.Work], reads: Tensors, writes: Tensors) -> Started:
    """Calls `call(reads, writes, stream=, wait=False)` with flat forms of the tensors, which are copies if need be."""
    for tensor in (*reads, *writes):
        if tensor.layout != torch.strided:
            raise UsageError(f"the tensor is {tensor.layout}, and only all_reduce takes one that is not dense")

    def attempt(view: Callable[[torch.Tensor], torch.Tensor | None]) -> Started:
        sources = [flat_copy(tensor) if (flat := view(tensor)) is None else flat for tensor in reads]
        targets, copied = [], []
        for tensor in writes:
            if (flat := view(tensor)) is None:
                copied.append((tensor, flat := flat_copy(tensor)))
            targets.append(flat)
        stream = current_stream(group.device)
        work = call(list(map(Exported, sources)), list(map(Exported, targets)), stream=stream, wait=False)
        return Started(work, functools.partial(_overwrite_all, copied) if copied else None)

    try:
        return attempt(flat_view)
    except UsageError:
        # The library rejects tensors that overlap, before it has sent anything.
        return attempt(lambda _: None)


def _overwrite_all(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, values in pairs:
        overwrite(tensor, values)


def _name_of(op: Any) -> str:
    for name in _FOLDS:
        if op == getattr(ReduceOp, name):
            return name
    raise UsageError(f"gradsync has no reduction {getattr(op, 'op', op)}; scale the tensor and use SUM")


def _is_native(op: str, tensors: Tensors) -> bool:
    return op in _NATIVE_OPS and all(
        tensor.dtype in NATIVE_DTYPES and (op != "AVG" or tensor.is_floating_point()) for tensor in tensors
    )


def _fold(op: str, terms: torch.Tensor) -> torch.Tensor:
    """Reduces the rows of `terms` in order, so that all ranks get the same bits."""
    if op != "AVG" or terms.is_floating_point() or terms.is_complex():
        total = functools.reduce(_FOLDS[op], terms)
        return total / len(terms) if op == "AVG" else total
    return terms.sum(0).div(len(terms), rounding_mode="trunc").to(terms.dtype)


def _exchange_and_fold(group: Group, op: str, inputs: Tensors, outputs: Tensors, scatters: bool) -> Started:
    """Serves the operators and dtypes that the library does not reduce. It sends as much as an allgather."""
    if op.startswith("B") and any(tensor.is_floating_point() or tensor.is_complex() for tensor in inputs):
        raise UsageError(f"ReduceOp.{op} takes only integers and booleans")
    counts = [tensor.numel() // group.size if scatters else tensor.numel() for tensor in inputs]
    terms = [tensor.new_empty(group.size, count) for tensor, count in zip(inputs, counts, strict=True)]
    started = start(group, group.alltoall if scatters else group.allgather, inputs, terms)

    def finish() -> None:
        _overwrite_all([(output, _fold(op, rows)) for output, rows in zip(outputs, terms, strict=False)])

    return Started(started.work, finish)


def allreduce(group: Group, tensors: Tensors, op: Any) -> Started:
    if not _is_native(name := _name_of(op), tensors):
        return _exchange_and_fold(group, name, tensors, tensors, scatters=False)
    return start(group, lambda _, own, **how: group.allreduce(own, _NATIVE_OPS[name], **how), (), tensors)


def reduce(group: Group, tensors: Tensors, root: int, op: Any) -> Started:
    if not _is_native(name := _name_of(op), tensors):
        return _exchange_and_fold(group, name, tensors, tensors if group.rank == root else (), scatters=False)
    return start(group, lambda _, own, **how: group.reduce(own, root, _NATIVE_OPS[name], **how), (), tensors)


def reduce_scatter(group: Group, outputs: Tensors, inputs: Tensors, op: Any) -> Started:
    for output, whole in zip(outputs, inputs, strict=True):
        if whole.numel() != group.size * output.numel():
            raise UsageError(f"reduce_scatter: the input needs {group.size} times the {output.numel()} of the output")
    if not _is_native(name := _name_of(op), inputs):
        return _exchange_and_fold(group, name, inputs, outputs, scatters=True)
    return start(group, functools.partial(group.reduce_scatter, op=_NATIVE_OPS[name]), inputs, outputs)


def reduce_scatter_list(group: Group, output: torch.Tensor, inputs: Tensors, op: Any) -> Started:
    """The blocks may differ in size from rank to rank."""
    blocks = [tensor.detach().reshape(-1) for tensor in inputs]
    if len({len(block) for block in blocks}) == 1:
        return reduce_scatter(group, [output], [torch.cat(blocks)], op)
    name, terms = _name_of(op), output.new_empty(group.size, output.numel())
    return Started(
        start(group, group.alltoallv, blocks, list(terms)).work, lambda: overwrite(output, _fold(name, terms))
    )


def broadcast(group: Group, tensors: Tensors, root: int) -> Started:
    return start(group, lambda _, own, **how: group.broadcast(own, root, **how), (), tensors)


def allgather_lists(group: Group, outputs: Sequence[Tensors], inputs: Tensors) -> Started:
    """`outputs[i][r]` receives `inputs[i]` of rank r."""
    pairs = list(zip(outputs, inputs, strict=True))
    for parts, own in pairs:
        if len(parts) != group.size or any(part.dtype != own.dtype for part in parts):
            raise UsageError(f"all_gather: the list needs {group.size} tensors of {own.dtype}, one for each rank")
    if len(pairs) == 1 and any(part.numel() != inputs[0].numel() for part in outputs[0]):
        return start(group, lambda own, parts, **how: group.allgatherv(own[0], parts, **how), inputs, outputs[0])
    # An allgatherv would connect every pair of ranks, where this takes a ring or a tree.
    wholes = [own.new_empty(group.size, own.numel()) for own in inputs]
    copied = [pair for parts, whole in zip(outputs, wholes, strict=True) for pair in zip(parts, whole, strict=True)]
    return Started(start(group, group.allgather, inputs, wholes).work, functools.partial(_overwrite_all, copied))


def gather(group: Group, outputs: Tensors, own: torch.Tensor, root: int) -> Started:
    return start(group, lambda read, parts, **how: group.gather(read[0], parts, root, **how), [own], outputs)


def scatter(group: Group, own: torch.Tensor, inputs: Tensors, root: int) -> Started:
    return start(group, lambda parts, written, **how: group.scatter(parts, written[0], root, **how), inputs, [own])


def alltoall(
    group: Group, output: torch.Tensor, whole: torch.Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> Started:
    """The lists give each rank's number of rows. An empty one stands for equal parts."""

    def parts(tensor: torch.Tensor, rows: Sequence[int]) -> Tensors:
        if sum(rows or [len(tensor) // group.size] * group.size) != len(tensor):
            raise UsageError(f"all_to_all: {len(tensor)} rows cannot be split into {list(rows) or group.size} parts")
        return tensor.detach().split(list(rows)) if rows else tensor.detach().tensor_split(group.size)

    # One rank may give sizes where another gives none, so both must issue the same kind of operation.
    return start(group, group.alltoallv, parts(whole, input_rows), parts(output, output_rows))


def send_recv(
    group: Group, sends: Sequence[tuple[torch.Tensor, int]], recvs: Sequence[tuple[torch.Tensor, int]]
) -> Started:
    def call(reads: Sequence[Exported], writes: Sequence[Exported], **how: Any) -> _group.Work:
        to, sources = ([peer for _, peer in pairs] for pairs in (sends, recvs))
        return group.send_recv(list(zip(reads, to, strict=True)), list(zip(writes, sources, strict=True)), **how)

    return start(group, call, [tensor for tensor, _ in sends], [tensor for tensor, _ in recvs])


def sparse_sum(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    """Blocks, and returns the coalesced sum of the ranks' sparse COO tensors, with the same bits on all of them."""
    wait_for_turn(group)
    own = tensor.detach().coalesce()
    indices, values = own.indices().t(), own.values()
    counts = indices.new_empty(group.size)
    start(group, group.allgather, [indices.new_tensor([len(values)])], [counts]).wait()
    sizes = counts.tolist()
    wholes = [part.new_empty(sum(sizes), *part.shape[1:]) for part in (indices, values)]
    for part, whole in zip((indices, values), wholes, strict=True):
        start(group, lambda one, each, **how: group.allgatherv(one[0], each, **how), [part], whole.split(sizes)).wait()
    return torch.sparse_coo_tensor(wholes[0].t(), wholes[1], own.shape, check_invariants=False).coalesce()
