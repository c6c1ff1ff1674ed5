"""Starting a group."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, Protocol, get_args

from . import _core, _lifetime
from ._arrays import number_of
from ._errors import UsageError
from ._group import Group

LogLevel = Literal["debug", "info", "warn", "off"]

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_OTHER_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


@dataclass(frozen=True, kw_only=True)
class GroupOptions:
    timeout: float = 300
    """The limit of each wait, in seconds."""
    check_operations: bool = False
    flight_record_folder: str | os.PathLike[str] = ""
    log_sink: Callable[[LogLevel, int, str], object] | None = None
    """Takes the level, the rank and the line, on any thread."""
    log_level: LogLevel | None = None
    # For NCCL.
    min_ctas: int = 0
    max_ctas: int = 0
    max_kernel_blocks: int = 0
    register_memory: bool = True
    blocking_launches: bool = False
    compare_collectives: bool = True


class Store(Protocol):
    """Text by key, for all ranks. It is called from the library's threads for as long as the group lives."""

    def set(self, key: str, value: str, /) -> object: ...
    def get(self, key: str, /) -> str | None:
        """None at once if there is no value yet."""


class _TorchStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: str, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


def _for_core(options: GroupOptions | None) -> SimpleNamespace:
    options = options or GroupOptions()
    fields = SimpleNamespace(**vars(options), timeout_ms=round(min(options.timeout, 1e9) * 1e3))
    _lifetime.note_timeout(fields.timeout_ms)
    fields.flight_record_folder = os.fspath(options.flight_record_folder)
    if options.log_level is not None:
        fields.log_level = number_of(options.log_level, LogLevel)
    if (sink := options.log_sink) is not None:
        fields.log_sink = lambda level, rank, line: sink(get_args(LogLevel)[level], rank, line)
    return fields


def _under_mpi_launcher() -> bool:
    return any(name in os.environ for name in _MPI_RANKS)


def _start_mpi(communicator: Any) -> int | None:
    if not _core.build()[1]:
        raise UsageError("this gradsync was built without MPI")
    if communicator is not None:
        return communicator.py2f()
    if not _under_mpi_launcher():
        # Each process would be a group of one, and train on alone.
        for name in _OTHER_SIZES:
            if os.environ.get(name, "1") != "1":
                raise UsageError(
                    f"{name} is {os.environ[name]}, but MPI's launcher did not start this process. "
                    "Use mpirun; torchrun works only with a GPU for each rank"
                )
        os.environ.setdefault("OMPI_MCA_ess_singleton_isolated", "1")
    _lifetime.start_mpi()
    return None


def local_rank() -> int:
    """This process's rank within its host, by its launcher, which is the usual number of its GPU."""
    return next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 0)


def mpi_group(device: int | None = None, options: GroupOptions | None = None, *, communicator: Any = None) -> Group:
    """Over shared memory and MPI. `communicator` is mpi4py's; by default MPI is started, and all ranks take part."""
    return Group(_core.mpi_group(_start_mpi(communicator), device, _for_core(options)))


def nccl_group(device: int, options: GroupOptions | None = None, *, communicator: Any = None) -> Group:
    """Over NCCL, meeting through MPI as `mpi_group` does."""
    return Group(_core.nccl_group_from_mpi(_start_mpi(communicator), device, _for_core(options)))


def nccl_group_from_store(
    store: Store | str | os.PathLike[str], rank: int, size: int, device: int, options: GroupOptions | None = None
) -> Group:
    """Over NCCL, meeting through `store` or through a directory that all ranks share."""
    if isinstance(store, str | os.PathLike):
        return Group(_core.nccl_group_from_directory(os.fspath(store), rank, size, device, _for_core(options)))
    return Group(_core.nccl_group_from_store(store.set, store.get, rank, size, device, _for_core(options)))


def init(device: int | None = None, options: GroupOptions | None = None) -> Group:
    """A group of all ranks that mpirun or torchrun started: over NCCL with a CUDA `device`, and else over MPI.

    A process that no launcher started is a group of one.
    """
    if device is None:
        return mpi_group(None, options)
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        return nccl_group(device, options)
    import torch.distributed

    store, rank, size = next(torch.distributed.rendezvous("env://"))
    return nccl_group_from_store(_TorchStore(store), rank, size, device, options)
