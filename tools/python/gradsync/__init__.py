"""Averages gradients across ranks while backward is still running. For PyTorch, see `gradsync.torch`.

The classes mirror those of the C++ library, and take any tensor that supports DLPack. A stream is a `cudaStream_t` as
an integer, such as PyTorch's `Stream.cuda_stream`, and None is CUDA's default stream.
"""

from . import _nvidia  # noqa: F401  (it must load NCCL before _core does)

# isort: split
from . import _core
from ._arrays import Array, DType, Tensor
from ._errors import Error, FileError, GroupError, GroupTimeoutError, UsageError
from ._group import Divergence, Group, Work
from ._launch import Launch, launch, local_device, local_rank
from ._reducer import UNKNOWN_HOOKS, BucketTiming, GradientNorm, Parameter, Reducer, Step, StepStatistics
from ._start import GroupOptions, Store, init, mpi_group, nccl_group, nccl_group_from_store

__version__, HAS_MPI, HAS_NCCL, HAS_UCX = _core.build()

__all__ = [
    "HAS_MPI",
    "HAS_NCCL",
    "HAS_UCX",
    "UNKNOWN_HOOKS",
    "Array",
    "BucketTiming",
    "DType",
    "Divergence",
    "Error",
    "FileError",
    "GradientNorm",
    "Group",
    "GroupError",
    "GroupOptions",
    "GroupTimeoutError",
    "Launch",
    "Parameter",
    "Reducer",
    "Step",
    "StepStatistics",
    "Store",
    "Tensor",
    "UsageError",
    "Work",
    "init",
    "launch",
    "local_device",
    "local_rank",
    "mpi_group",
    "nccl_group",
    "nccl_group_from_store",
]
