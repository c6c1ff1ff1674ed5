"""What the launcher says about this process, and which GPU is its own."""

import os
import sys
from typing import NamedTuple

from . import _core
from ._errors import UsageError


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


def launch_if_complete() -> Launch:
    """Like `launch`, but incomplete variables mean no launcher. A script for `mp.spawn` may set only WORLD_SIZE."""
    try:
        return launch()
    except UsageError:
        return Launch("none", 0, 1, None, None)


def spawned_as() -> tuple[int, int | None] | None:
    """The index that `torch.multiprocessing` has given this process and, if it is known, the number of processes."""
    if "torch.multiprocessing.spawn" not in sys.modules:
        return None
    from .torch._internals import spawn_arguments

    return spawn_arguments()


def local_rank() -> int:
    """This process's rank within its host, from the launcher or `mp.spawn`. To choose a GPU, use `local_device`."""
    if (spawned := spawned_as()) and spawned[0] > 0:
        return spawned[0]
    said = launch_if_complete().local_rank
    return int(os.environ.get("LOCAL_RANK", "0")) if said is None else said


def local_device() -> str:
    """The name of this rank's GPU, such as "cuda:1", or "cpu" if it sees none. `init` and `torch.device` accept it."""
    if (torch := sys.modules.get("torch")) is not None:
        # PyTorch may have CUDA where this build has none, or the reverse.
        gpus, launched = torch.cuda.device_count(), launch_if_complete()
        place = launched.rank if launched.local_rank is None and not spawned_as() else local_rank()
        index = place % gpus if gpus else None
    else:
        index = _core.local_device()
    return "cpu" if index is None else f"cuda:{index}"
