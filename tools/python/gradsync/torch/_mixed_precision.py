"""DDP's `mixed_precision`: the module computes in a narrow type, while its parameters and gradients keep theirs."""

from typing import Any

import torch

from ._internals import map_tensors


def cast_buffers(module: torch.nn.Module, dtype: torch.dtype | None, ignored: set[str]) -> None:
    for name, buffer in module.named_buffers():
        if dtype is not None and buffer.is_floating_point() and name not in ignored:
            buffer.data = buffer.to(dtype)


def run_in(dtype: torch.dtype, module: torch.nn.Module, ignored: set[str], args: Any, kwargs: Any) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    narrow = {name: cast(parameter) for name, parameter in module.named_parameters() if name not in ignored}
    return torch.func.functional_call(module, narrow, *map_tensors(cast, (args, kwargs)))
