"""Keeps a module attached to a Reducer, and does what is due around each of its forward passes."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from .._errors import UsageError
from .._group import Group
from . import _optimizers, _tensors
from ._backward import Synchroniser
from ._comm_hook import HookedReduction, TorchHook
from ._contents import Contents, requires_grad
from ._forward_log import ForwardLog
from ._internals import in_backward, in_functional_call, keep_compiler_out_of_hooks
from ._reduction import Reduction, ReductionOptions
from ._replica import Replica
from ._step_state import StepState


@dataclasses.dataclass(frozen=True)
class Options:
    reduction: ReductionOptions
    as_view: bool | None = None
    init_sync: bool = True
    never_ignored: tuple[str, ...] = ()


class Forward(NamedTuple):
    """The state that `begin_forward` passes to `end_forward`."""

    log_before: tuple[bool | None, bool]
    trains: bool
    trained: list[torch.Tensor]
    frozen: list[torch.Tensor]


class Attachment:
    """Attaching is collective, and makes a `Synchroniser` for the parameters that are trained.

    It happens again whenever those have changed. Until `attach` is called, it is left to the next forward pass that
    trains, because a copy of a wrapper may never be trained, or be made on one rank alone.
    """

    def __init__(self, module: torch.nn.Module, device: torch.device, group: Group, options: Options) -> None:
        self.group = group
        self.options = options
        self.replica = Replica(module, options.never_ignored)
        self.log = ForwardLog()
        self.synchroniser: Synchroniser | None = None
        self.comm_hook: TorchHook | None = None
        reduction = options.reduction
        self.step_state = StepState(device, reduction.step_agreement or reduction.compute_norm, reduction.compute_norm)
        can_lose_steps = device.type == "cuda" and group.size > 1
        self.skip_flag_guard = _optimizers.SkipFlagGuard(self.step_state.lost_flag, group) if can_lose_steps else None
        # These are DDP's `require_backward_grad_sync` and `require_forward_param_sync`.
        self.syncs_backward = self.buffers_are_due = True
        # A rank that is alone has nothing to average, and then costs nothing.
        self.is_due = group.size > 1 or reduction.records or self.step_state.may_skip
        # In a `Join`, the last reduction that all ranks have been told of, by its number.
        self.announced_step = -1
        # The rank whose buffers all take, and the forward passes that have begun but not ended.
        self.buffers_root = 0
        self.open_forwards: list[Forward | None] = []
        keep_compiler_out_of_hooks()
        self._device = device
        self._contents = Contents(module)
        self._reductions_at_forward = -1

    def change(self, options: Options, comm_hook: TorchHook | None) -> None:
        self.options, self.comm_hook = options, comm_hook
        self.is_due = self.is_due or self.synchroniser is not None or comm_hook is not None

    def contents(self, module: torch.nn.Module) -> Contents:
        """The user may have changed the module, or put another in the wrapper."""
        if not self._contents.is_current(module):
            self.replica.set_module(module)
            self._contents = Contents(module)
        return self._contents

    def has_buffers(self) -> bool:
        return bool(self._contents.buffers)

    def broadcast_buffers(self, root: int) -> None:
        """Sends the buffers that the last call of `contents` has found."""
        if self.group.size > 1:
            self.replica.sync_buffers(self.group, self._contents.buffers, root)

    def has_begun_step(self) -> bool:
        """Whether a forward pass has trained since the last reduction."""
        return self._reductions_at_forward == self.step_state.reductions

    def expect_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        """Has the next backward pass averaged, as if a forward pass outside `no_sync` had returned `outputs`."""
        if self.synchroniser is not None:
            self.log.expect(True)
            self.synchroniser.hook_outputs(outputs, any_trained=True)

    def begin_forward(self, wrapper: torch.nn.Module, sync_buffers: Callable[[], None]) -> Forward | None:
        if self.synchroniser is None and not self.is_due:
            return None
        sync, trains, contents = self.syncs_backward, torch.is_grad_enabled(), self.contents(wrapper.module)
        if self.is_due and trains and self._trained_parameters():
            if in_functional_call():
                raise UsageError("the wrapper cannot start inside functional_call; call it once outside it first")
            self.attach()
        # Checkpointing may rerun the forward pass during backward. The reentrant kind builds the graph only then.
        recomputes = in_backward()
        if (synchroniser := self.synchroniser) is not None:
            if synchroniser.closed:
                return None
            if not recomputes:
                synchroniser.cancel_failed_pass()
            if trains:
                synchroniser = self._prepare_to_train(synchroniser, wrapper, contents, recomputes)
            if recomputes:
                if not synchroniser.in_pass():
                    self.log.expect_if_none_pending(sync)
                self.buffers_are_due |= trains and sync
                return None
        sync_buffers()
        trained, frozen = (contents.trained, contents.frozen) if trains else ([], [])
        return Forward(self.log.begin_forward(sync), trains, trained, frozen)

    def end_forward(self, forward: Forward | None, output: object, failed: bool) -> None:
        if forward is None:
            return
        self.log.end_forward(forward.log_before, failed)
        # As under DDP, what counts is whether `no_sync` is in force as the forward pass ends.
        self.buffers_are_due = synchronised = forward.trains and self.syncs_backward
        if failed or (synchroniser := self.synchroniser) is None:
            return
        unfrozen = list(filter(requires_grad, forward.frozen))
        if unfrozen or (forward.trained and synchroniser.nodes_may_change()):
            synchroniser = self._reattach_if_changed(synchroniser, unfrozen)
        if synchronised:
            any_trained = any(map(synchroniser.covers, forward.trained or unfrozen))
            synchroniser.hook_outputs(_tensors.tensors_in(output), any_trained)

    def attach(self) -> Synchroniser:
        """Collective. Hooks the parameters that are or were trained. If it raises, the old hooks stay in place."""
        named, before = self._trained_parameters(), self.synchroniser
        with torch.inference_mode(False):
            arguments = self.group, named, self.replica.sparse_parameters(), self.step_state, self.options.reduction
            reduction = Reduction(*arguments) if self.comm_hook is None else HookedReduction(*arguments, self.comm_hook)
            new = Synchroniser(reduction, named, self.log, self.options.as_view)
        try:
            self.replica.register_parameters(self.group, self.options.init_sync)
        except BaseException:
            new.close()
            raise
        if before is not None:
            new.continue_from(before)
            before.close()
        _optimizers.install_hooks()
        self.synchroniser, self.is_due = new, False
        return new

    def close(self) -> None:
        if self.synchroniser is not None:
            self.synchroniser.close()
        self.synchroniser = self.skip_flag_guard = None
        self.is_due = False

    def _prepare_to_train(
        self, synchroniser: Synchroniser, wrapper: torch.nn.Module, contents: Contents, recomputes: bool
    ) -> Synchroniser:
        contents.update_trained()
        if not recomputes:
            synchroniser.before_forward(contents.trained)
            self._reductions_at_forward = self.step_state.reductions
        synchroniser = self._reattach_if_changed(synchroniser, contents.trained)
        if contents.has_backward_hooks(wrapper):
            synchroniser.always_copy_gradients()
        return synchroniser

    def _reattach_if_changed(self, synchroniser: Synchroniser, trained: list[torch.Tensor]) -> Synchroniser:
        """Builds a new Synchroniser if parameters have been unfrozen, added, replaced or converted."""
        fits = synchroniser.refresh_hooks()
        if fits and synchroniser.covers_all(trained):
            return synchroniser
        # The tensors that `functional_call` has put in the module are local to this rank, and are not averaged.
        is_functional = in_functional_call()
        shared = filter(self.replica.knows, trained) if is_functional else self._trained_parameters().values()
        if fits and synchroniser.covers_all(shared):
            return synchroniser
        if is_functional or synchroniser.in_pass():
            raise UsageError(
                "the trained parameters have changed, which cannot take effect inside "
                f"{'functional_call' if is_functional else 'a backward pass'}; call the wrapper once outside it first"
            )
        if (device := self.replica.check()) not in (None, self._device):
            raise UsageError(f"the module has moved from {self._device} to {device}; wrap it after moving it")
        return self.attach()

    def _trained_parameters(self) -> dict[str, torch.Tensor]:
        # A plain tensor in a parameter's place is a temporary substitute, such as one from `functional_call`.
        named = {name: p for name, p in self.replica.parameters().items() if isinstance(p, torch.nn.Parameter)}
        # A parameter that has been frozen may still have a gradient to average, or be unfrozen in the next step.
        covers = self.synchroniser.covers if self.synchroniser is not None else lambda _: False
        return {name: p for name, p in named.items() if p.requires_grad or (covers(p) and p.dtype in _tensors.DTYPES)}
