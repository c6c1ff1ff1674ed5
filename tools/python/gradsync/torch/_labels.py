"""Puts the names of parameters into PyTorch's profiles, which have only their shapes."""

import functools

import torch

from ._internals import profiled


def label_gradients(module: torch.nn.Module) -> None:
    """Marks each gradient in a profile with its parameter's name, which `gradsync import` then keeps.

    `module` may be inside any `DistributedDataParallel`. This hooks each parameter, so call it only to profile.
    """
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        module = module.module
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(functools.partial(_mark, f"gradient of {name}"))


def _mark(label: str, _parameter: torch.Tensor) -> None:
    with profiled(label):
        pass
