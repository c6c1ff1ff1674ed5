"""Keeps optimisers from applying a gradient that has not been averaged, or a step that was lost.

On a GPU a step can be lost after backward has returned. Its gradients are then zeros, but momentum and weight decay
would still move the weights. So while a skip flag is 1:

- A fused optimiser's kernels do nothing, as the flag is merged into its `found_inf`. GradScaler sets and deletes that
  attribute around each step, so the merge lasts only for the step.
- Any other optimiser raises before its step. Reading the flag synchronises the host with the device.
- The host cannot read the flag during CUDA graph capture, so the graph makes the step and then undoes it.

A step may also be *skipped*, because a rank has abandoned it or its norm is not finite. That concerns only the
optimisers of the wrapper's own parameters, and is no error: one that is not fused finds no gradients.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._errors import UsageError
from .._group import Group
from ._backward import synchronisers
from ._internals import not_compiled, supports_found_inf


class SkipFlagGuard:
    """While this object lives, every optimiser on the device of `tensor` checks that flag before its step."""

    def __init__(self, tensor: torch.Tensor, group: Group) -> None:
        self.tensor = tensor
        self.group = group
        install_hooks()
        _flags.add(self)


_flags: weakref.WeakSet[SkipFlagGuard] = weakref.WeakSet()
# Maps an optimiser to the clean-up that is due after its step. The function takes the optimiser.
_after_step: weakref.WeakKeyDictionary[torch.optim.Optimizer, Callable[[Any], None]] = weakref.WeakKeyDictionary()


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_end_step)


@not_compiled
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    _guard_step(optimizer, has_gradients=not callable(closure))
    if not callable(closure):
        return None

    def guarded_closure(*arguments: Any, **keywords: Any) -> Any:
        _end_step(optimizer)
        loss = closure(*arguments, **keywords)
        _guard_step(optimizer, has_gradients=True)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": guarded_closure}
    return (args[0], guarded_closure, *args[2:]), kwargs


@not_compiled
def _end_step(optimizer: Any, _args: Any = None, _kwargs: Any = None) -> None:
    if (finish := _after_step.pop(optimizer, None)) is not None:
        finish(optimizer)


def forget_interrupted_step(optimizer: Any) -> None:
    """Removes what the hooks and a `GradScaler` have left on an optimiser whose step has raised."""
    _end_step(optimizer)
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def _is_capturing(flag: torch.Tensor) -> bool:
    return flag.is_cuda and torch.cuda.is_current_stream_capturing()


def _guard_step(optimizer: Any, has_gradients: bool) -> None:
    """`has_gradients` is false before a closure has run, when a flag may still tell of the step before."""
    own = [one for one in list(synchronisers) if not one.closed and one.require_averaged(optimizer)]
    skipped = [one.step_state.skip_flag for one in own if has_gradients and one.step_state.may_skip]
    if not _flags and not skipped:
        return
    groups = optimizer.param_groups
    devices = {group["params"][0].device for group in groups if group["params"]}
    lost = [flag for flag in _flags if flag.tensor.device in devices]
    if not (flags := [flag.tensor for flag in lost] + skipped):
        return
    _end_step(optimizer)
    is_fused = supports_found_inf(optimizer) and all(group.get("fused") for group in groups)
    if is_fused and not (skipped and _lacks_momentum(optimizer)):
        _merge_into_found_inf(optimizer, flags)
    elif _is_capturing(flags[0]):
        _undo_if_lost(optimizer, _any_of(flags))
    else:
        for flag in lost:
            if flag.tensor.item():
                flag.group.check()
                raise UsageError("the optimiser cannot step, because the wrapper's skip_flag is set")
        if any(flag.item() for flag in skipped):
            _hide_gradients(optimizer)


def _lacks_momentum(optimizer: Any) -> bool:
    """Fused SGD would leave a new buffer of momentum uninitialised in a step that it skips."""
    parameters = (p for group in optimizer.param_groups if group.get("momentum") for p in group["params"])
    return any(p not in optimizer.state and p.grad is not None for p in parameters)


def _hide_gradients(optimizer: Any) -> None:
    hidden = [(parameter, parameter.grad) for group in optimizer.param_groups for parameter in group["params"]]
    for parameter, _ in hidden:
        parameter.grad = None

    def restore(_optimizer: Any) -> None:
        for parameter, gradient in hidden:
            parameter.grad = gradient

    _after_step[optimizer] = restore


def _any_of(flags: list[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(lambda merged, flag: merged.maximum(flag.to(merged.device)), flags)


def _merge_into_found_inf(optimizer: Any, flags: list[torch.Tensor]) -> None:
    found_inf = getattr(optimizer, "found_inf", None)
    optimizer.found_inf = merged = _any_of(flags if found_inf is None else [found_inf, *flags])

    def restore(optimizer: Any) -> None:
        # After a step that raised, GradScaler may have replaced `found_inf`.
        if getattr(optimizer, "found_inf", None) is not merged:
            return
        optimizer.found_inf = found_inf
        if found_inf is None:
            del optimizer.found_inf

    _after_step[optimizer] = restore


def _undo_if_lost(optimizer: Any, flag: torch.Tensor) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    tensors = [t.detach() for t in (*parameters, *state) if isinstance(t, torch.Tensor) and t.device == flag.device]
    saved = [tensor.clone() for tensor in tensors]

    def undo(_optimizer: Any) -> None:
        lost = flag != 0
        for tensor, before in zip(tensors, saved, strict=True):
            torch.where(lost, before, tensor, out=tensor)

    _after_step[optimizer] = undo
