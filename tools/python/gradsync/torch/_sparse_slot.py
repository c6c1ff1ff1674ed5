"""The slot of an embedding table whose gradient is sparse."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import UsageError
from .._group import Group
from ._collectives import sparse_sum
from ._slot import Slot


class SparseSlot(Slot):
    """Holds the rows as a sparse tensor, first this rank's and then the mean. `.grad` is never an alias."""

    def __init__(
        self,
        name: str,
        parameter: torch.Tensor,
        memory: Any,
        as_view: bool | None,
        hook: Callable[..., None],
        on_access: Callable[[], None],
    ) -> None:
        super().__init__(name, parameter, memory, False, hook, on_access)
        self._rows: torch.Tensor | None = None

    def try_alias(self, gradient: torch.Tensor, incoming: torch.Tensor | None = None) -> bool:
        if gradient.requires_grad:
            raise UsageError(f"the gradient of {self.name!r} has a graph; use torch.autograd.grad with create_graph")
        return False

    def begin_load(self, incoming: torch.Tensor | None) -> None:
        return None

    def load(self, gradient: torch.Tensor | None, incoming: torch.Tensor | None = None) -> bool:
        self.loaded = True
        if gradient is None:
            dtype, shape, device = self._metadata
            self._rows = torch.empty(0, dtype=dtype, device=device).view(0, *shape[1:])
            indices = self._rows.new_empty(1, 0, dtype=torch.int64)
            self._rows = torch.sparse_coo_tensor(indices, self._rows, shape, check_invariants=False).coalesce()
        else:
            self.try_alias(gradient)
            # The gradient is dense if the table is tied to a dense layer.
            self._rows = gradient.clone() if gradient.is_sparse else gradient.to_sparse(1)
        return True

    def average(self, group: Group, share: float) -> None:
        """Collective. `share` is this rank's part of the mean."""
        if share == 0:
            self.load(None)
        self._rows = sparse_sum(group, self.mean() * share)

    def mean(self) -> torch.Tensor:
        assert self._rows is not None
        return self._rows

    def norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(self.mean().values(), dtype=torch.float64)

    def store_mean(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        if (gradient := self.parameter.grad) is None:
            self.parameter.grad = self.mean()
        else:
            gradient.copy_(self.mean() if gradient.is_sparse else self.mean().to_dense())
        self.end_pass()

    def end_pass(self) -> None:
        self.loaded, self._rows = False, None

    def choose_fast_path(self) -> None:
        pass

    def unalias(self) -> bool:
        return True

    def _make_view(self) -> None:
        self.view = torch.from_dlpack(self._memory)
