"""`DistributedDataParallel`, in place of PyTorch's."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._errors import UsageError
from .._group import Group
from .._start import init
from . import _lost_steps, _tensors
from ._backward import Synchroniser, in_backward

__all__ = ["DistributedDataParallel", "default_group"]


@functools.cache
def _default_group(device: int | None) -> Group:
    return init(device)


def default_group(device: torch.device | str | int = "cpu") -> Group:
    """All ranks that the launcher started, for tensors on `device`. The first call for a device is collective."""
    device = torch.device(device)
    if device.type != "cuda":
        return _default_group(None)
    return _default_group(torch.cuda.current_device() if device.index is None else device.index)


class DistributedDataParallel(torch.nn.Module):
    """Gives all ranks rank 0's parameters and buffers, and from then on averages the gradients during each backward.

    The arguments up to `static_graph` mean what they do in PyTorch, but `process_group` is a `gradsync.Group`. The
    rest are the Reducer's. Every `.grad` is a view of memory that the next backward pass writes to again.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        *,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Group | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        deterministic: bool = False,
        overlap: bool = True,
        wire_dtype: torch.dtype | None = None,
        trace_folder: str | os.PathLike[str] = "",
        plan_file: str | os.PathLike[str] = "",
    ) -> None:
        super().__init__()
        named = [torch.device(device) for device in [*(device_ids or []), output_device] if device is not None]
        device = _tensors.check_module(module) or (named[0] if named else torch.device("cpu"))
        if any(other.type != device.type or other.index not in (None, device.index) for other in named):
            raise UsageError(f"the module is on {device}, so device_ids and output_device can name only that")
        if wire_dtype is not None and wire_dtype not in _tensors.DTYPES:
            raise UsageError(f"wire_dtype is {wire_dtype!r}, and not torch.bfloat16, torch.float16 or torch.float32")
        if process_group is not None and not isinstance(process_group, Group):
            raise UsageError("process_group must be a gradsync.Group, such as one from gradsync.init or Group.split")

        self.module = module
        self.process_group = process_group or default_group(device)
        self.broadcast_buffers = broadcast_buffers
        self.device = device
        self.device_ids = [device.index] if device_ids else None
        self.output_device = device.index if device_ids else None
        self.find_unused_parameters = find_unused_parameters
        self.require_backward_grad_sync = True
        # It is 1 once a step has been lost after backward returned.
        self.skip_flag = torch.zeros((), dtype=torch.float32, device=device)
        if device.type == "cuda" and self.process_group.size > 1:
            _lost_steps.heed(self.skip_flag)
        self._ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._input_device = device if device_ids else None
        self._init_sync = init_sync
        self._buffers_are_due = True
        self._options: dict[str, Any] = {
            "find_unused_parameters": find_unused_parameters or static_graph,
            "deterministic": deterministic,
            "overlap": overlap,
            "wire_dtype": None if wire_dtype is None else _tensors.DTYPES[wire_dtype],
            "trace_folder": trace_folder,
            "plan_file": plan_file,
        }
        if bucket_cap_mb is not None:
            self._options["first_bucket_bytes"] = self._options["bucket_bytes"] = int(bucket_cap_mb * 2**20)
        self._synchroniser: Synchroniser | None = None
        if self.process_group.size > 1 or trace_folder or os.environ.get("GRADSYNC_TRACES"):
            self._attach()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (device := self._input_device) is not None:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        if self._synchroniser is None:
            return self.module(*args, **kwargs)
        # Checkpointing may run this again during backward, and the reentrant kind only then records it.
        if in_backward():
            self._synchroniser.expect(self.require_backward_grad_sync)
            return self.module(*args, **kwargs)

        self._synchroniser.drop_broken_pass()
        trains = torch.is_grad_enabled()
        parts = list(self.module.modules())
        trained = (p for part in parts for p in part._parameters.values() if p is not None and p.requires_grad)
        ignored = self._ignored_ids()
        if trains and not all(self._synchroniser.covers(p) or id(p) in ignored for p in trained):
            _tensors.check_module(self.module)
            self._attach()
        if self.broadcast_buffers and self._buffers_are_due and self.process_group.size > 1:
            buffers = {
                id(b): b for part in parts for b in part._buffers.values() if b is not None and id(b) not in ignored
            }
            if buffers:
                _tensors.broadcast(self.process_group, list(buffers.values()))
        self._buffers_are_due = trains and self.require_backward_grad_sync

        output = self.module(*args, **kwargs)
        if trains:
            self._synchroniser.watch(output, self.require_backward_grad_sync)
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes made inside only accumulate, until the first one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def compare_replicas(self) -> tuple[str, list[int]] | None:
        """Collective. The first parameter whose bits differ between ranks, with the ranks outvoted on it, or None."""
        named = self._shared_parameters()
        found = _tensors.compare(self.process_group, list(named.values()))
        return None if found is None else (list(named)[found.tensor], found.ranks)

    def close(self) -> None:
        """Collective. Takes the hooks off the module, which trains on alone. Its gradients stay valid."""
        if self._synchroniser is not None:
            self._synchroniser.close()
        self._synchroniser = None

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("the wrapper cannot be copied or pickled; use its `.module`, or its state_dict()")

    def _ignored_ids(self) -> set[int]:
        """Of the parameters and buffers that each rank keeps for itself."""
        if not self._ignored:
            return set()
        named = [
            *self.module.named_parameters(remove_duplicate=False),
            *self.module.named_buffers(remove_duplicate=False),
        ]
        return {id(tensor) for name, tensor in named if name in self._ignored}

    def _shared_parameters(self) -> dict[str, torch.nn.Parameter]:
        ignored = self._ignored_ids()
        return {name: p for name, p in self.module.named_parameters() if id(p) not in ignored}

    def _attach(self) -> None:
        """Collective. Starts over with the parameters that are trained now."""
        before = self._synchroniser
        self.close()
        shared, ignored = self._shared_parameters(), self._ignored_ids()
        named = {name: p for name, p in shared.items() if p.requires_grad}
        self._synchroniser = Synchroniser(self.process_group, named, self.skip_flag, **self._options)
        buffers = self.module.buffers() if self.broadcast_buffers and before is None else []
        state = [*shared.values(), *(buffer for buffer in buffers if id(buffer) not in ignored)]
        # Comparing first also refuses ranks whose frozen parameters or buffers differ in shape.
        if self._init_sync and _tensors.compare(self.process_group, state):
            _tensors.broadcast(self.process_group, state)
