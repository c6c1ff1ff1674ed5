"""The wrapper's Reducer, with the work that follows its `finish`."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence

import torch

from .. import _core
from .._arrays import DType, Tensor
from .._comm_hook import CommHook
from .._group import Group
from .._parameters import Parameter
from .._reducer import Reducer, Step
from ._completer import wait_for_turn
from ._internals import multiply_each
from ._sparse_slot import SparseSlot
from ._step_state import StepState
from ._tensors import current_stream, declare


@dataclasses.dataclass(frozen=True)
class ReductionOptions:
    """These are passed to the Reducer."""

    find_unused_parameters: bool = False
    first_bucket_bytes: int = 1 << 20
    bucket_bytes: int = 25 << 20
    small_last_bucket: bool = True
    deterministic: bool = False
    overlap: bool = True
    wire_dtype: DType | None = None
    step_agreement: bool = False
    compute_norm: bool = False
    trace_folder: str | os.PathLike[str] = ""
    plan_file: str | os.PathLike[str] = ""

    @property
    def records(self) -> bool:
        return bool(self.trace_folder or os.environ.get("GRADSYNC_TRACES"))


class Reduction:
    """A parameter's index is its position in `named`. Every call uses PyTorch's current stream.

    `sparse` has the ids of the tables with sparse gradients. To the Reducer each is an empty parameter, which still
    has its place among the used ones. Their rows are averaged apart, since PyTorch gives no bound on their number.
    """

    def __init__(
        self,
        group: Group,
        named: Mapping[str, torch.Tensor],
        sparse: Collection[int],
        step_state: StepState,
        options: ReductionOptions,
        comm_hook: CommHook | None = None,
    ) -> None:
        self.group = group
        self.step_state = step_state
        self.sparse = {index for index, parameter in enumerate(named.values()) if id(parameter) in sparse}
        self.overlaps = options.overlap
        self.find_unused_parameters = options.find_unused_parameters
        self.records = options.records
        self._has_agreement = options.step_agreement
        self._weight = 1.0
        self._pass_stream: torch.cuda.Stream | None = None
        self._declared = [
            Parameter(f"{name} (sparse, {list(parameter.shape)})", (0,))
            if index in self.sparse
            else declare(name, parameter)
            for index, (name, parameter) in enumerate(named.items())
        ]
        wait_for_turn(group)
        self._reducer = Reducer(group, self._declared, send_unused_contents=True, comm_hook=comm_hook, **vars(options))
        self._lost_flag = torch.from_dlpack(self._reducer.skip_flag())
        self._norm_and_flag = None if step_state.norm is None else torch.from_dlpack(self._reducer.norm_buffer())

    def __len__(self) -> int:
        return len(self._declared)

    def memory(self, index: int) -> Tensor:
        return self._reducer.gradient(index)

    def plan(self) -> list[list[int]]:
        return self._reducer.plan()

    def begin(self, sync: bool, has_data: bool = True) -> None:
        self._weight = self.step_state.weight * has_data if sync and self._has_agreement else 1
        if self.group.device is not None:
            self._pass_stream = torch.cuda.current_stream(self.group.device)
        self._reducer.begin(sync=sync, stream=self._stream(), weight=self._weight)

    def mark_ready(self, indices: Sequence[int]) -> None:
        _core.mark_all_ready(self._reducer._handle, indices, self._stream())

    def finish_accumulating(self) -> None:
        self._reducer.finish(stream=self._stream())

    def finish(self, sparse_slots: Sequence[SparseSlot], abandons: bool = False) -> Step | None:
        """Leaves the means in the slots. For a step that all ranks skip it leaves zeros, and returns None."""
        step_state, stream = self.step_state, self._stream()
        # The Reducer waits only for the stream of the pass before it sends a gradient that has not been marked.
        if self._pass_stream is not None and self._pass_stream.cuda_stream != stream:
            self._pass_stream.wait_stream(torch.cuda.current_stream(self.group.device))
        self._pass_stream = None
        step = self._reducer.abandon(stream=stream) if abandons else self._reducer.finish(stream=stream)
        step_state.reductions += 1
        # The host needs no flag, since a lost step has raised by now.
        if self.group.device is not None:
            step_state.lost_flag.copy_(self._lost_flag)
        if self._has_agreement and not step.reduced:
            self._skip(sparse_slots)
            return None
        # A rank that has joined has no weight, so a weighted mean leaves it out already.
        scale = 1 if self._has_agreement else step_state.scale
        if scale != 1:
            multiply_each(self._flat_gradients, scale)
        for slot in sparse_slots:
            slot.average(self.group, scale * self._weight / step.total_weight)
        if step_state.may_skip:
            self._publish_flag(sparse_slots, scale)
        return step

    def cancel(self) -> None:
        self._reducer.cancel()

    def close(self) -> None:
        self._reducer.close()

    @functools.cached_property
    def _flat_gradients(self) -> list[torch.Tensor]:
        return [torch.from_dlpack(self.memory(index)).view(-1) for index in range(len(self))]

    def _stream(self) -> int | None:
        return current_stream(self.group.device)

    def _skip(self, sparse_slots: Sequence[SparseSlot]) -> None:
        self._reducer.zero_gradients(stream=self._stream())
        for slot in sparse_slots:
            slot.load(None)
        self.step_state.skip_flag.fill_(1)
        if self.step_state.norm is not None:
            self.step_state.norm.zero_()

    def _publish_flag(self, sparse_slots: Sequence[SparseSlot], scale: float) -> None:
        step_state = self.step_state
        if self._norm_and_flag is None or step_state.norm is None:
            step_state.skip_flag.copy_(step_state.lost_flag)
            return
        norm, flag = self._norm_and_flag
        torch.mul(norm, scale, out=step_state.norm)
        for slot in sparse_slots:
            torch.hypot(step_state.norm, slot.norm(), out=step_state.norm)
            flag = flag.maximum(~step_state.norm.isfinite())
        step_state.skip_flag.copy_(flag)
