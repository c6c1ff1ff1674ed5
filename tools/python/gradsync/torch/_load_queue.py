"""Copies gradients to their slots and marks them ready, a bucket at a time."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ._internals import copy_each, raw_stream
from ._reduction import Reduction
from ._slot import Slot

_gradient = operator.attrgetter("grad")


def _try_to_copy(targets: list[Any], sources: list[Any]) -> bool:
    """Returns false if a `.grad` among them is None or sparse. Looking at each would take as long as the copies."""
    try:
        copy_each(targets, sources)
    except (TypeError, RuntimeError):
        return False
    return True


class LoadQueue:
    """Holds the gradients whose hooks have run, until their bucket is full. Then one call copies them all."""

    def __init__(self, reduction: Reduction, slots: Sequence[Slot]) -> None:
        self._reduction = reduction
        self._slots = slots
        # The parameters and the views of the slots that are `batched`.
        self._parameters: dict[int, torch.Tensor] = {}
        self._views: dict[int, torch.Tensor] = {}
        self._device = reduction.group.device
        self._plan: list[list[int]] = []
        self._bucket_of: dict[int, int] = {}
        # The number of gradients that each bucket still lacks in this pass.
        self._missing: list[int] = []
        self._indices: list[int] = []
        # Those among them that `add_small` has queued.
        self._small: list[int] = []
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        # The stream that has written the queued gradients, as a handle and as PyTorch's object.
        self._raw_stream: int | None = None
        self._stream: Any = None

    def set_batched(self, indices: Iterable[int]) -> None:
        self._parameters = {index: self._slots[index].parameter for index in sorted(indices)}
        self._views = {index: self._slots[index].view for index in self._parameters}

    def store_batched_means(self) -> bool:
        """Does `store_mean` for all batched slots. Returns false if that must be called for each of them."""
        gradients = list(map(_gradient, self._parameters.values()))
        return _try_to_copy(gradients, list(self._views.values()))

    def begin_pass(self) -> None:
        # A trace is to show when each gradient became ready, so each is a batch of its own.
        plan = [[index] for index in range(len(self._reduction))] if self._reduction.records else self._reduction.plan()
        if plan != self._plan:
            self._plan = plan
            self._bucket_of = {index: bucket for bucket, members in enumerate(plan) for index in members}
        self._missing = list(map(len, plan))

    def add(self, index: int, slot: Slot, source: torch.Tensor) -> None:
        """`source` is the slot's own view if the gradient is there already."""
        if self._device is not None:
            self._follow_stream(self._device)
        if source is not slot.view:
            if not slot.may_wait:
                slot.copy_in(source)
            else:
                self._targets.append(slot.view)
                self._sources.append(source)
        self._indices.append(index)
        bucket = self._bucket_of[index]
        self._missing[bucket] -= 1
        if not self._missing[bucket]:
            self.flush()

    def add_small(self, index: int) -> None:
        """Does `add` for a slot that is `batched`. It touches neither the slot nor a tensor, which miss the cache."""
        if self._device is not None:
            self._follow_stream(self._device)
        self._small.append(index)
        self._indices.append(index)
        bucket = self._bucket_of[index]
        self._missing[bucket] -= 1
        if not self._missing[bucket]:
            self.flush()

    def flush(self) -> None:
        indices, self._indices = self._indices, []
        if indices:
            with self._on_own_stream():
                self._copy()
                self._reduction.mark_ready(indices)

    def cancel(self) -> None:
        """Marks nothing, but still copies, because a `.grad` may be an alias of its slot by now."""
        self._indices, self._small = [], []
        with self._on_own_stream():
            self._copy()

    def _follow_stream(self, device: int) -> None:
        if raw_stream(device) != self._raw_stream:
            self.flush()
            self._stream = torch.cuda.current_stream(device)
            self._raw_stream = self._stream.cuda_stream

    def _on_own_stream(self) -> contextlib.AbstractContextManager[object]:
        is_current = self._device is None or raw_stream(self._device) == self._raw_stream
        return contextlib.nullcontext() if is_current else torch.cuda.stream(self._stream)

    def _copy(self) -> None:
        targets, sources, self._targets, self._sources = self._targets, self._sources, [], []
        small, self._small = self._small, []
        gradients = list(map(_gradient, map(self._parameters.__getitem__, small)))
        if small and not _try_to_copy(list(map(self._views.__getitem__, small)), gradients):
            for index, gradient in zip(small, gradients, strict=True):
                self._slots[index].load(gradient)
        if targets:
            copy_each(targets, sources)
