"""Moves one parameter's gradient into the Reducer's arena, and the mean back out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from .. import _core
from .._errors import UsageError
from . import _in_flight
from ._internals import post_accumulate_hooks, storage_use_count
from ._tensors import gradient_strides

# A smaller gradient is copied to its slot and back in less time than it takes to make it an alias.
SMALL_BYTES = 32 << 10
# On the host, a larger one is copied past the cache.
STREAMED_BYTES = 256 << 10


class Slot:
    """One parameter's part of a bucket, which DDP calls its bucket view.

    If the user cannot observe the difference, `.grad` is made an *alias* of the slot and is averaged in place.
    Otherwise it is copied to the slot and the mean is copied back, as under DDP. That is the case if other code reads
    it during backward, if the user owns its memory, or if its parameter's strides have changed.

    An old alias that the user has *kept* after `.grad` was reset must keep its values. The new gradient is then
    *deferred*: it is swapped into the slot only for the reduction at the end of the pass. Later gradients are copied.
    """

    def __init__(
        self,
        name: str,
        parameter: torch.Tensor,
        memory: Any,
        as_view: bool | None,
        hook: Callable[..., None],
        on_access: Callable[[], None],
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.always_copy = as_view is False
        # Whether the slot is copied to, and nothing but its own view refers to it.
        self._is_private = False
        # Whether it is also small, so that its copies are made with no Python code that is for it alone.
        self.batched = False
        # Whether the running pass has loaded the gradient yet.
        self.loaded = False
        self._always_view = as_view is True
        self._memory = memory
        self._metadata = parameter.dtype, parameter.shape, parameter.device
        self._parameter_strides = parameter.stride()
        self._strides = gradient_strides(parameter)
        self._make_view()
        self._is_small = self.view.nbytes < SMALL_BYTES
        # With several threads, PyTorch's own copy is the faster.
        self._is_streamed = parameter.is_cpu and self.view.nbytes >= STREAMED_BYTES and torch.get_num_threads() == 1
        # Whether the copy may wait for those of the rest of the bucket. On the host a large gradient does not wait,
        # because it is still in the cache and its memory can serve the next one. Nor does one that is never guarded.
        self.may_wait = as_view is not False and (self._is_small or parameter.is_cuda)
        self._hook = hook
        self._guard_entry = name, on_access
        self._guarded: torch.Tensor | None = None
        # These hold the deferred gradient until `swap_in`, the kept alias's values until `swap_out`, and then the mean.
        self._deferred: torch.Tensor | None = None
        self._kept: torch.Tensor | None = None
        self._mean: torch.Tensor | None = None
        self._node: Node | None = None
        self._handle: torch.utils.hooks.RemovableHandle | None = None
        # All hooks on the AccumulateGrad node: this slot's, and any that the user or another wrapper has added.
        self.node_hooks: dict[int, object] = {}

    def hook_node(self, node: Node | None) -> bool:
        """Hooks the parameter's AccumulateGrad node, whose hooks run after all those of the tensor.

        Returns false if the parameter no longer fits the slot.
        """
        parameter = self.parameter
        if (parameter.dtype, parameter.shape, parameter.device) != self._metadata:
            # The node rejects gradients of the new shape, so release it and let autograd make another.
            self._node = None
            return False
        if node is not None and node is not self._node:
            # A replaced node keeps its hook, since an earlier graph may still lead to it.
            if self._handle is not None and self._node is None:
                self._handle.remove()
            self._node = node
            self._handle = node.register_hook(self._hook)
            self.node_hooks = self._handle.hooks_dict_ref()
        return True

    def continue_from(self, other: "Slot") -> None:
        """Hooks the old node of a parameter that is now frozen, because an earlier graph may still lead to it."""
        if self._node is None and self._metadata == other._metadata:
            self.hook_node(other._node)

    def close(self) -> None:
        self.end_pass()
        if self._handle is not None:
            self._handle.remove()
        self._node = self._handle = None
        self.unalias()

    def try_alias(self, gradient: torch.Tensor, incoming: torch.Tensor | None = None) -> bool:
        """Makes `gradient` an alias if that is safe, and returns whether it is one. `incoming` is the node's input."""
        if gradient.layout != torch.strided:
            raise UsageError(
                f"{self.name!r} has a sparse gradient, but is not the weight of an embedding with sparse=True"
            )
        if gradient.requires_grad:
            raise UsageError(f"the gradient of {self.name!r} has a graph; use torch.autograd.grad with create_graph")
        if not self._may_alias() or type(gradient) is not torch.Tensor:
            self.unalias()
            return False
        if self._is_alias(gradient):
            return True
        if self._is_kept() or gradient.dtype != self.view.dtype:
            return False
        if not self._always_view and (post_accumulate_hooks(self.parameter) or _is_shared(gradient, incoming)):
            return False
        gradient.data = self.view.copy_(gradient)
        return True

    def load(self, gradient: torch.Tensor | None, incoming: torch.Tensor | None = None) -> bool:
        """Puts the local gradient in the slot, or zeros for None. Returns false if it is deferred until `swap_in`."""
        self.loaded = True
        if self._guarded is not None:
            self._unguard()
        if gradient is not None and self.try_alias(gradient, incoming):
            self._guarded = gradient
            _in_flight.guard(gradient, self._guard_entry)
            return True
        if self._is_kept():
            self.always_copy = True
            target = self._deferred = torch.empty_like(self.view)
        else:
            target, self._deferred = self.view, None
        target.zero_() if gradient is None else target.copy_(gradient)
        return self._deferred is None

    def begin_load(self, incoming: torch.Tensor | None) -> torch.Tensor | None:
        """The fast path of `load`, which leaves the copy to the caller. Returns what must be copied to `view`.

        That is `view` itself if `.grad` is an alias already. Returns None, having done nothing, if `load` is needed.
        """
        parameter = self.parameter
        gradient = parameter.grad
        if self.loaded or type(gradient) is not torch.Tensor or gradient.is_sparse or gradient.requires_grad:
            return None
        if self._is_private:
            self.loaded = True
            return gradient
        if self.always_copy or gradient.layout is not torch.strided or parameter.stride() != self._parameter_strides:
            return None
        address, source = gradient.data_ptr(), self.view
        if address == self._address:
            if gradient.stride() != self._strides:
                return None
        elif (
            incoming is None
            or incoming.layout is not torch.strided
            or incoming.data_ptr() != address
            or gradient.dtype is not source.dtype
            or self._is_kept()
        ):
            return None
        else:
            source, gradient.data = gradient.data, source
        self.loaded, self._guarded = True, gradient
        _in_flight.guard(gradient, self._guard_entry)
        return source

    def copy_in(self, gradient: torch.Tensor) -> None:
        view = self.view
        if self._is_streamed and gradient.stride() == self._strides and _has_same_bytes(gradient, view):
            _core.stream_copy(self._address, gradient.data_ptr(), view.nbytes)
        else:
            view.copy_(gradient)

    def choose_fast_path(self) -> None:
        """Called between passes. An alias has shown by now whether other code reads the gradient during backward."""
        if self._is_small and not self._always_view and not self.always_copy and self.unalias():
            self.always_copy = True
        self._is_private = self.always_copy and not self._is_kept() and storage_use_count(self._storage) == 1
        self.batched = self._is_private and self._is_small and self.may_wait

    def swap_in(self) -> None:
        if self._deferred is not None:
            self._kept = self.view.clone()
            self.view.copy_(self._deferred)
            self._deferred = None

    def swap_out(self) -> None:
        if self._kept is not None:
            self._mean = self.view.clone()
            self.view.copy_(self._kept)
            self._kept = None

    def mean(self) -> torch.Tensor:
        return self.view if self._mean is None else self._mean

    def store_mean(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """Ends the pass. If the mean must be copied to `.grad`, that is added to the lists for the caller to do."""
        parameter = self.parameter
        gradient = parameter.grad
        if gradient is None:
            if self._may_alias() and self._mean is None:
                parameter.grad = self.view.data
            else:
                parameter.grad = torch.empty_like(parameter, dtype=self.view.dtype).copy_(self.mean())
        elif gradient is self._guarded:
            _in_flight.release(gradient)
            self._guarded, self.loaded = None, False
            return
        else:
            targets.append(gradient)
            if self._is_private:
                sources.append(self.view)
                self.loaded = False
                return
            sources.append(self.mean())
        self.end_pass()

    def _unguard(self) -> None:
        if self._guarded is not None:
            _in_flight.release(self._guarded)
            self._guarded = None

    def end_pass(self) -> None:
        self._unguard()
        self.swap_out()
        self.loaded = False
        self._deferred = self._mean = None

    def unalias(self) -> bool:
        """Gives `.grad` memory of its own if it is an alias. Returns false if it cannot move, because it has views."""
        gradient = self._guarded if self._guarded is not None else self.parameter.grad
        self._unguard()
        if type(gradient) is torch.Tensor and gradient.layout == torch.strided and self._is_alias(gradient):
            if not self._always_view and storage_use_count(self._storage) > 2:
                return False
            gradient.data = gradient.clone()
        return True

    def allow_access(self) -> None:
        """Lets the user access a loaded alias before it is marked ready. The values that were loaded are still sent."""
        if not self.unalias():
            self._deferred = self.view.clone()

    def _make_view(self) -> None:
        memory = torch.from_dlpack(self._memory)
        if self._metadata[0].is_complex:
            memory = torch.view_as_complex(memory.view(-1, 2))
        self.view = memory.as_strided(self._metadata[1], self._strides).data
        self._storage = self.view.untyped_storage()
        self._address = self.view.data_ptr()

    def _may_alias(self) -> bool:
        return not self.always_copy and len(self.node_hooks) < 2 and self.parameter.stride() == self._parameter_strides

    def _is_alias(self, gradient: torch.Tensor) -> bool:
        return gradient.data_ptr() == self._address and gradient.stride() == self._strides

    def _is_kept(self) -> bool:
        # `share_memory_` on an alias moves the view's storage too, so the view no longer points into the arena.
        if self.view.data_ptr() != self._address:
            self._make_view()
        return not self._always_view and storage_use_count(self._storage) > 1


def _has_same_bytes(gradient: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether a copy of the gradient's memory, given equal strides, is a copy of its values."""
    is_lazy = gradient.is_conj() or gradient.is_neg() or gradient.data_ptr() == 0
    return gradient.is_cpu and gradient.dtype is view.dtype and gradient.shape == view.shape and not is_lazy


def _is_shared(gradient: torch.Tensor, incoming: torch.Tensor | None) -> bool:
    """True for a view of the user's flat buffer, and for memory that NumPy or another process sees."""
    if incoming is not None and incoming.layout == torch.strided and incoming.data_ptr() == gradient.data_ptr():
        return False
    storage = gradient.untyped_storage()
    # Only memory from PyTorch's allocator is resizable, which versions before 2.3 may not tell.
    return storage_use_count(storage) > 1 or not (hasattr(storage, "resizable") and storage.resizable())
