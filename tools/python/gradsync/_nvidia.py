"""Loads NCCL from its wheel, if that is installed and the process has no NCCL yet.

A process uses the first libnccl.so.2 that it loads, and PyTorch fails to import if that is older than its wheel's.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path


def _load_nccl() -> None:
    wheels = [Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path if os.path.isabs(folder)]
    for name, mode in [("libnccl.so.2", os.RTLD_NOLOAD), *((str(wheel), os.RTLD_LOCAL) for wheel in wheels)]:
        with contextlib.suppress(OSError):
            ctypes.CDLL(name, mode)
            return


_load_nccl()
