"""Converts PyTorch's tensors, dtypes and streams to the library's, and runs collectives on tensors of any layout."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.utils.dlpack import to_dlpack

from .. import _core
from .._arrays import DType
from .._errors import UsageError
from .._group import Divergence, Group
from .._parameters import Parameter
from ._completer import wait_for_turn
from ._internals import multiply_each, raw_stream

_REAL: dict[torch.dtype, DType] = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}
# A complex gradient is averaged as pairs of real numbers.
DTYPES: dict[torch.dtype, DType] = _REAL | {torch.complex128: "f64", torch.complex64: "f32", torch.complex32: "f16"}
WIRE_DTYPES: dict[torch.dtype, DType] = _REAL | {torch.int8: "i8"}
NATIVE_DTYPES = frozenset({*WIRE_DTYPES, torch.int64, torch.int32, torch.uint8})


def current_stream(device: int | None) -> int | None:
    return None if device is None else raw_stream(device)


def gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Autograd gives a gradient the strides of its parameter, if the parameter is dense and non-overlapping."""
    return parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter, device="meta").stride()


def declare(name: str, parameter: torch.Tensor) -> Parameter:
    # The strides go into the name, which ranks compare. With different strides they would sum unrelated elements.
    layout = "" if parameter.is_contiguous() else f" (strides {', '.join(map(str, gradient_strides(parameter)))})"
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    return Parameter(
        name + layout, (*parameter.shape, 2) if dtype.is_complex else tuple(parameter.shape), DTYPES[dtype]
    )


def _native(flat: torch.Tensor) -> torch.Tensor:
    return flat if flat.dtype in NATIVE_DTYPES else flat.view(torch.uint8)


def flat_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's memory in a dtype of the library's, or None if it does not hold the values in row-major order."""
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
        return None
    return _native(tensor.data.as_strided((tensor.numel(),), (1,)))


def flat_copy(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    flat.view(tensor.shape).copy_(tensor.detach())
    return _native(flat)


def overwrite(tensor: torch.Tensor, flat: torch.Tensor) -> None:
    """Leaves the version counter alone, as a collective does, so an earlier forward pass can still run backward."""
    if tensor.numel() == 0:
        return
    with torch.inference_mode(tensor.is_inference()):
        target, values = tensor.data, flat.view(tensor.dtype).view(tensor.shape)
        for axis, stride in enumerate(target.stride()):
            # An expanded tensor cannot be written to.
            if stride == 0:
                target, values = target.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
        target.copy_(values)


class Broadcast:
    """Broadcasts one list of tensors again and again. It exports them anew only if they have moved or changed shape."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._places: object = None
        self._capsules: list[object] = []
        self._copied: list[tuple[int, torch.Tensor]] = []

    def run(self, group: Group, root: int = 0) -> None:
        wait_for_turn(group)
        asked = torch.Tensor.data_ptr, torch.Tensor.numel, torch.Tensor.is_contiguous
        if (places := [list(map(ask, self._tensors)) for ask in asked]) != self._places:
            self._export(flat_view)
            self._places = places
        try:
            self._send(group, root)
        except UsageError:
            # The library rejects tensors that overlap, before it has sent anything.
            self._export(lambda _: None)
            self._send(group, root)

    def _export(self, view: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        views = [(tensor, view(tensor)) for tensor in self._tensors if tensor.numel()]
        self._capsules = [None if flat is None else to_dlpack(flat) for _, flat in views]
        self._copied = [(index, tensor) for index, (tensor, flat) in enumerate(views) if flat is None]

    def _send(self, group: Group, root: int) -> None:
        stream, capsules = current_stream(group.device), self._capsules.copy()
        copies = [flat_copy(tensor) for _, tensor in self._copied]
        for (index, _), flat in zip(self._copied, copies, strict=True):
            capsules[index] = to_dlpack(flat)
        _core.work_wait(_core.broadcast(group._handle, capsules, root, stream), stream)
        for (_, tensor), flat in zip(self._copied, copies, strict=True):
            if group.rank != root:
                overwrite(tensor, flat)


def compare(group: Group, tensors: Sequence[torch.Tensor]) -> Divergence | None:
    capsules = [to_dlpack(flat_copy(tensor) if (flat := flat_view(tensor)) is None else flat) for tensor in tensors]
    wait_for_turn(group)
    found = _core.compare_replicas(group._handle, capsules, current_stream(group.device))
    return None if found is None else Divergence(*found)


def multiply(gradients: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    if dense := [gradient for gradient in gradients if not gradient.is_sparse]:
        multiply_each(dense, factor)
    for gradient in gradients:
        if gradient.is_sparse:
            gradient.mul_(factor)


def is_nonzero(gradient: torch.Tensor) -> torch.Tensor:
    return (gradient.coalesce().values() if gradient.is_sparse else gradient).any()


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
