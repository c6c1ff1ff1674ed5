"""Passes tensors to and from the library by DLPack, and converts the names of enumerations to their values."""

import math
import threading
from collections.abc import Sequence
from typing import Any, Literal, Protocol, get_args

from . import _core
from ._errors import UsageError

DType = Literal["f64", "f32", "f16", "bf16", "i64", "i32", "u8", "i8"]
ReduceOp = Literal["sum", "mean", "min", "max"]

_HOST, _CUDA = 1, 2  # DLPack's device types
_DEFAULT_STREAM = 1  # DLPack's number for CUDA's default stream


class _Implied(threading.local):
    stream: int | None = None


# The stream that calls on this thread use unless they name one. It is set while a communication hook runs.
implied = _Implied()


class Tensor(Protocol):
    """Any DLPack tensor that is contiguous, writable, and on the host or a CUDA device."""

    def __dlpack__(self, *, stream: Any = ...) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


Tensors = Tensor | Sequence[Tensor]


def enum_value(name: str, choices: Any) -> int:
    """`choices` is a Literal of the names of a C++ enumeration, in order."""
    if name not in get_args(choices):
        raise UsageError(f"{name!r} is not one of {', '.join(get_args(choices))}")
    return get_args(choices).index(name)


def size_bytes(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(shape) * (8, 4, 2, 2, 8, 4, 1, 1)[enum_value(dtype, DType)]


def capsule_of(tensor: Tensor, stream: int | None) -> object:
    """The capsule keeps the tensor's memory alive. The framework makes `stream` wait for the tensor's pending work."""
    if not hasattr(tensor, "__dlpack__"):
        raise UsageError(f"a {type(tensor).__name__} is not a tensor: it has no __dlpack__")
    on_cuda = tensor.__dlpack_device__()[0] == _CUDA
    return tensor.__dlpack__(stream=(stream or implied.stream or _DEFAULT_STREAM) if on_cuda else None)


def capsules_of(tensors: Tensors, stream: int | None) -> list[object]:
    return [capsule_of(tensor, stream) for tensor in (tensors if isinstance(tensors, Sequence) else [tensors])]


class Array:
    """Library memory to pass to a framework's `from_dlpack`. It stays valid while any tensor made from it lives."""

    def __init__(
        self, allocation: "_core.Handle", shape: Sequence[int], dtype: DType, address: int | None = None
    ) -> None:
        start, _, self.device = _core.allocation_info(allocation)
        self.shape = tuple(shape)
        self.dtype = dtype
        self._allocation = allocation
        self._offset = 0 if address is None else address - start

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_HOST, 0) if self.device is None else (_CUDA, self.device)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """`stream` is ignored: it is `Reducer.finish` or `Work.wait` that makes a stream wait for the contents."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("gradsync cannot copy an Array or export it to another device")
        versioned = max_version is not None and max_version[0] >= 1
        return _core.to_dlpack(self._allocation, self._offset, self.shape, enum_value(self.dtype, DType), versioned)
