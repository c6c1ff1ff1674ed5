"""Loads NCCL from its wheel, if that is installed.

A process gets one libnccl.so.2, the first that is asked for. PyTorch fails to import with one older than its wheel's.
"""

import ctypes
import sys
from pathlib import Path

for _folder in sys.path:
    if (_library := Path(_folder, "nvidia/nccl/lib/libnccl.so.2")).is_absolute() and _library.exists():
        ctypes.CDLL(str(_library))
        break
