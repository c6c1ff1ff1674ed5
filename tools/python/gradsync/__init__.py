"""Averages gradients across ranks while backward is still running. For PyTorch, see `gradsync.torch`.

The classes mirror those of the C++ library, and take any tensor that supports DLPack. A stream is a `cudaStream_t` as
an integer, such as PyTorch's `Stream.cuda_stream`, and None is CUDA's default stream.
"""

from . import _nvidia  # noqa: F401  (it must load NCCL before _core does)

# isort: split
from . import _core
from ._arrays import Array, DType, Tensor
from ._comm_hook import CommHook, GradBucket
from ._elastic import ElasticJob, Turn
from ._errors import Error, FileError, GroupError, GroupTimeoutError, UsageError
from ._group import Divergence, Group, Work
from ._launch import Launch, launch, local_device, local_rank
from ._parameters import UNKNOWN_HOOKS, Parameter, element_shard, parameter_owners
from ._reducer import BucketTiming, GradientNorm, ReducedBucket, Reducer, SparseRows, Step, StepStatistics
from ._start import GroupOptions, Store, init, mpi_group, nccl_group, nccl_group_from_store

__version__, HAS_MPI, HAS_NCCL, HAS_UCX = _core.build()

__all__ = [
    "HAS_MPI",
    "HAS_NCCL",
    "HAS_UCX",
    "UNKNOWN_HOOKS",
    "Array",
    "BucketTiming",
    "CommHook",
    "DType",
    "Divergence",
    "ElasticJob",
    "Error",
    "FileError",
    "GradBucket",
    "GradientNorm",
    "Group",
    "GroupError",
    "GroupOptions",
    "GroupTimeoutError",
    "Launch",
    "Parameter",
    "ReducedBucket",
    "Reducer",
    "SparseRows",
    "Step",
    "StepStatistics",
    "Store",
    "Tensor",
    "Turn",
    "UsageError",
    "Work",
    "element_shard",
    "init",
    "launch",
    "local_device",
    "local_rank",
    "mpi_group",
    "nccl_group",
    "nccl_group_from_store",
    "parameter_owners",
]
