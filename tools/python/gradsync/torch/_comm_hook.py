"""Reduces the buckets with a communication hook that was written for PyTorch's DDP."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._comm_hook import CommHook
from .._errors import UsageError
from .._group import Group
from .._reducer import Step
from ._backend import lend
from ._internals import copy_each
from ._reduction import Reduction, ReductionOptions
from ._sparse_slot import SparseSlot
from ._step_state import StepState


class GradBucket:
    """Has the methods of `torch.distributed.GradBucket`, which Python cannot construct."""

    def __init__(
        self,
        index: int,
        is_last: bool,
        buffer: torch.Tensor,
        parameters: list[torch.Tensor],
        shapes: list[torch.Size],
    ) -> None:
        self._index, self._is_last, self._buffer = index, is_last, buffer
        self._parameters, self._shapes = parameters, shapes

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters)

    def gradients(self) -> list[torch.Tensor]:
        parts = self._buffer.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


class TorchHook(NamedTuple):
    state: object
    function: Callable[[Any, Any], Any]

    @classmethod
    def checked(cls, state: Any, function: Callable[[Any, Any], Any], group: Group) -> "TorchHook":
        """Rejects what DDP rejects. If PyTorch's hooks find no process group of PyTorch's, lends them one."""
        if not callable(function):
            raise TypeError("Communication hook must be callable.")
        signature = inspect.signature(function)
        if (bucket := signature.parameters.get("bucket")) is not None and not _allows(
            bucket.annotation, dist.GradBucket
        ):
            raise ValueError("Communication hook: bucket annotation should be dist.GradBucket.")
        if not _allows(signature.return_annotation, torch.futures.Future[torch.Tensor]):
            raise ValueError("Communication hook: return annotation should be torch.futures.Future[torch.Tensor].")

        def lent(given: object) -> object:
            if isinstance(given, Group):
                return lend(given)
            return lend(group) if given is None and not dist.is_initialized() else given

        if getattr(function, "__module__", "").startswith("torch."):
            state = lent(state)
            if hasattr(state, "process_group"):
                state.process_group = lent(state.process_group)
        return cls(state, function)

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__qualname__)


def _allows(annotation: object, expected: object) -> bool:
    return annotation in (inspect.Signature.empty, expected) or isinstance(annotation, str)


class HookedReduction(Reduction):
    """Calls the hook as DDP does: on autograd's thread, in plan order, with each bucket packed into one tensor.

    The Reducer hears of the gradients only once the hook's results are back in its memory, and has a hook that does
    nothing. It still plans the buckets, finds the unused parameters, computes the norm and guards the step.
    """

    def __init__(
        self,
        group: Group,
        named: Mapping[str, torch.Tensor],
        sparse: Collection[int],
        step_state: StepState,
        options: ReductionOptions,
        hook: TorchHook,
    ) -> None:
        super().__init__(group, named, sparse, step_state, options, CommHook(hook.name, lambda *_: None))
        # An unused parameter delays one rank's buckets, which other collectives could then overtake on that rank alone.
        self.overlaps = self.overlaps and not self.find_unused_parameters
        self._hook = hook
        self._parameters = list(named.values())
        self._is_synchronised = False
        self._plan: list[list[int]] = []
        self._buffers: list[torch.Tensor] = []
        self._marked: dict[int, None] = {}
        self._futures: list[Any] = []

    def begin(self, sync: bool, has_data: bool = True) -> None:
        super().begin(sync, has_data)
        self._is_synchronised, self._marked, self._futures = sync, {}, []
        if not sync:
            return
        dense = ([index for index in members if index not in self.sparse] for members in self.plan())
        if (plan := list(filter(None, dense))) != self._plan:
            self._plan, self._buffers = plan, [torch.cat(self._gradients_of(members)) for members in plan]

    def mark_ready(self, indices: Sequence[int]) -> None:
        if not self._is_synchronised:
            super().mark_ready(indices)
            return
        self._marked.update(dict.fromkeys(indices))
        while len(self._futures) < len(self._plan) and all(
            map(self._marked.__contains__, self._plan[len(self._futures)])
        ):
            self._launch_next()

    def finish(self, sparse_slots: Sequence[SparseSlot], abandons: bool = False) -> Step | None:
        while len(self._futures) < len(self._plan):
            self._launch_next()
        for members, buffer, future in zip(self._plan, self._buffers, self._futures, strict=True):
            gradients = self._gradients_of(members)
            copy_each(gradients, self._result_of(future, buffer).split([len(gradient) for gradient in gradients]))
        self._futures = []
        super().mark_ready(list(self._marked))
        return super().finish(sparse_slots)

    def cancel(self) -> None:
        if self._futures:
            self._futures = []
            self.group.abort("backward raised an error after its communication hook had been called")
        super().cancel()

    def _gradients_of(self, members: Sequence[int]) -> list[torch.Tensor]:
        return [self._flat_gradients[index] for index in members]

    def _launch_next(self) -> None:
        position = len(self._futures)
        members, buffer = self._plan[position], self._buffers[position]
        torch.cat(self._gradients_of(members), out=buffer)
        parameters = [self._parameters[index] for index in members]
        shapes = [torch.Size(self._declared[index].shape) for index in members]
        # A hook that raises may have issued collectives, so it counts as launched.
        self._futures.append(None)
        bucket = GradBucket(position, position == len(self._plan) - 1, buffer, parameters, shapes)
        future = self._futures[position] = self._hook.function(self._hook.state, bucket)
        if not isinstance(future, torch.Future):
            raise UsageError(f"the communication hook must return a torch.futures.Future, and not {type(future)}")

    @staticmethod
    def _result_of(future: Any, buffer: torch.Tensor) -> torch.Tensor:
        result = future.wait()
        if isinstance(result, list | tuple) and len(result) == 1:
            result = result[0]
        if not isinstance(result, torch.Tensor) or result.numel() != len(buffer):
            found = f"{result.numel()} elements" if isinstance(result, torch.Tensor) else type(result)
            raise UsageError(f"the communication hook's future must hold {len(buffer)} elements, and not {found}")
        return result.detach().reshape(-1)
