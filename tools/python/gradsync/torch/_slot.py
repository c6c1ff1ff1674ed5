"""Moves one parameter's gradient into the Reducer's arena, and the mean back out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from .._errors import UsageError
from . import _in_flight
from ._internals import post_accumulate_hooks, storage_holders
from ._tensors import gradient_strides


class Slot:
    """A parameter's place in the arena.

    Where nobody could tell, `.grad` is an alias of the slot, so the mean needs no copying. Otherwise `.grad` is
    *separate*, as under DDP: it is copied to the slot, and the mean is copied back. It is so if other code sees it
    during backward, if its memory is the user's, or if its parameter's layout has changed.

    An alias that the user has *kept* after `.grad` was reset must not change. Then the slot is borrowed only for the
    end of the pass and restored, and later gradients are separate.
    """

    def __init__(
        self,
        name: str,
        parameter: torch.Tensor,
        memory: Any,
        as_view: bool | None,
        hook: Callable[..., None],
        on_touch: Callable[[], None],
    ) -> None:
        self.name = name
        self.parameter = parameter
        self.separate = as_view is False
        # Whether this pass has taken the gradient yet.
        self.loaded = False
        self._always_view = as_view is True
        self._memory = memory
        self._kind = parameter.dtype, parameter.shape, parameter.device
        self._parameter_strides = parameter.stride()
        self._strides = gradient_strides(parameter)
        self._make_view()
        self._hook = hook
        self._guardian = name, on_touch
        self._guarded: torch.Tensor | None = None
        # With a kept alias: first the gradient that waits for the slot, and then the alias's values.
        self._waiting: torch.Tensor | None = None
        self._kept: torch.Tensor | None = None
        self._mean: torch.Tensor | None = None
        self._node: Node | None = None
        self._handle: torch.utils.hooks.RemovableHandle | None = None
        # All hooks on the node. Any but this slot's is the user's or another wrapper's.
        self.node_hooks: dict[int, object] = {}

    def follow(self, node: Node | None) -> bool:
        """Hooks the parameter's AccumulateGrad node, whose hooks run after all those of the tensor.

        Returns false if the parameter no longer fits the slot.
        """
        parameter = self.parameter
        if (parameter.dtype, parameter.shape, parameter.device) != self._kind:
            # The node insists on the old shape for as long as it lives.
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
        """A parameter that is frozen for now shows no node, but an earlier graph may still lead to the one it had."""
        if self._node is None and self._kind == other._kind:
            self.follow(other._node)

    def close(self) -> None:
        self.end_pass()
        if self._handle is not None:
            self._handle.remove()
        self._node = self._handle = None
        self.move_out()

    def adopt(self, gradient: torch.Tensor, incoming: torch.Tensor | None = None) -> bool:
        """Makes `gradient` an alias if nobody could tell, and returns whether it is one. `incoming` is autograd's."""
        if gradient.layout != torch.strided:
            raise UsageError(f"{self.name!r} has a sparse gradient, which gradsync does not take")
        if gradient.requires_grad:
            raise UsageError(f"the gradient of {self.name!r} has a graph; use torch.autograd.grad with create_graph")
        if not self._may_alias() or type(gradient) is not torch.Tensor:
            self.move_out()
            return False
        if self._is_alias(gradient):
            return True
        if self._is_kept() or gradient.dtype != self._view.dtype:
            return False
        if not self._always_view and (post_accumulate_hooks(self.parameter) or _is_shared(gradient, incoming)):
            return False
        gradient.data = self._view.copy_(gradient)
        return True

    def load(self, gradient: torch.Tensor | None, incoming: torch.Tensor | None = None) -> bool:
        """Takes what this rank contributes; None stands for zeros. Returns false if that must wait for `borrow`."""
        self.loaded = True
        if self._guarded is not None:
            self._unguard()
        if gradient is not None and self.adopt(gradient, incoming):
            self._guarded = gradient
            _in_flight.guard(gradient, self._guardian)
            return True
        if self._is_kept():
            self.separate = True
            target = self._waiting = torch.empty_like(self._view)
        else:
            target, self._waiting = self._view, None
        target.zero_() if gradient is None else target.copy_(gradient)
        return self._waiting is None

    def load_in_place(self, incoming: torch.Tensor | None) -> bool:
        """The usual cases of `load`, with few calls: `.grad` is an alias already, or autograd has just made it.

        Returns false, having done nothing, in any other case.
        """
        parameter = self.parameter
        gradient = parameter.grad
        if (
            self.separate
            or self.loaded
            or type(gradient) is not torch.Tensor
            or gradient.layout is not torch.strided
            or gradient.requires_grad
            or len(self.node_hooks) > 1
            or parameter.stride() != self._parameter_strides
        ):
            return False
        address = gradient.data_ptr()
        if address == self._address:
            if gradient.stride() != self._strides:
                return False
        elif (
            incoming is None
            or incoming.layout is not torch.strided
            or incoming.data_ptr() != address
            or gradient.dtype is not self._view.dtype
            or post_accumulate_hooks(parameter)
            or self._is_kept()
        ):
            return False
        else:
            gradient.data = self._view.copy_(gradient)
        self.loaded, self._guarded = True, gradient
        _in_flight.guard(gradient, self._guardian)
        return True

    def borrow(self) -> None:
        if self._waiting is not None:
            self._kept = self._view.clone()
            self._view.copy_(self._waiting)
            self._waiting = None

    def give_back(self) -> None:
        if self._kept is not None:
            self._mean = self._view.clone()
            self._view.copy_(self._kept)
            self._kept = None

    def mean(self) -> torch.Tensor:
        return self._view if self._mean is None else self._mean

    def deliver(self) -> None:
        """Gives `.grad` the mean, and ends the pass."""
        parameter = self.parameter
        gradient = parameter.grad
        if gradient is None:
            if self._may_alias() and self._mean is None:
                parameter.grad = self._view.data
            else:
                parameter.grad = torch.empty_like(parameter, dtype=self._view.dtype).copy_(self.mean())
        elif gradient is self._guarded:
            _in_flight.release(gradient)
            self._guarded, self.loaded = None, False
            return
        else:
            gradient.copy_(self.mean())
        self.end_pass()

    def _unguard(self) -> None:
        if self._guarded is not None:
            _in_flight.release(self._guarded)
            self._guarded = None

    def end_pass(self) -> None:
        self._unguard()
        self.give_back()
        self.loaded = False
        self._waiting = self._mean = None

    def move_out(self) -> bool:
        """Gives `.grad` memory of its own if it is an alias. Returns false if views of it hold it where it is."""
        gradient = self._guarded if self._guarded is not None else self.parameter.grad
        self._unguard()
        if type(gradient) is torch.Tensor and gradient.layout == torch.strided and self._is_alias(gradient):
            if not self._always_view and storage_holders(self._storage) > 2:
                return False
            gradient.data = gradient.clone()
        return True

    def rescue(self) -> None:
        """Hands a loaded alias back to the user before it is sent. What is sent stays as it was loaded."""
        if not self.move_out():
            self._waiting = self._view.clone()

    def _make_view(self) -> None:
        self._view = torch.from_dlpack(self._memory).as_strided(self._kind[1], self._strides).data
        self._storage = self._view.untyped_storage()
        self._address = self._view.data_ptr()

    def _may_alias(self) -> bool:
        return not self.separate and len(self.node_hooks) < 2 and self.parameter.stride() == self._parameter_strides

    def _is_alias(self, gradient: torch.Tensor) -> bool:
        return gradient.data_ptr() == self._address and gradient.stride() == self._strides

    def _is_kept(self) -> bool:
        # `share_memory_` on an alias takes the whole storage elsewhere.
        if self._view.data_ptr() != self._address:
            self._make_view()
        return not self._always_view and storage_holders(self._storage) > 1


def _is_shared(gradient: torch.Tensor, incoming: torch.Tensor | None) -> bool:
    """True for a view of the user's flat buffer, and for memory that NumPy or another process sees."""
    if incoming is not None and incoming.layout == torch.strided and incoming.data_ptr() == gradient.data_ptr():
        return False
    storage = gradient.untyped_storage()
    # Only memory from PyTorch's allocator is resizable, which versions before 2.3 may not tell.
    return storage_holders(storage) > 1 or not (hasattr(storage, "resizable") and storage.resizable())
