import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import _core
from ._arrays import Array, Tensor, implied
from ._group import Group, Work
from ._parameters import Parameter

# The address and the count of each buffer.
_Places = list[tuple[int, int]]


@dataclass(frozen=True)
class GradBucket:
    """The bucket that a communication hook is to reduce. Buckets are rebuilt, so keep state by parameter."""

    index: int
    parameters: tuple[int, ...]
    gradients: tuple[Tensor, ...]
    """The gradient of each parameter, in its shape."""
    buffers: tuple[Tensor, ...]
    """The same memory in as few tensors as possible. Any zeros between the gradients must stay zeros."""
    stream: int | None
    """On a GPU, the stream on which the hook must compute. Its operations use this by default."""


class CommHook(NamedTuple):
    """The caller's own reduction of a bucket. On the host it runs on a thread of the Reducer."""

    name: str
    """The ranks compare this."""
    reduce: Callable[[GradBucket, Group], Work | None]
    """Replaces the bucket's gradients by the result, in place, and returns no result. The group lasts until then."""


class HookCaller:
    """What the library calls for each bucket. The library refers to it weakly, so that a cycle can be collected."""

    def __init__(self, hook: CommHook, parameters: Sequence[Parameter]) -> None:
        self._reduce = hook.reduce
        self._parameters = parameters
        self._buckets: dict[int, GradBucket] = {}
        self.arena: _core.Handle | None = None

    def __call__(
        self, index: int, ids: list[int], places: _Places, ranges: _Places, stream: int, handle: "_core.Handle"
    ) -> str | None:
        """Returns a description of the exception, if the hook raises one."""
        group = Group(handle)
        try:
            if index not in self._buckets or self._buckets[index].parameters != tuple(ids):
                self._buckets[index] = self._describe(index, ids, places, ranges, stream or None)
            implied.stream = stream or None
            returned = self._reduce(self._buckets[index], group)
            # A hook that was written for DDP returns its result, which would silently be dropped.
            if returned is not None and not isinstance(returned, Work):
                return f"it returned a {type(returned).__name__}, but must leave its result in the bucket's gradients"
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return f"{error!r} at {place.filename}:{place.lineno}"
        finally:
            implied.stream = None
            group.close()
        return None

    def _describe(self, index: int, ids: list[int], places: _Places, ranges: _Places, stream: int | None) -> GradBucket:
        members = [self._parameters[id] for id in ids]
        if self.arena is None:
            own = tuple(p.gradient for p in members if p.gradient is not None)
            return GradBucket(index, tuple(ids), own, own, stream)
        gradients: list[Tensor] = [
            Array(self.arena, p.shape, p.dtype, address) for p, (address, _) in zip(members, places, strict=True)
        ]
        buffers: list[Tensor] = [Array(self.arena, (count,), members[0].dtype, address) for address, count in ranges]
        return GradBucket(index, tuple(ids), tuple(gradients), tuple(buffers), stream)
