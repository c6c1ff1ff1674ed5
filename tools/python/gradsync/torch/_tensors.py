"""Converts PyTorch's tensors, dtypes and streams to the library's, and runs collectives on tensors of any layout."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.utils.dlpack import to_dlpack

from .. import _core
from .._arrays import DType
from .._errors import UsageError
from .._group import Divergence, Group
from .._parameters import Parameter

DTYPES: dict[torch.dtype, DType] = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}
WIRE_DTYPES: dict[torch.dtype, DType] = {**DTYPES, torch.int8: "i8"}
_EXPORTABLE_DTYPES = frozenset({*DTYPES, torch.int64, torch.int32, torch.uint8})


def current_stream(device: int | None) -> int | None:
    return None if device is None else torch.cuda.current_stream(device).cuda_stream


def gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Autograd gives a gradient the strides of its parameter, if the parameter is dense and non-overlapping."""
    return parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter, device="meta").stride()


def declare(name: str, parameter: torch.Tensor) -> Parameter:
    # The strides go into the name, which ranks compare. With different strides they would sum unrelated elements.
    layout = "" if parameter.is_contiguous() else f" (strides {', '.join(map(str, gradient_strides(parameter)))})"
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    return Parameter(name + layout, tuple(parameter.shape), DTYPES[dtype])


def _is_exportable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _EXPORTABLE_DTYPES and tensor.is_contiguous() and not tensor.is_neg()


def _flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copies the values in row-major order, since DLPack cannot express a lazy conjugate or every dtype."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat if tensor.dtype in _EXPORTABLE_DTYPES else flat.view(torch.uint8)


def _overwrite(tensor: torch.Tensor, flat: torch.Tensor) -> None:
    target, values = tensor.data, flat.view(tensor.dtype).view(tensor.shape)
    for axis, stride in enumerate(target.stride()):
        # An expanded tensor cannot be written to.
        if stride == 0:
            target, values = target.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
    target.copy_(values)


def broadcast(group: Group, tensors: Sequence[torch.Tensor]) -> None:
    """Broadcasts from rank 0 without bumping version counters, so an earlier forward pass can still run backward."""
    stream = current_stream(group.device)

    def start(sent: list[torch.Tensor]) -> "_core.Handle":
        # This runs before every forward pass, and `Tensor.__dlpack__` is several times slower.
        return _core.broadcast(group._handle, [to_dlpack(flat) for flat in sent], 0, stream)

    tensors = [tensor for tensor in tensors if tensor.numel()]
    sent = [tensor if _is_exportable(tensor) else _flat_copy(tensor) for tensor in tensors]
    try:
        work = start(sent)
    except UsageError:
        # The library rejects tensors that overlap, before it has sent anything.
        sent = [_flat_copy(tensor) for tensor in tensors]
        work = start(sent)
    _core.work_wait(work, stream)
    for tensor, flat in zip(tensors, sent, strict=True):
        if flat is not tensor and group.rank != 0:
            _overwrite(tensor, flat)


def compare(group: Group, tensors: Sequence[torch.Tensor]) -> Divergence | None:
    capsules = [to_dlpack(tensor.detach() if _is_exportable(tensor) else _flat_copy(tensor)) for tensor in tensors]
    found = _core.compare_replicas(group._handle, capsules, current_stream(group.device))
    return None if found is None else Divergence(*found)


def device_of(group: Group) -> torch.device:
    return torch.device("cpu") if group.device is None else torch.device("cuda", group.device)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Looks into containers and dataclasses, and at the attributes of any other object."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__])
    else:
        yield from (item for item in getattr(value, "__dict__", {}).values() if isinstance(item, torch.Tensor))
