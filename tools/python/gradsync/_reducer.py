import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal, NamedTuple

from . import _core, _lifetime
from ._arrays import Array, DType, ReduceOp, Tensor, capsule_of, capsules_of, enum_value, size_bytes
from ._comm_hook import CommHook, HookCaller
from ._errors import UsageError
from ._group import Group, Work
from ._parameters import Parameter, declare

Storage = Literal["views", "inplace", "staged"]
ShardRule = Literal["elements", "whole_parameters"]


class SparseRows(NamedTuple):
    indices: Tensor
    """The rows' numbers, as i64."""
    values: Tensor
    """The rows, one for each number."""


class ReducedBucket(NamedTuple):
    parameters: list[int]
    gradients: list[Tensor]


class GradientNorm(NamedTuple):
    value: float
    finite: bool


@dataclass(frozen=True)
class BucketTiming:
    size_bytes: int
    wire_bytes: int
    ready_us: float
    launched_us: float
    started_us: float
    done_us: float


@dataclass(frozen=True)
class StepStatistics:
    backward_us: float
    exposed_us: float
    communication_us: float
    gradient_bytes: int
    wire_bytes: int
    buckets: list[BucketTiming]
    sparse_bytes: int = 0


class Step:
    """The result of a backward pass. It is valid until its Reducer's next `begin` or `cancel`."""

    def __init__(self, reducer: "Reducer", handle: "_core.Handle") -> None:
        self._reducer = reducer
        self._handle = handle

    @property
    def reduced(self) -> bool:
        """False after a pass that only accumulated, and for a step that all ranks are to skip."""
        return _core.step_outcome(self._handle)[0]

    @property
    def number(self) -> int:
        return _core.step_outcome(self._handle)[1]

    @property
    def total_weight(self) -> float:
        return _core.step_outcome(self._handle)[2]

    @property
    def collectives(self) -> int:
        return _core.step_collectives(self._handle)

    def used(self, id: int) -> bool:
        """Whether any rank used the parameter since the previous reduction."""
        return _core.step_used(self._handle, id)

    def gradient(self, id: int) -> Tensor:
        """The reduced gradient: the caller's own tensor, or an `Array`."""
        return self._reducer._tensor_at(id, _core.step_gradient(self._handle, id))

    def rows(self, id: int) -> SparseRows:
        """The result of a sparse parameter: each row that any rank gave, once and in ascending order."""
        indices, values, count = _core.step_rows(self._handle, id)
        arena, parameter = _core.sparse_arena(self._reducer._handle, id), self._reducer._parameters[id]
        shape = (count, *parameter.shape[1:])
        return SparseRows(Array(arena, (count,), "i64", indices), Array(arena, shape, parameter.dtype, values))

    def norm(self) -> GradientNorm:
        """Needs `compute_norm`. On a GPU it waits for the device, which `Reducer.norm_buffer` avoids."""
        return GradientNorm(*_core.step_norm(self._handle))

    def statistics(self) -> StepStatistics:
        """Needs `record_timings`, and synchronises."""
        fields = _core.step_statistics(self._handle)
        return StepStatistics(*fields[:5], [BucketTiming(*bucket) for bucket in fields[5]], fields[6])

    def synchronize(self) -> None:
        _core.step_synchronize(self._handle)


