"""Checks and broadcasts the parameters and buffers that are replicated on all ranks."""

import hashlib
import itertools
import operator
from collections.abc import Iterable, Mapping

import torch

from .._errors import UsageError
from .._group import Group
from . import _tensors
from ._contents import are_same
from ._internals import ignored_names, in_functional_call

Named = dict[str, torch.Tensor]


def _in_name_order(named: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    return sorted(named, key=operator.itemgetter(0))


class Replica:
    """Ranks match their tensors by name. A tensor is not replicated if all its names are on DDP's ignore list."""

    def __init__(self, module: torch.nn.Module, never_ignored: Iterable[str] = ()) -> None:
        self._module = module
        self._never_ignored = set(never_ignored)
        self.ignored = ignored_names(module) - self._never_ignored
        # The parameters that have been registered. Holding them keeps their ids from being reused.
        self._known: dict[int, torch.Tensor] = {}
        self._seen_buffers: list[torch.Tensor] = []
        self._buffers: Named = {}
        self._broadcast = _tensors.Broadcast([])

    def set_module(self, module: torch.nn.Module) -> None:
        """The user may have put another module in the wrapper."""
        if module is not self._module:
            self._module, self.ignored = module, ignored_names(module) - self._never_ignored

    def parameters(self) -> Named:
        return self._replicated(self._module.named_parameters(remove_duplicate=False))

    def buffers(self) -> Named:
        return self._replicated(_in_name_order(self._module.named_buffers(remove_duplicate=False)))

    def sparse_parameters(self) -> set[int]:
        """The ids of the tables whose gradients are sparse."""
        tables = (one for one in self._module.modules() if isinstance(one, torch.nn.Embedding | torch.nn.EmbeddingBag))
        return {id(table.weight) for table in tables if table.sparse}

    def check(self) -> torch.device | None:
        """Rejects what cannot be synchronised. Returns the one device of all tensors, if there are any."""
        named = self.parameters() | self.buffers()
        first: tuple[str, torch.device] | None = None
        for name, tensor in named.items():
            _check_tensor(name, tensor)
            first = first or (name, tensor.device)
            if tensor.device != first[1]:
                raise UsageError(
                    f"{first[0]!r} is on {first[1]} and {name!r} on {tensor.device}, but a rank has one device"
                )
        return None if first is None else first[1]

    def knows(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._known

    def register_parameters(self, group: Group, sync: bool) -> None:
        """With `sync` this is collective, and broadcasts from rank 0 each parameter that is seen for the first time."""
        named = self._replicated(_in_name_order(self._module.named_parameters(remove_duplicate=False)))
        if sync:
            new = {name: parameter for name, parameter in named.items() if not self.knows(parameter)}
            _require_same(group, new, "parameters")
            if _tensors.compare(group, list(new.values())):
                _tensors.Broadcast(list(new.values())).run(group)
        self._known = {id(parameter): parameter for parameter in named.values()}

    def sync_buffers(self, group: Group, seen: list[torch.Tensor], root: int = 0) -> None:
        """Collective. `seen` are the buffers from the module's `Contents`, and the same list until they change."""
        changed = seen is not self._seen_buffers and not are_same(seen, self._seen_buffers)
        if changed and not in_functional_call():
            buffers = self.buffers()
            if list(buffers) != list(self._buffers):
                _require_same(group, buffers, "buffers")
            self._remember_buffers(seen, buffers)
        if self._buffers:
            self._broadcast.run(group, root)

    def sync_first_buffers(self, group: Group, seen: list[torch.Tensor]) -> None:
        """Collective, even for a rank that has no buffers."""
        self._remember_buffers(seen, self.buffers())
        _require_same(group, self._buffers, "buffers")
        self.sync_buffers(group, seen)

    def sync_parameters(self, group: Group, root: int) -> None:
        _tensors.Broadcast([parameter for _, parameter in _in_name_order(self.parameters().items())]).run(group, root)

    def _remember_buffers(self, seen: list[torch.Tensor], buffers: Named) -> None:
        self._seen_buffers, self._buffers = seen, buffers
        self._broadcast = _tensors.Broadcast(list(buffers.values()))

    def _replicated(self, named: Iterable[tuple[str, torch.Tensor]]) -> Named:
        """Leaves out the ignored names, and keeps only the first remaining name of a tied tensor."""
        first: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in named:
            if name not in self.ignored:
                first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f"{name!r} is not initialised yet; run a forward pass before wrapping a lazy module")
    if hasattr(tensor, "device_mesh"):
        raise UsageError(f"{name!r} is a DTensor, but gradsync takes only tensors that each rank holds whole")
    if tensor.layout != torch.strided:
        raise UsageError(f"{name!r} is {tensor.layout}, but gradsync takes dense tensors and not sparse ones")
    if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and tensor.dtype not in _tensors.DTYPES:
        raise UsageError(
            f"{name!r} is {tensor.dtype}, but gradsync takes floating-point and complex types of 16 bits or more"
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise UsageError(f"{name!r} is on {tensor.device}, but gradsync works on the CPU and CUDA")


def _require_same(group: Group, named: Mapping[str, torch.Tensor], what: str) -> None:
    """Collective. All ranks raise unless they have the same names, shapes and dtypes."""
    device, stream = _tensors.device_of(group), _tensors.current_stream(group.device)
    lines = [f"{name!r} ({tensor.dtype}, {list(tensor.shape)})" for name, tensor in named.items()]
    text = "\n".join(lines).encode()
    if _tensors.compare(group, [torch.tensor(list(hashlib.sha256(text).digest()), device=device)]) is None:
        return
    size = torch.tensor([len(text)], device=device)
    group.allreduce(size, "max", stream=stream)
    own = torch.tensor(list(text.ljust(int(size))), dtype=torch.uint8, device=device)
    texts = own.new_empty(group.size, len(own))
    group.allgather(own, texts, stream=stream)
    tables = [set(bytes(row).decode().rstrip().splitlines()) for row in texts.tolist()]
    rank, other = next((a, b) for a, b in itertools.permutations(range(group.size), 2) if tables[a] - tables[b])
    raise UsageError(
        f"the ranks' {what} differ: rank {rank} has {min(tables[rank] - tables[other])}, and rank {other} has not"
    )
