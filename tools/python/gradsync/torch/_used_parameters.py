"""Tracks which parameters have had a gradient, and decides what becomes of the others."""

from collections.abc import Iterable, Sequence

import torch

from .._errors import UsageError
from .._group import Group
from .._reducer import Step
from ._completer import wait_for_turn
from ._slot import Slot
from ._tensors import current_stream, device_of, is_nonzero


class UsedParameters:
    """A parameter that no rank has used keeps its `.grad`, as under DDP. Each set holds indices of slots.

    With `find_unused_parameters`, the Reducer reports which those are. Without it, ranks that reached all parameters
    join no further collective, so a rank whose `.grad` is None has only the mean to go by. If that is all zeros, it
    cannot tell whether another rank has a `.grad`. The parameter is then *missing*, and the next optimiser step or
    forward pass raises unless another backward pass reaches it first. A pass that reached no parameter at all may
    only have been for the gradients of inputs, so after it only an optimiser raises.
    """

    def __init__(self, group: Group, slots: Sequence[Slot], find_unused_parameters: bool) -> None:
        self._group = group
        self._slots = slots
        self.find_unused_parameters = find_unused_parameters
        # The parameters that this rank has used since the last reduction, and those used by a pass that raised.
        self.locally: set[int] = set()
        self.unaveraged: set[int] = set()
        self.missing: set[int] = set()
        self._reached_any = False
        # The parameters that DDP would still wait for. Any pass that reaches one is averaged, whatever its graph.
        self.awaited: set[int] = set()
        # The parameters that the module has returned as outputs since the last reduction.
        self.returned: set[int] = set()

    def before_forward(self, trained: Iterable[int]) -> None:
        if self.unaveraged:
            self._group.check()
        self.awaited.clear()
        if self.missing and self._reached_any:
            self.require_used(trained)
            self.missing.clear()

    def require_used(self, indices: Iterable[int]) -> None:
        if missing := sorted(self.missing.intersection(indices)):
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            self._group.abort(
                f'the last step had no gradient for "{self._slots[missing[0]].name}"{more}. '
                "If a step may leave parameters out, set find_unused_parameters"
            )
            self._group.check()

    def require_averaged(self, index: int) -> None:
        slot = self._slots[index]
        if index in self.unaveraged and slot.parameter.grad is not None and is_nonzero(slot.parameter.grad):
            self._group.check()
            raise UsageError(f"the gradient of {slot.name!r} has not been averaged, since its backward pass raised")

    def find_unused(self, step: Step, unreached: Sequence[int], is_extra_pass: bool) -> set[int]:
        """Returns the parameters that no rank has used, out of those that this rank's pass has not reached."""
        slots, unused_here = self._slots, [index for index in unreached if index not in self.locally]
        if self.find_unused_parameters:
            return {index for index in unused_here if not step.used(index)}
        unset = [index for index in unused_here if slots[index].parameter.grad is None]
        if is_extra_pass:
            used = self.allreduce_used_map(unused_here)
            unused = set(unset) - set(used.nonzero().flatten().tolist()) if unset else set()
            self.missing &= unused
            return unused
        nonzero = torch.stack([is_nonzero(slots[index].mean()) for index in unset]).tolist() if unset else []
        unused = {index for index, has_mean in zip(unset, nonzero, strict=True) if not has_mean}
        self._reached_any = bool(self.locally)
        may_differ = self._reached_any or self._group.size > 1
        self.missing = {index for index in unused if may_differ and slots[index].parameter.requires_grad}
        return unused

    def after_reduction(self, unreached: Sequence[int], unused: set[int], is_extra_pass: bool) -> None:
        if is_extra_pass:
            self.awaited.intersection_update(unreached)
        elif self.find_unused_parameters:
            self.awaited = unused & self.returned
        else:
            self.awaited = {index for index in unreached if self._slots[index].parameter.requires_grad}
        self.returned.clear()
        self.locally.clear()
        self.unaveraged.clear()

    def allreduce_used_map(self, unused_here: Sequence[int]) -> torch.Tensor:
        used = torch.ones(len(self._slots), dtype=torch.uint8, device=device_of(self._group))
        if unused_here:
            used[list(unused_here)] = 0
        wait_for_turn(self._group)
        self._group.allreduce(used, "max", stream=current_stream(self._group.device))
        return used