class Reducer(_lifetime.Resource):
    """Averages gradients across the ranks of a group. A parameter's id is its position in `parameters`."""

    def __init__(
        self,
        group: Group,
        parameters: Sequence[Parameter],
        *,
        storage: Storage = "views",
        find_unused_parameters: bool = False,
        send_unused_contents: bool = False,
        op: Literal["mean", "sum"] = "mean",
        deterministic: bool = False,
        overlap: bool = True,
        copy_back: bool = True,
        first_bucket_bytes: int = 1 << 20,
        bucket_bytes: int = 25 << 20,
        plan: Sequence[Sequence[int]] | None = None,
        record_timings: bool = False,
        step_agreement: bool = False,
        sharded: bool = False,
        wire_dtype: DType | Literal["int8"] | None = None,
        compute_norm: bool = False,
        trace_folder: str | os.PathLike[str] = "",
        plan_file: str | os.PathLike[str] = "",
        shard_rule: ShardRule = "elements",
        bucket_results: bool = False,
        comm_hook: CommHook | None = None,
        small_last_bucket: bool = True,
    ) -> None:
        self._group = group
        self._parameters = list(parameters)
        self._pass_stream: int | None = None
        # The caller's tensors that the library may use, each with the capsule that keeps its memory alive.
        self._caller_gradients = {
            id: (p.gradient, capsule_of(p.gradient, None))
            for id, p in enumerate(self._parameters)
            if p.gradient is not None
        }
        declared = [
            declare(p, self._caller_gradients.get(id, (None, None))[1]) for id, p in enumerate(self._parameters)
        ]
        # The rows of this pass, which a GPU may not have copied yet.
        self._given_rows: list[object] = []
        if comm_hook is not None and not (isinstance(comm_hook, CommHook) and callable(comm_hook.reduce)):
            raise UsageError("comm_hook must be gradsync.CommHook(name, function)")
        self._hook_caller = hook_caller = None if comm_hook is None else HookCaller(comm_hook, self._parameters)
        options = SimpleNamespace(
            storage=enum_value(storage, Storage),
            find_unused_parameters=find_unused_parameters,
            send_unused_contents=send_unused_contents,
            op=enum_value(op, ReduceOp),
            deterministic=deterministic,
            overlap=overlap,
            copy_back=copy_back,
            first_bucket_bytes=first_bucket_bytes,
            bucket_bytes=bucket_bytes,
            small_last_bucket=small_last_bucket,
            plan=plan,
            record_timings=record_timings,
            step_agreement=step_agreement,
            sharded=sharded,
            wire_dtype=None if wire_dtype is None else enum_value("i8" if wire_dtype == "int8" else wire_dtype, DType),
            compute_norm=compute_norm,
            trace_folder=os.fspath(trace_folder),
            plan_file=os.fspath(plan_file),
            shard_rule=enum_value(shard_rule, ShardRule),
            bucket_results=bucket_results,
            comm_hook_name="" if comm_hook is None else comm_hook.name,
            comm_hook=None if hook_caller is None else weakref.proxy(hook_caller),
        )
        super().__init__(_core.reducer(group._handle, declared, options))
        self._arena = None if storage == "inplace" else _core.arena(self._handle)
        if hook_caller is not None:
            hook_caller.arena = self._arena

    def _tensor_at(self, id: int, address: int) -> Tensor:
        if self._arena is not None:
            start, size, _ = _core.allocation_info(self._arena)
            shape, dtype = self._parameters[id].shape, self._parameters[id].dtype
            if start <= address <= start + size - size_bytes(shape, dtype):
                return Array(self._arena, shape, dtype, address)
        return self._caller_gradients[id][0]

    def gradient(self, id: int) -> Tensor:
        """The tensor that backward writes to. With "views" it is an `Array`, for the framework's `from_dlpack`."""
        return self._tensor_at(id, _core.gradient(self._handle, id))

    def zero_gradients(self, *, stream: int | None = None) -> None:
        _core.zero_gradients(self._handle, stream)

    def begin(
        self, *, sync: bool = True, stream: int | None = None, step: int | None = None, weight: float = 1
    ) -> None:
        """Starts a backward pass. `stream` is the default for its calls of `mark_ready` and `finish`."""
        _core.begin(self._handle, sync, stream, step, weight)
        self._pass_stream = stream
        self._given_rows.clear()

    def mark_ready(
        self,
        id: int,
        gradient: Tensor | None = None,
        *,
        stream: int | None = None,
        rows: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Call it from the autograd hook. `gradient` is required with "staged", and rejected with other storage.

        A sparse parameter takes `rows` instead: the indices and the values of the rows to add, which are copied.
        """
        if rows is not None:
            if gradient is not None:
                raise UsageError("mark_ready: give `gradient` or `rows`, and not both")
            self._check_row_shape(id, rows[1])
            indices, values = capsules_of(rows, self._stream_or_default(stream))
            _core.mark_rows_ready(self._handle, id, indices, values, stream)
            self._given_rows += [indices, values]
            return
        if gradient is None:
            _core.mark_ready(self._handle, id, None, stream)
            return
        capsule = capsule_of(gradient, self._stream_or_default(stream))
        _core.mark_ready(self._handle, id, capsule, stream)
        self._caller_gradients[id] = (gradient, capsule)

    def mark_unused(self, id: int) -> None:
        _core.mark_unused(self._handle, id)

    def buckets(self, *, stream: int | None = None) -> Iterator[ReducedBucket]:
        """Ends backward, and yields the buckets as they arrive. Needs `bucket_results`, and `finish` must follow."""
        while (bucket := _core.next_bucket(self._handle, self._stream_or_default(stream)))[0]:
            yield ReducedBucket(bucket[0], list(map(self._tensor_at, *bucket)))

    def finish(self, *, stream: int | None = None) -> Step:
        return Step(self, _core.finish(self._handle, self._stream_or_default(stream)))

    def cancel(self) -> None:
        """Cancels the passes since the last reduction. If a bucket has been launched, this fails the group."""
        _core.cancel(self._handle)

    def abandon(self, *, stream: int | None = None) -> Step:
        """Call it instead of `finish` to make all ranks skip this step. Needs `step_agreement`."""
        return Step(self, _core.abandon(self._handle, self._stream_or_default(stream)))

    def join(self, *, stream: int | None = None) -> Step | None:
        """With `step_agreement`, a rank with no more data shadows the others' step. None once all have joined."""
        handle = _core.join(self._handle, stream)
        return None if handle is None else Step(self, handle)

    def shard(self, id: int, rank: int | None = None) -> slice:
        """The part of the flattened parameter whose result `rank`, or this rank, receives."""
        begin, count = _core.shard(self._handle, id, rank)
        return slice(begin, begin + count)

    def allgather_shards(
        self, parameters: Sequence[Tensor | None], *, stream: int | None = None, wait: bool = True
    ) -> Work:
        """Allgathers the shards in place. Pass a tensor for each parameter, or None to skip that parameter."""
        capsules = [None if tensor is None else capsule_of(tensor, stream) for tensor in parameters]
        return Work(_core.allgather_shards(self._handle, capsules, self._group.device, stream), capsules, stream, wait)

    def allgather_in_forward_order(
        self, parameters: Sequence[Tensor | None], *, stream: int | None = None
    ) -> list[Work]:
        """Like `allgather_shards`, but returns a `Work` for each parameter, to wait for just before forward uses it."""
        capsules = [None if tensor is None else capsule_of(tensor, stream) for tensor in parameters]
        handles = _core.allgather_in_forward_order(self._handle, capsules, self._group.device, stream)
        return [Work(handle, [capsule], stream, wait=False) for handle, capsule in zip(handles, capsules, strict=True)]

    def norm_buffer(self) -> Array:
        """With `compute_norm`, holds the norm and a flag that is 1 if it is not finite. Read it after `finish`."""
        return Array(_core.norm_buffer(self._handle), (2,), "f64")

    def skip_flag(self) -> Array:
        """An f32 scalar: 1 once a step has been lost after its `finish`. An optimiser on the stream must then skip."""
        return Array(_core.skip_flag(self._handle), (), "f32")

    def plan(self) -> list[list[int]]:
        """The ids in each bucket, in launch order."""
        return _core.plan(self._handle)

    def _check_row_shape(self, id: int, values: Tensor) -> None:
        """The library sees only counts, which transposed values would get right."""
        given = tuple(getattr(values, "shape", ()))
        if len(given) > 1 and 0 <= id < len(self._parameters) and (parameter := self._parameters[id]).sparse_rows:
            row = tuple(parameter.shape[1:])
            if given[len(given) - len(row) :] != row:
                raise UsageError(f"mark_ready: a row of {parameter.name!r} has the shape {row}, but values has {given}")

    def _stream_or_default(self, stream: int | None) -> int | None:
        return self._pass_stream if stream is None else stream

    def _abort_with(self, error: BaseException) -> None:
        self._group._abort_with(error)
