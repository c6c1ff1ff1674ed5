"""The group that all tests of the PyTorch wrapper share: under mpirun on the CPU, or under torchrun on GPUs."""

import os
import tempfile
import unittest
import uuid
from typing import Any

import gradsync
import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel

ON_GPU = "TORCHELASTIC_RUN_ID" in os.environ
DEVICE = torch.device("cuda", gradsync.local_rank() % torch.cuda.device_count()) if ON_GPU else torch.device("cpu")
GROUP = gradsync.init(DEVICE.index, gradsync.GroupOptions(timeout=60))
RANK = GROUP.rank
OLDEST_TORCH = torch.__version__ < "2.4"


def setUpModule() -> None:
    """Starts Gloo, which the DDP that serves as a reference runs on."""
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The store deletes its own file. If its folder went first, the other rank's store would wait minutes for it.
    name = f"{tempfile.gettempdir()}/gloo-store-{uuid.uuid4().hex}"
    path = torch.tensor(list(name.encode()), dtype=torch.uint8, device=DEVICE)
    GROUP.broadcast(path)
    dist.init_process_group("gloo", f"file://{bytes(path.tolist()).decode()}", rank=RANK, world_size=GROUP.size)
    unittest.addModuleCleanup(dist.destroy_process_group)
    unittest.addModuleCleanup(GROUP.barrier)


def needs_recent_torch(reason: str) -> Any:
    return unittest.skipIf(OLDEST_TORCH, f"in PyTorch 2.3 {reason}")


def wrap(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    options.setdefault("process_group", GROUP)
    return DistributedDataParallel(module, **options)
