"""Lists what a module and all its submodules hold, and notices any change without walking them again."""

import itertools
import operator
from collections.abc import Sequence

import torch

from ._internals import has_backward_hooks, hooks_added, module_tables, post_accumulate_hooks

requires_grad = operator.attrgetter("requires_grad")


def are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Contents:
    """A tied tensor is listed once for each module that has it. A list is replaced only when its contents change."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules, seen = [root], {id(root), id(None)}
        tables = []
        for module in self._modules:
            tables += module_tables(module)
            for child in tables[-1].values():
                if id(child) not in seen:
                    seen.add(id(child))
                    self._modules.append(child)
        self._parameters, self.buffers = (
            [tensor for table in tables[kind::3] for tensor in table.values() if tensor is not None] for kind in (0, 1)
        )
        # A dictionary's view follows its changes. The tables of a scripted module are no dictionaries, and do not.
        self._can_watch = all(isinstance(table, dict) for table in tables)
        self._tables = tables
        self._empty_tables = list(itertools.filterfalse(None, tables))
        self._views = [table.values() for table in tables if table]
        self._values = list(itertools.chain.from_iterable(self._views))
        self._flags: list[bool] | None = None
        self.trained: list[torch.Tensor] = []
        self.frozen: list[torch.Tensor] = []
        self._unhooked_at = -1

    def is_current(self, root: torch.nn.Module) -> bool:
        """Runs no Python code for any module or tensor."""
        if root is not self._modules[0] or not self._can_watch or any(self._empty_tables):
            return False
        join = itertools.chain.from_iterable
        has_same_tables = all(map(operator.is_, join(map(module_tables, self._modules)), self._tables))
        return has_same_tables and are_same(list(join(self._views)), self._values)

    def update_trained(self) -> None:
        if (flags := list(map(requires_grad, self._parameters))) != self._flags:
            self._flags, self._unhooked_at = flags, -1
            self.trained = list(itertools.compress(self._parameters, flags))
            self.frozen = list(itertools.filterfalse(requires_grad, self._parameters))

    def has_backward_hooks(self, wrapper: torch.nn.Module) -> bool:
        """Whether a module or a trained parameter has a hook that can see a gradient which has been accumulated."""
        if (added := hooks_added()) != self._unhooked_at and (
            has_backward_hooks([wrapper, *self._modules]) or any(map(post_accumulate_hooks, self.trained))
        ):
            return True
        self._unhooked_at = added
        return False
