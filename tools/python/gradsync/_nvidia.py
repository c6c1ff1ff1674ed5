"""Loads NCCL from its wheel, if that is installed.

A process uses the first libnccl.so.2 that it loads, and PyTorch fails to import if that is older than its wheel's.
"""

import ctypes
import sys
from pathlib import Path

for _folder in sys.path:
    if (_library := Path(_folder, "nvidia/nccl/lib/libnccl.so.2")).is_absolute() and _library.exists():
        ctypes.CDLL(str(_library))
        break
