"""What a program that uses PyTorch adds to a rendezvous: `torch.distributed`, its stores, and `mp.spawn`.

Nothing here imports PyTorch unless the program has.
"""

import contextlib
import errno
import os
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from ._errors import GroupError, GroupTimeoutError, UsageError
from ._launch import Launch, launch_if_complete, spawned_as

# The shortest timeout for the other ranks to reach PyTorch's store, since importing PyTorch alone can take seconds.
MIN_TIMEOUT_S = 10

# Rank 0 serves these, so they stay open until the process ends: another rank may already be starting the next group.
_stores_at_master: dict[tuple[str, str, int, int], "TorchStore"] = {}


class TorchStore:
    """Makes a `Store` of one of PyTorch's, and keeps its keys apart from the program's."""

    def __init__(self, store: Any, prefix: str = "gradsync") -> None:
        self._store = _distributed().PrefixStore(prefix, store)

    def set(self, key: str, value: str, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def set_if_absent(self, key: str, value: str, /) -> str:
        return self._store.compare_set(key, "", value).decode()


def _distributed() -> Any:
    """Returns `torch.distributed`, or None if the program has not imported PyTorch or that was built without it."""
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() else None


def is_torch_store(store: object) -> bool:
    return (distributed := _distributed()) is not None and isinstance(store, distributed.Store)


def distributed_size() -> int:
    """The world size of `torch.distributed`, or 0 if that is not initialised."""
    distributed = _distributed()
    return distributed.get_world_size() if distributed is not None and distributed.is_initialized() else 0


def evidence_of_other_ranks() -> str | None:
    """If PyTorch knows of several ranks, says how, for an error message. `mp.spawn` sets no environment variable."""
    if size := distributed_size():
        return f"torch.distributed has {size} ranks" if size > 1 else None
    index, count = spawned_as() or (0, None)
    return f"torch.multiprocessing started this as process {index}" if index or (count or 1) > 1 else None


def complete(rank: int | None, size: int | None, store: Any, timeout_s: float) -> tuple[int | None, int | None, Any]:
    """Adds what only PyTorch knows to the arguments of `init`. The library works out the rest from the variables."""
    if "torch" not in sys.modules:
        return rank, size, store
    needs_store = store is None and not os.environ.get("GRADSYNC_STORE", "").strip()
    if rank is not None or size is not None:
        if needs_store and rank is not None and size is not None and 0 <= rank < size:
            store = _store_for(rank, size, timeout_s)
        return rank, size, store

    launched = launch_if_complete()
    # Under a launcher that sets only PMIx's variables, the world size is not known until MPI has started.
    if launched.launcher == "mpi" and launched.local_size is None and not spawned_as():
        return rank, size, store
    if (size_in_torch := distributed_size()) > launched.size:
        return _distributed().get_rank(), size_in_torch, _store_of_distributed() if store is None else store
    if launched.size == 1 and (evidence := evidence_of_other_ranks()):
        raise UsageError(
            f"init: {evidence}, but nothing gives the ranks, so each process would run alone. "
            "Pass `rank` and `size` to gradsync.init, or initialise torch.distributed first"
        )
    if needs_store and not _has_rendezvous(launched):
        store = _store_for(launched.rank, launched.size, timeout_s)
    return rank, size, store


def _has_rendezvous(launched: Launch) -> bool:
    """Whether the ranks can meet through MPI or the store of torchrun's agent."""
    # The library rejects an agent that is not the launcher, such as one inside each task of srun.
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and launched.launcher != "variables"
    return has_agent or launched.launcher == "mpi"


def _store_for(rank: int, size: int, timeout_s: float) -> TorchStore | None:
    """The store that replaces the one that rank 0 would serve, if there is one."""
    if size == 1:
        return None
    existing = _store_of_distributed() if distributed_size() == size else None
    return existing or _store_at_master(rank, size, timeout_s)


def _store_of_distributed() -> TorchStore | None:
    """`torch.distributed` has no store if it runs on MPI."""
    from .torch._internals import store_of

    return None if _distributed().get_backend() == "mpi" else TorchStore(store_of(_distributed().group.WORLD))


def _store_at_master(rank: int, size: int, timeout_s: float) -> TorchStore | None:
    """PyTorch's store at MASTER_ADDR, which can share its port with `init_process_group`, as gradsync's cannot.

    Returns None if the program has not imported PyTorch, or the variables name no address and port.
    """
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if _distributed() is None or not address or not port or not port.isdecimal() or not 0 < int(port) < 2**16:
        return None
    key = address, port, rank, size
    if key not in _stores_at_master:
        # torchrun chooses MASTER_ADDR itself, and counts on a store that listens on all interfaces.
        serves = rank == 0 and "TORCHELASTIC_RUN_ID" not in os.environ
        with _server_at(address, int(port), size) if serves else contextlib.nullcontext():
            _stores_at_master[key] = TorchStore(_connect(rank, size, max(timeout_s, MIN_TIMEOUT_S)))
    return _stores_at_master[key]


@contextlib.contextmanager
def _server_at(host: str, port: int, size: int) -> Iterator[object]:
    """Makes PyTorch's stores on `port` listen on `host` alone. They share this server, and keep it alive."""
    try:
        family, address = _resolve_own_name(host)
        listener = socket.create_server((address, port), family=family).detach()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise GroupError(f"rank 0 cannot serve the store at {host}: {error}; check MASTER_ADDR") from error
        # The program may have such a server already. If it has not, PyTorch says that the port is in use.
        yield None
        return
    # Debian gives a host's own name the address 127.0.1.1.
    if (
        ip_address(address).is_loopback
        and host not in (address, "localhost")
        and launch_if_complete().local_size != size
    ):
        warnings.warn(
            f'"{host}" is the loopback address {address} here, so ranks on other hosts cannot reach the store. '
            "If there are any, set MASTER_ADDR to this host's IP address",
            stacklevel=1,
        )
    # PyTorch's libuv server accepts a listening socket only from 2.8 on.
    use_libuv = sys.modules["torch"].__version__ >= "2.8" and os.environ.get("USE_LIBUV", "1") == "1"
    server = _distributed().TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=use_libuv,
    )
    yield server


def _resolve_own_name(host: str) -> tuple[socket.AddressFamily, str]:
    """A platform may publish a new host's name a little after the host has started, so this waits for it."""
    give_up_at = time.monotonic() + MIN_TIMEOUT_S
    while True:
        try:
            # IPv4 sorts first.
            family, *_, endpoint = min(socket.getaddrinfo(host, None), key=lambda one: one[0])
            return family, str(endpoint[0])
        except socket.gaierror:
            if time.monotonic() >= give_up_at:
                raise
        time.sleep(0.25)


def _connect(rank: int, size: int, timeout_s: float) -> Any:
    began = time.monotonic()
    try:
        return next(_distributed().rendezvous("env://", rank, size, timeout=timedelta(seconds=timeout_s)))[0]
    except RuntimeError as error:
        if time.monotonic() - began < timeout_s:
            raise GroupError(f"start-up failed in PyTorch's store: {error}") from error
        raise GroupTimeoutError(
            f"start-up timed out in PyTorch's store: {error} (rank 0 listens on MASTER_ADDR as its host resolves it)"
        ) from error
