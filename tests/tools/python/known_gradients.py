"""A model whose gradients are known, for tests that both of two ranks run under mpirun.

Rank r's input X is r + 1, so the mean gradient of a weight that multiplies it is 1.5.
"""

import unittest
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from gradsync.torch import _slot
from torch import nn
from torch_ranks import RANK, wrap

X = torch.tensor([RANK + 1.0])


class Weights(nn.Module):
    """Has a weight of 1 for each letter in `names`. Its forward pass calls the function that it is given."""

    def __init__(self, names: str = "a") -> None:
        super().__init__()
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.ones(1)))

    def forward(self, path: Callable[["Weights"], Any] = lambda self: self.a * X) -> Any:
        return path(self)

    def gradients(self) -> list[float | None]:
        return [None if p.grad is None else p.grad.item() for p in self.parameters()]


def wrapped(names: str = "a", **options: Any) -> tuple[Weights, nn.Module]:
    net = Weights(names)
    return net, wrap(net, **options)


class Case(unittest.TestCase):
    def setUp(self) -> None:
        """The weights are tiny, but are to be averaged in place like large ones, which is the harder way."""
        patch = mock.patch.object(_slot, "SMALL_BYTES", 0)
        patch.start()
        self.addCleanup(patch.stop)

    def assert_steps(self, net: Weights, step: Callable[[], object], expected: list[float]) -> None:
        """Checks five steps, since only the later ones overlap: with `.grad` set to None, and then zeroed."""
        for set_to_none in (True, True, True, False, False):
            net.zero_grad(set_to_none)
            step()
            self.assertEqual(net.gradients(), expected)
