"""Creates process groups, and finds the rendezvous that suits the launcher."""

import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol, get_args

from . import _core, _torch_start
from ._arrays import enum_value
from ._errors import UsageError
from ._group import Group
from ._launch import launch_if_complete, local_device

LogLevel = Literal["debug", "info", "warn", "off"]

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK")


@dataclass(frozen=True, kw_only=True)
class GroupOptions:
    timeout: float = 300
    """How long each wait may take, in seconds."""
    check_operations: bool = False
    flight_record_folder: str | os.PathLike[str] = ""
    log_sink: Callable[[LogLevel, int, str], object] | None = None
    """Is called with the level, the rank and the line, from any thread."""
    log_level: LogLevel | None = None
    # Only NCCL groups use the rest.
    min_ctas: int = 0
    max_ctas: int = 0
    max_kernel_blocks: int = 0
    register_memory: bool = True
    blocking_launches: bool = False
    compare_collectives: bool = True


class Store(Protocol):
    """A key-value store that all ranks share. The library's threads may call it for as long as the group lives."""

    def set(self, key: str, value: str, /) -> object: ...
    def get(self, key: str, /) -> str | None:
        """Returns None, without blocking, if the key has no value yet."""


class _NamedDevice(Protocol):
    """An object such as a `torch.device`, whose `str` is the device's name."""

    @property
    def type(self) -> str: ...


Device = int | str | _NamedDevice | None


class _Rendezvous(NamedTuple):
    """The arguments of `init` that say who the ranks are and where they meet. None leaves one to the launcher."""

    rank: int | None = None
    size: int | None = None
    store: Store | str | os.PathLike[str] | None = None


# What `init` was last given, for the PyTorch wrapper's default group. The options are kept for each device.
options_of_init: dict[int | None, GroupOptions] = {}
_last_rendezvous = _Rendezvous()


def _core_options(options: GroupOptions | None) -> SimpleNamespace:
    options = options or GroupOptions()
    fields = SimpleNamespace(**vars(options), timeout_ms=round(min(options.timeout, 1e9) * 1e3))
    fields.flight_record_folder = os.fspath(options.flight_record_folder)
    if options.log_level is not None:
        fields.log_level = enum_value(options.log_level, LogLevel)
    if (sink := options.log_sink) is not None:
        fields.log_sink = lambda level, rank, line: sink(get_args(LogLevel)[level], rank, line)
    return fields


def _cuda_index(device: Device) -> int | None:
    """Returns None for the host."""
    if device is None or hasattr(device, "__index__"):
        return None if device is None else operator.index(device)  # type: ignore[arg-type]
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return None
    if kind != "cuda" or not (index.isdecimal() or index == ""):
        raise UsageError(f"the device is {device!r}, but gradsync works on the CPU and CUDA")
    if index:
        return int(index)
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        return torch.cuda.current_device()
    # Without a GPU, the library's error about device 0 gives the reason.
    return _cuda_index(local_device()) or 0


def _required_cuda_index(device: Device) -> int:
    if (index := _cuda_index(device)) is None:
        raise UsageError(f"the device is {device!r}, but NCCL needs a CUDA device")
    return index


def _start_mpi(communicator: Any, timeout_ms: int) -> int | None:
    if not _core.build()[1]:
        raise UsageError("this gradsync was built without MPI")
    handle = None if communicator is None else communicator.py2f()
    if handle is None and not any(name in os.environ for name in _MPI_RANKS):
        os.environ.setdefault("OMPI_MCA_ess_singleton_isolated", "1")
    _core.mpi_start(handle, _torch_start.evidence_of_other_ranks(), timeout_ms)
    return handle


def mpi_group(device: Device = None, options: GroupOptions | None = None, *, communicator: Any = None) -> Group:
    """A group over shared memory and MPI. `communicator` is mpi4py's; the default initialises MPI and is its world."""
    index, fields = _cuda_index(device), _core_options(options)
    return Group(_core.mpi_group(_start_mpi(communicator, fields.timeout_ms), index, fields))


def nccl_group(device: Device, options: GroupOptions | None = None, *, communicator: Any = None) -> Group:
    """An NCCL group whose rendezvous goes through MPI. `communicator` is as for `mpi_group`."""
    index, fields = _required_cuda_index(device), _core_options(options)
    return Group(_core.nccl_group_from_mpi(_start_mpi(communicator, fields.timeout_ms), index, fields))


def nccl_group_from_store(
    store: Store | str | os.PathLike[str], rank: int, size: int, device: Device, options: GroupOptions | None = None
) -> Group:
    """An NCCL group whose rendezvous goes through `store`, which may be a directory that all ranks share."""
    index, fields = _required_cuda_index(device), _core_options(options)
    return Group(_core.nccl_group_from_store(_core_store(store), rank, size, index, fields))


def _core_store(store: Store | str | os.PathLike[str]) -> Store | str:
    if isinstance(store, str | os.PathLike):
        return os.fspath(store)
    return _torch_start.TorchStore(store) if _torch_start.is_torch_store(store) else store


def core_init_options(
    device: Device,
    options: GroupOptions | None,
    rank: int | None,
    size: int | None,
    store: Store | str | os.PathLike[str] | None,
) -> SimpleNamespace:
    core_store = None if store is None else _core_store(store)
    return SimpleNamespace(
        device=_cuda_index(device), options=_core_options(options), rank=rank, size=size, store=core_store
    )


def _init(index: int | None, options: GroupOptions | None, given: _Rendezvous) -> Group:
    rendezvous = _torch_start.complete(*given, _core_options(options).timeout_ms / 1e3)
    return Group(_core.init(core_init_options(index, options, *rendezvous)))


def init(
    device: Device = None,
    options: GroupOptions | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    store: Store | str | os.PathLike[str] | None = None,
) -> Group:
    """A group of all ranks that the launcher started: over NCCL with a CUDA `device`, and else for host memory.

    `device` is a CUDA device's index, a `torch.device` or its name. A process that no launcher started is a group of
    one. If anything shows other ranks that cannot be reached, this raises `UsageError`.

    Under `mp.spawn` the ranks are those of `torch.distributed`, if that is initialised. Otherwise give both `rank` and
    `size`. `store` replaces the store that the launcher's variables name, and may be a directory that all ranks share
    or a store of `torch.distributed`.
    """
    global _last_rendezvous
    index, given = _cuda_index(device), _Rendezvous(rank, size, store)
    if options is not None:
        options_of_init[index] = options
    group = _init(index, options, given)
    # A group of some of the ranks must not become the wrapper's default.
    if size is None or size >= max(
        launch_if_complete().size, _torch_start.distributed_size(), _last_rendezvous.size or 0
    ):
        _last_rendezvous = given
    return group


def init_again(index: int | None, options: GroupOptions | None) -> Group:
    """Another group of all ranks, which meet as `init` was last told to."""
    return _init(index, options, _last_rendezvous)


def init_apart(index: int | None, options: GroupOptions | None, rank: int, size: int, store: Store) -> Group:
    """A group that has no bearing on `init_again`."""
    return _init(index, options, _Rendezvous(rank, size, store))
