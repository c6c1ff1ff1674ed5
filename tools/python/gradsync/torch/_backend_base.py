"""The private and former names by which `torch.distributed` calls a process group that is written in Python."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ._internals import is_registered


def _renamed(name: str) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    return method


class ProcessGroupBase(dist.ProcessGroup):
    """PyTorch's class keeps this state in a C++ backend for each device, which a group in Python does not have."""

    def __init__(self, rank: int, size: int, device_types: Sequence[str]) -> None:
        super().__init__(rank, size)
        self.device_types = tuple(device_types)
        self._name = self._description = ""

    _allgather_base = _renamed("all_gather_single")
    allgather_into_tensor_coalesced = _renamed("all_gather_single_coalesced")
    gather_into_tensor = _renamed("gather_single")
    _reduce_scatter_base = _renamed("reduce_scatter_single")
    reduce_scatter_tensor_coalesced = _renamed("reduce_scatter_single_coalesced")
    alltoall_base = _renamed("all_to_all_single")
    _get_backend_name = _renamed("name")

    def _start_coalescing(self, _device: torch.device) -> None:
        self.start_batch()

    def _end_coalescing(self, _device: torch.device) -> dist.Work:
        return self.end_batch()

    def _get_backend(self, device: torch.device) -> Any:
        options = SimpleNamespace(_timeout=timedelta(seconds=self.connections.timeout_s))
        return SimpleNamespace(
            name=self.name, options=options, supports_splitting=False, supports_coalescing=device.type == "cuda"
        )

    @property
    def _device_types(self) -> list[torch.device]:
        # PyTorch attaches its flight recorder to a new group that has any, and that needs a C++ backend.
        return [torch.device(kind) for kind in self.device_types] if is_registered(self) else []

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


class WorkBase(dist.Work):
    _source_rank = _renamed("source_rank")
