"""What a program that uses PyTorch adds to a rendezvous: `torch.distributed`, its stores, and `mp.spawn`.

Nothing here imports PyTorch unless the program has.
"""

import os
import sys
import time
from datetime import timedelta
from typing import Any

from ._errors import GroupError, GroupTimeoutError
from ._launch import Launch, spawned_as

# The shortest timeout for the other ranks to reach PyTorch's store, since importing PyTorch alone can take seconds.
MIN_TIMEOUT_S = 10

# Rank 0 serves these, so they stay open until the process ends: another rank may already be starting the next group.
_stores_at_master: dict[tuple[str, str, int, int], "TorchStore"] = {}


class TorchStore:
    """Makes a `Store` of one of PyTorch's, and keeps its keys apart from the program's."""

    def __init__(self, store: Any) -> None:
        self._store = _distributed().PrefixStore("gradsync", store)

    def set(self, key: str, value: str, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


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


def rank_0_would_serve(launched: Launch) -> bool:
    """Whether the ranks have neither MPI nor a launcher's store to meet through."""
    if "GRADSYNC_STORE" in os.environ or launched.launcher == "mpi":
        return False
    return launched.launcher != "torchrun" or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def rendezvous_of_distributed() -> tuple[int, int, TorchStore | None]:
    """The rank, the world size and the store of `torch.distributed`, which has no store if it runs on MPI."""
    from .torch._internals import default_store

    distributed = _distributed()
    store = None if distributed.get_backend() == "mpi" else TorchStore(default_store())
    return distributed.get_rank(), distributed.get_world_size(), store


def store_at_master(rank: int, size: int, timeout_s: float) -> TorchStore | None:
    """PyTorch's store at MASTER_ADDR, which can share its port with `init_process_group`, as gradsync's cannot.

    Returns None if the program has not imported PyTorch, or the variables name no address and port.
    """
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if _distributed() is None or not address or not port or not port.isdecimal() or not 0 < int(port) < 2**16:
        return None
    key = address, port, rank, size
    if key not in _stores_at_master:
        _stores_at_master[key] = TorchStore(_connect(rank, size, max(timeout_s, MIN_TIMEOUT_S)))
    return _stores_at_master[key]


def _connect(rank: int, size: int, timeout_s: float) -> Any:
    began = time.monotonic()
    try:
        return next(_distributed().rendezvous("env://", rank, size, timeout=timedelta(seconds=timeout_s)))[0]
    except RuntimeError as error:
        if time.monotonic() - began < timeout_s:
            raise GroupError(f"start-up failed in PyTorch's store: {error}") from error
        raise GroupTimeoutError(f"start-up timed out in PyTorch's store: {error}") from error
