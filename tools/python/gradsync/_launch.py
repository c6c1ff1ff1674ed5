"""What the launcher says about this process, and which GPU is its own."""

import os
import re
import sys
from typing import NamedTuple

from . import _core

# It is read on import, because a program may set the variable itself later, from its local rank.
_GIVEN_ONE_GPU = re.fullmatch(r"\d+|(GPU|MIG)-[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")) is not None


class Launch(NamedTuple):
    launcher: str
    """One of "mpi", "gradsync run", "torchrun", "slurm", "another mpi", "variables" and "none"."""
    rank: int
    size: int
    local_rank: int | None
    """This process's rank within its host, if the launcher says."""
    local_size: int | None
    """The number of ranks on this host, if the launcher says."""


def launch() -> Launch:
    """Reads the launcher's variables, and starts nothing. Raises `UsageError` if they are malformed or incomplete."""
    return Launch(*_core.launch())


def spawned_as() -> tuple[int, int | None] | None:
    """The index that `torch.multiprocessing` has given this process and, if it is known, the number of processes."""
    if "torch.multiprocessing.spawn" not in sys.modules:
        return None
    from .torch._internals import spawn_arguments

    return spawn_arguments()


def _spawn_index() -> int:
    return (spawned_as() or (0, None))[0]


def local_rank() -> int:
    """This process's rank among those of its host that see the same GPUs, which makes it the index of its own.

    That is the local rank from the launcher or `mp.spawn`, or 0 if the process was started with only one GPU in
    `CUDA_VISIBLE_DEVICES`. To pick one process on each host, use `launch().local_rank`.
    """
    if _GIVEN_ONE_GPU:
        return 0
    if index := _spawn_index():
        return index
    said = launch().local_rank
    return int(os.environ.get("LOCAL_RANK", "0")) if said is None else said


def local_device() -> str:
    """The name of this rank's GPU, such as "cuda:1", or "cpu" if it sees none. `init` and `torch.device` accept it."""
    index = _core.local_device()
    if index is None:
        return "cpu"
    if spawn_index := _spawn_index():
        index = spawn_index % max(sys.modules["torch"].cuda.device_count(), 1)
    return f"cuda:{index}"
