"""Detects an access to a `.grad` while the Reducer may be averaging it in place.

From its hook to the end of backward, such a tensor's class is `InFlight`, so every operation on it goes through
`__torch_function__`. If the gradient is not yet marked ready, it gets a private copy and the operation goes ahead.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import UsageError
from ._internals import leaves

_METADATA = frozenset(
    {
        *("shape", "size", "ndim", "dim", "numel", "nelement", "stride", "is_contiguous", "element_size", "dtype"),
        *("device", "is_cuda", "layout", "is_sparse", "is_floating_point", "requires_grad", "grad_fn", "__hash__"),
    }
)

# Maps a tensor's id to its parameter's name and a function that tries to make it an ordinary tensor again.
_guards: dict[int, tuple[str, Callable[[], None]]] = {}


class InFlight(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        for tensor in [] if name in _METADATA else leaves((args, kwargs)):
            if type(tensor) is not InFlight:
                continue
            parameter_name, on_access = _guards[id(tensor)]
            on_access()
            if type(tensor) is not InFlight:
                continue
            # DDP overwrites an in-place change with the mean, so skipping the change gives the same result.
            changes = name.endswith("_") and not name.endswith("__")
            if args and tensor is args[0] and (changes or name in ("data", "detach")):
                return tensor
            raise UsageError(
                f"the gradient of {parameter_name!r} was read while it was being averaged in place, unlike in "
                "earlier passes. Set gradient_as_bucket_view=False"
            )
        return torch.Tensor.__torch_function__(function, (torch.Tensor,), args, kwargs)


def guard(tensor: torch.Tensor, entry: tuple[str, Callable[[], None]]) -> None:
    """The caller keeps `tensor` alive until `release`."""
    _guards[id(tensor)] = entry
    tensor.__class__ = InFlight


def release(tensor: torch.Tensor) -> None:
    tensor.__class__ = torch.Tensor
    del _guards[id(tensor)]
