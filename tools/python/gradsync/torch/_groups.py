"""Finds the group over which a wrapper reduces."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from .._errors import UsageError
from .._group import Group
from .._launch import launch_if_complete
from .._start import GroupOptions, init_again, init_apart, options_of_init
from .._torch_start import TorchStore
from ._backend import ProcessGroup
from ._internals import store_of, timeout_of

_default_groups: dict[tuple[int | None, float | None], Group] = {}
# The groups that have the ranks of a process group on another backend, for each device.
_twins: weakref.WeakKeyDictionary[Any, dict[int | None, Group]] = weakref.WeakKeyDictionary()


def _index_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def _options(index: int | None, process_group: Any) -> GroupOptions | None:
    """A script that has given `init_process_group` a long timeout may rely on it during backward."""
    if index in options_of_init or process_group is None or (timeout := timeout_of(process_group)) is None:
        return options_of_init.get(index)
    return GroupOptions(timeout=timeout.total_seconds())


def default_group(device: torch.device | str | int = "cpu") -> Group:
    """The group of all ranks, for tensors on `device`. The first call for a device is collective.

    If `torch.distributed` runs on gradsync, this is the group behind its default process group. Otherwise it has the
    options that `gradsync.init` was last given for that device, and its `rank`, `size` and `store`. A call of `init`
    for fewer ranks than before, or than the launcher started, does not count: pass such a group to the wrapper as
    `process_group`.
    """
    index, world = _index_of(torch.device(device)), dist.group.WORLD
    if isinstance(world, ProcessGroup):
        return world.connections.group_for(torch.device("cpu" if index is None else f"cuda:{index}"))
    options = _options(index, world)
    # Only the timeout calls for a new group, since options such as `log_sink` may differ between ranks.
    key = index, None if options is None else options.timeout
    if key not in _default_groups or _default_groups[key]._closed:
        _default_groups[key] = init_again(index, options)
    return _default_groups[key]


def resolve(given: Any, device: torch.device) -> tuple[Any, Group]:
    """Returns what a wrapper shows as its `process_group` if it is `given` that, and the group with the same ranks."""
    if isinstance(given, Group):
        return given, given
    if given is None and not dist.is_initialized():
        return (group := default_group(device)), group
    if given is not None and not isinstance(given, dist.ProcessGroup):
        raise UsageError("process_group must be a gradsync.Group or a PyTorch process group, and include this rank")
    process_group = dist.group.WORLD if given is None else given
    if isinstance(process_group, ProcessGroup):
        return process_group, process_group.connections.group_for(device)
    rank, size = process_group.rank(), process_group.size()
    launched = launch_if_complete()
    if process_group is dist.group.WORLD and (size > launched.size or (rank, size) == (launched.rank, launched.size)):
        group = default_group(device)
        if (group.rank, group.size) == (rank, size):
            return process_group, group
    twins, index = _twins.setdefault(process_group, {}), _index_of(device)
    if index not in twins:
        store = TorchStore(store_of(process_group), f"gradsync/{device.type}")
        twins[index] = init_apart(index, _options(index, process_group), rank, size, store)
    return process_group, twins[index]


def is_default(process_group: object) -> bool:
    return process_group is dist.group.WORLD or process_group in _default_groups.values()
