"""Creates process groups, and finds the rendezvous that suits the launcher."""

import operator
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Literal, Protocol, get_args

from . import _core, _lifetime
from ._arrays import enum_value
from ._errors import GroupError, GroupTimeoutError, UsageError
from ._group import Group

LogLevel = Literal["debug", "info", "warn", "off"]

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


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


# The options that `init` was last given for each device. The PyTorch wrapper's default group uses them.
options_of_init: dict[int | None, GroupOptions] = {}


class Store(Protocol):
    """A key-value store that all ranks share. The library's threads call it for as long as the group lives."""

    def set(self, key: str, value: str, /) -> object: ...
    def get(self, key: str, /) -> str | None:
        """Returns None, without blocking, if the key has no value yet."""


class _NamedDevice(Protocol):
    """An object such as a `torch.device`, whose `str` is the device's name."""

    @property
    def type(self) -> str: ...


Device = int | str | _NamedDevice | None


class _TorchStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: str, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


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
    return torch.cuda.current_device() if torch is not None and torch.cuda.is_available() else local_rank()


def _required_cuda_index(device: Device) -> int:
    if (index := _cuda_index(device)) is None:
        raise UsageError(f"the device is {device!r}, but NCCL needs a CUDA device")
    return index


def _evidence_from_torch() -> str | None:
    """If PyTorch knows of several ranks, says how, for an error message. `mp.spawn` sets no environment variable."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        size = distributed.get_world_size()
        return f"torch.distributed has {size} ranks" if size > 1 else None
    if "torch.multiprocessing.spawn" not in sys.modules:
        return None
    from .torch._internals import spawn_index

    index = spawn_index()
    return f"torch.multiprocessing started this as process {index}" if index else None


def _start_mpi(communicator: Any, timeout_ms: int) -> int | None:
    if not _core.build()[1]:
        raise UsageError("this gradsync was built without MPI")
    handle = None if communicator is None else communicator.py2f()
    if handle is None and not any(name in os.environ for name in _MPI_RANKS):
        os.environ.setdefault("OMPI_MCA_ess_singleton_isolated", "1")
    _core.mpi_start(handle, _evidence_from_torch(), max(timeout_ms, _lifetime.MIN_TIMEOUT_MS))
    return handle


def _torch_variables_describe_the_job() -> bool:
    """A cluster platform may set RANK and WORLD_SIZE to count its containers, and run another launcher in them."""
    size = os.environ.get("WORLD_SIZE", "")
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ or not size.isdecimal():
        return False
    if int(size) == 1:
        return not (_core.evidence_of_other_ranks() or _evidence_from_torch())
    return int(size) >= int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1"))


def _torch_rendezvous(timeout_ms: int) -> tuple[Store, int, int]:
    import torch.distributed

    limit = timedelta(milliseconds=max(timeout_ms, _lifetime.MIN_TIMEOUT_MS))
    began = time.monotonic()
    try:
        store, rank, size = next(torch.distributed.rendezvous("env://", timeout=limit))
    except RuntimeError as error:
        if time.monotonic() - began < limit.total_seconds():
            raise GroupError(f"start-up failed in PyTorch's store: {error}") from error
        raise GroupTimeoutError(f"start-up timed out in PyTorch's store: {error}") from error
    return _TorchStore(store), rank, size


def local_rank() -> int:
    """This process's rank within its host, as set by the launcher. It is usually the index of its GPU."""
    return next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 0)


def mpi_group(device: Device = None, options: GroupOptions | None = None, *, communicator: Any = None) -> Group:
    """A group over shared memory and MPI. `communicator` is mpi4py's; the default initialises MPI and is its world."""
    index, fields = _cuda_index(device), _core_options(options)
    with _lifetime.starting(fields.timeout_ms):
        return Group(_core.mpi_group(_start_mpi(communicator, fields.timeout_ms), index, fields))


def nccl_group(device: Device, options: GroupOptions | None = None, *, communicator: Any = None) -> Group:
    """An NCCL group whose rendezvous goes through MPI. `communicator` is as for `mpi_group`."""
    index, fields = _required_cuda_index(device), _core_options(options)
    with _lifetime.starting(fields.timeout_ms):
        return Group(_core.nccl_group_from_mpi(_start_mpi(communicator, fields.timeout_ms), index, fields))


def nccl_group_from_store(
    store: Store | str | os.PathLike[str], rank: int, size: int, device: Device, options: GroupOptions | None = None
) -> Group:
    """An NCCL group whose rendezvous goes through `store`, which may be a directory that all ranks share."""
    index, fields = _required_cuda_index(device), _core_options(options)
    with _lifetime.starting(fields.timeout_ms):
        if isinstance(store, str | os.PathLike):
            return Group(_core.nccl_group_from_directory(os.fspath(store), rank, size, index, fields))
        return Group(_core.nccl_group_from_store(store.set, store.get, rank, size, index, fields))


def init(device: Device = None, options: GroupOptions | None = None) -> Group:
    """A group of all ranks that mpirun or torchrun started: over NCCL with a CUDA `device`, and else over MPI.

    `device` is a CUDA device's index, a `torch.device` or its name. A process that no launcher started is a group of
    one. If a launcher or torch.distributed knows of other ranks that cannot be reached, this raises `UsageError`.
    """
    index = _cuda_index(device)
    if options is not None:
        options_of_init[index] = options
    if index is None:
        return mpi_group(None, options)
    if not _torch_variables_describe_the_job():
        return nccl_group(index, options)
    store, rank, size = _torch_rendezvous(_core_options(options).timeout_ms)
    return nccl_group_from_store(store, rank, size, index, options)
