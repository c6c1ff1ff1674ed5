"""Copies gradients to their slots and marks them ready, a bucket at a time."""

import contextlib
from typing import Any

import torch

from ._internals import copy_each, raw_stream
from ._reduction import Reduction
from ._slot import Slot


class LoadQueue:
    """Holds the gradients whose hooks have run, until their bucket is full. Then one call copies them all."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._device = reduction.group.device
        self._plan: list[list[int]] = []
        self._bucket_of: dict[int, int] = {}
        # The number of gradients that each bucket still lacks in this pass.
        self._missing: list[int] = []
        self._indices: list[int] = []
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        # The stream that has written the queued gradients, as a handle and as PyTorch's object.
        self._raw_stream: int | None = None
        self._stream: Any = None

    def begin_pass(self) -> None:
        # A trace is to show when each gradient became ready, so each is a batch of its own.
        plan = [[index] for index in range(len(self._reduction))] if self._reduction.records else self._reduction.plan()
        if plan != self._plan:
            self._plan = plan
            self._bucket_of = {index: bucket for bucket, members in enumerate(plan) for index in members}
        self._missing = list(map(len, plan))

    def add(self, index: int, slot: Slot, source: torch.Tensor) -> None:
        """`source` is the slot's own view if the gradient is there already."""
        if self._device is not None and raw_stream(self._device) != self._raw_stream:
            self.flush()
            self._stream = torch.cuda.current_stream(self._device)
            self._raw_stream = self._stream.cuda_stream
        self._indices.append(index)
        if source is not slot.view:
            if not slot.may_wait:
                slot.view.copy_(source)
            else:
                self._targets.append(slot.view)
                self._sources.append(source)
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
        self._indices = []
        with self._on_own_stream():
            self._copy()

    def _on_own_stream(self) -> contextlib.AbstractContextManager[object]:
        is_current = self._device is None or raw_stream(self._device) == self._raw_stream
        return contextlib.nullcontext() if is_current else torch.cuda.stream(self._stream)

    def _copy(self) -> None:
        targets, sources, self._targets, self._sources = self._targets, self._sources, [], []
        if targets:
            copy_each(targets, sources)
