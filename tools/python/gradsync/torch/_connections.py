"""The groups and threads behind one process group of `torch.distributed`."""

import atexit
import concurrent.futures
import dataclasses
import itertools
import os
from datetime import timedelta
from typing import Any

import torch

from .. import _lifetime
from .._errors import UsageError
from .._group import Group
from .._start import GroupOptions, init_apart, options_of_init
from .._torch_start import TorchStore
from ._channels import Channels, Route
from ._completer import Completer, completers


class Connections:
    """Has a group for host memory and one for a GPU. Each starts with the first operation that needs it."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size = rank, size
        self.store = store
        self.groups: dict[int | None, Group] = {}
        self.timeout_s = timeout.total_seconds()
        self.completer = Completer(self.timeout_s)
        self.channels = Channels(Route(store, self._options(None), self._check), rank)
        self._monitored_barriers = itertools.count()
        self._is_closed = False
        _open[self] = None

    @classmethod
    def around(cls, group: Group) -> "Connections":
        """Lends a group to PyTorch's own code, for collectives only. Its owner goes on being the one to close it."""
        connections = cls(None, group.rank, group.size, timedelta(seconds=GroupOptions.timeout))
        connections.groups[group.device] = group
        completers.setdefault(group, connections.completer)
        return connections

    def group_for(self, device: torch.device) -> Group:
        if device.type not in ("cpu", "cuda"):
            raise UsageError(f"the tensor is on {device}, but gradsync works on the CPU and CUDA")
        index = None if device.type == "cpu" else device.index
        if (group := self.groups.get(index)) is not None:
            return group
        if self._is_closed or self.store is None:
            raise UsageError(f"this process group has been destroyed, or is not for {device}")
        if index is not None and (own := self.gpu()) is not None:
            raise UsageError(f"the tensor is on {device}, but this rank has used cuda:{own} in the same process group")
        store = TorchStore(self.store, f"gradsync/{device.type}")
        group = self.groups[index] = init_apart(index, self._options(index), self.rank, self.size, store)
        completers[group] = self.completer
        return group

    def gpu(self) -> int | None:
        return next((index for index in self.groups if index is not None), None)

    def monitored_barrier(self, timeout: timedelta) -> None:
        """A barrier with a timeout of its own, which may be shorter than the group's. The store shows who is there."""
        self.completer.wait_for_turn()
        group, prefix = self.group_for(torch.device("cpu")), f"gradsync/monitored/{next(self._monitored_barriers)}/"
        self.store.set(f"{prefix}{self.rank}", "here")
        seconds = timeout.total_seconds()
        barrier = self.completer.start_issuer(lambda: group.barrier(timeout=seconds))
        late = range(0 if concurrent.futures.wait([barrier], seconds).done else self.size)
        if absent := [rank for rank in late if not self.store.check([f"{prefix}{rank}"])]:
            group.abort(f"monitored_barrier timed out after {seconds:g} s: ranks {absent} have not reached it")
        barrier.result()

    def abort(self, reason: str) -> None:
        if not self._is_closed:
            for group in self.groups.values():
                group.abort(reason)
            self.channels.abort(reason)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        _open.pop(self, None)
        self.channels.close()
        self.completer.close()
        while self.groups and self.store is not None:
            self.groups.popitem()[1].close()

    def _check(self) -> None:
        for group in list(self.groups.values()):
            group.check()

    def _options(self, index: int | None) -> GroupOptions:
        return dataclasses.replace(options_of_init.get(index) or GroupOptions(), timeout=self.timeout_s)


_open: dict[Connections, None] = {}


@atexit.register
def _close_all() -> None:
    """Stops the threads while Python can still run them. This comes before the library's own clean-up."""
    _lifetime.abort_all_if_uncaught()
    for connections in reversed(list(_open)):
        connections.close()


os.register_at_fork(after_in_child=_open.clear)
