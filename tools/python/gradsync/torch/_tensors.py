"""PyTorch's tensors in the library's terms."""

from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack

from .. import _core
from .._arrays import DType
from .._errors import UsageError
from .._group import Divergence, Group
from .._reducer import Parameter

DTYPES: dict[torch.dtype, DType] = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}


def current_stream(device: int | None) -> int | None:
    return None if device is None else torch.cuda.current_stream(device).cuda_stream


def check_module(module: torch.nn.Module) -> torch.device | None:
    """Refuses what cannot be synchronised. Returns the one device of all parameters and buffers, if there are any."""
    for name, part in module.named_modules():
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) and part.sparse and part.weight.requires_grad:
            raise UsageError(
                f"{f'{name}.weight'.lstrip('.')!r} has sparse gradients, which gradsync does not take; set sparse=False"
            )
    first: tuple[str, torch.device] | None = None
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError(f"{name!r} is not initialised yet; run a forward pass before wrapping a lazy module")
        if tensor.layout != torch.strided:
            raise UsageError(f"{name!r} is {tensor.layout}, but gradsync takes dense tensors and not sparse ones")
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad and tensor.dtype not in DTYPES:
            raise UsageError(f"{name!r} is {tensor.dtype}, but gradsync takes float64, float32, float16 and bfloat16")
        if tensor.device.type not in ("cpu", "cuda"):
            raise UsageError(f"{name!r} is on {tensor.device}, but gradsync works on the CPU and CUDA")
        first = first or (name, tensor.device)
        if tensor.device != first[1]:
            raise UsageError(
                f"{first[0]!r} is on {first[1]} and {name!r} on {tensor.device}, but a rank has one device"
            )
    return None if first is None else first[1]


def gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """As autograd lays a gradient out: like its parameter, unless that has gaps or overlaps."""
    return parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter, device="meta").stride()


def declare(name: str, parameter: torch.Tensor) -> Parameter:
    # Ranks compare names, and would add up unrelated elements if they laid a gradient out differently.
    layout = "" if parameter.is_contiguous() else f" (strides {', '.join(map(str, gradient_strides(parameter)))})"
    return Parameter(name + layout, tuple(parameter.shape), DTYPES[parameter.dtype])


def broadcast(group: Group, tensors: Sequence[torch.Tensor]) -> None:
    """From rank 0. Autograd does not count it as a change, so an earlier forward pass can still be differentiated."""
    rows = [tensor if tensor.is_contiguous() else tensor.detach().contiguous() for tensor in tensors]
    # This runs before every forward pass, and `Tensor.__dlpack__` is several times slower.
    capsules = [to_dlpack(row) for row in rows]
    stream = current_stream(group.device)
    _core.work_wait(_core.broadcast(group._handle, capsules, 0, stream), stream)
    for tensor, row in zip(tensors, rows, strict=True):
        if row is not tensor and group.rank != 0:
            tensor.data.copy_(row)


def compare(group: Group, tensors: Sequence[torch.Tensor]) -> Divergence | None:
    capsules = [to_dlpack(tensor.detach().contiguous()) for tensor in tensors]
    found = _core.compare_replicas(group._handle, capsules, current_stream(group.device))
    return None if found is None else Divergence(*found)
