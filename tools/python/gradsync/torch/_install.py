"""Puts gradsync under a script that was written for PyTorch's DDP."""

import functools
import multiprocessing.spawn
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .. import __version__
from ._backend import NAME, ProcessGroup
from ._ddp_base import TorchDDP
from ._internals import intercept_new_groups
from ._wrapper import DistributedDataParallel

_REPLACED = {"gloo": "cpu", "nccl": "cuda"}


class _StandIn(str):
    """The name of the backend that gradsync has replaced, which also equals "gradsync" and prints as that.

    Scripts look the name up to choose a device or an operator, and must go on taking the path they were written for.
    """

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or str.__eq__(NAME, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __str__(self) -> str:
        return NAME

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self[:],)

    __hash__ = str.__hash__


class _InstallOnArrival:
    """Unpickling this calls `install`, before a process from `multiprocessing` imports the script."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return install, ()


def _device_types(backend: str) -> tuple[str, ...] | None:
    """Returns the devices that a script means by `backend`, or None if that is not for gradsync to replace."""
    if backend == dist.Backend.UNDEFINED:
        return ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    names = [pair.rpartition(":")[2] for pair in backend.lower().split(",")]
    return tuple(_REPLACED[name] for name in names) if set(names) <= _REPLACED.keys() else None


@functools.cache
def _announce(what: str) -> None:
    print(f"gradsync {__version__} is in charge of {what}", file=sys.stderr, flush=True)


def _replace_backend(rank: int, backend: str, options: object) -> tuple[str, object]:
    is_world, device_types = not dist.is_initialized(), _device_types(backend)
    if is_world and rank == 0:
        on_gradsync = device_types is not None or backend == NAME
        _announce(f"DistributedDataParallel{' and torch.distributed' if on_gradsync else ''}")
    if backend == NAME and isinstance(world := dist.group.WORLD, ProcessGroup):
        # `new_group` passes on the default group's backend.
        device_types = world.device_types
    return (backend, options) if device_types is None else (NAME, device_types)


def _get_backend(original: Callable[..., str], group: Any = None) -> str:
    name, group = original(group), group or dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        return name
    return _StandIn("nccl" if "cuda" in group.device_types and torch.cuda.is_available() else "gloo")


def _rebind(old: object, new: object) -> None:
    """Replaces `old` in every module that has imported it, other than gradsync's own."""
    for name, module in list(sys.modules.items()):
        names = vars(module) if isinstance(module, types.ModuleType) and name.partition(".")[0] != "gradsync" else {}
        names.update({key: new for key, value in list(names.items()) if value is old})


@functools.cache
def install() -> None:
    """Runs the rest of a PyTorch script on gradsync. Call it on all ranks, before `init_process_group`.

    From then on `DistributedDataParallel` is gradsync's under any name that it has been imported by, and process
    groups on Gloo or NCCL are made on the backend "gradsync". Processes from `mp.spawn` inherit both.
    """
    _rebind(TorchDDP, DistributedDataParallel)
    intercept_new_groups(_replace_backend)
    dist.get_backend = functools.wraps(dist.get_backend)(functools.partial(_get_backend, dist.get_backend))
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"gradsync": _InstallOnArrival()}
    if dist.is_initialized() and dist.get_rank() == 0:
        _announce("DistributedDataParallel")
