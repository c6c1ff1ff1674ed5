"""Makes fused optimisers skip a step that was lost after backward had returned.

A fused optimiser's kernels do nothing while its `found_inf` tensor is 1. GradScaler sets and deletes that attribute
around each step, so the skip flags are merged into it from a hook, and only for the length of the step.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_flags: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_replaced: weakref.WeakKeyDictionary[torch.optim.Optimizer, torch.Tensor | None] = weakref.WeakKeyDictionary()


def heed(flag: torch.Tensor) -> None:
    """For as long as `flag` lives, fused optimisers on its device skip their step while it is 1."""
    _install_hooks()
    _flags[id(flag)] = flag


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_merge_flags)
    register_optimizer_step_post_hook(_restore)


def _merge_flags(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    groups = optimizer.param_groups
    if not all(group.get("fused") for group in groups):
        return
    devices = {group["params"][0].device for group in groups if group["params"]}
    flags = [flag for flag in _flags.values() if flag.device in devices]
    if not flags:
        return
    found_inf = _replaced[optimizer] = getattr(optimizer, "found_inf", None)
    if found_inf is not None:
        flags.insert(0, found_inf)
    optimizer.found_inf = functools.reduce(lambda merged, flag: merged.maximum(flag.to(merged.device)), flags)


def _restore(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    if optimizer not in _replaced:
        return
    optimizer.found_inf = _replaced.pop(optimizer)
    if optimizer.found_inf is None:
        del optimizer.found_inf
