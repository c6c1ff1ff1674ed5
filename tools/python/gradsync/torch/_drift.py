"""Detects replicas that drift apart because a weight was updated with a rank's local gradient instead of the mean.

That can happen in a parameter's hook, or after a *local* backward pass, which bypasses the wrapper. Each rank watches
for a sign of it without communicating: a weight's version counter, or its *fingerprint* (its sum and its norm). Only
after such a sign do the ranks compare the tensors, since one rank alone may have hooks or make a local pass.
"""

from collections.abc import Iterable, Sequence

import torch

from .._errors import UsageError
from .._group import Group
from ._internals import graph_task_id, post_accumulate_hooks, tensor_hooks, version
from ._slot import Slot
from ._tensors import compare, is_nonzero

# A change through `.data` does not bump the version counter. So a weight is fingerprinted in this many passes after a
# hook is added to it, and for as long as no optimiser has stepped it.
_CHECKED_PASSES = 3


def _fingerprint(parameter: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_real(parameter.detach().resolve_conj()) if parameter.is_complex() else parameter.detach()
    return torch.stack([values.sum(dtype=torch.float64), torch.linalg.vector_norm(values, dtype=torch.float64)])


def _has_changed(parameter: torch.Tensor, fingerprint: torch.Tensor) -> bool:
    return not torch.allclose(_fingerprint(parameter), fingerprint.to(parameter.device), 0, 0, equal_nan=True)


def _is_nonzero(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and bool(is_nonzero(gradient))


def _first_different(group: Group, named: Sequence[tuple[str, torch.Tensor]]) -> str | None:
    found = compare(group, [tensor for _, tensor in named]) if named else None
    return None if found is None else named[found.tensor][0]


class HookUpdateCheck:
    """Raises if a hook changes its parameter differently on each rank, as a hand-written optimiser would."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # For each slot: how many hooks it had in the last pass, and for how many passes it has had them.
        self._hooks: dict[Slot, tuple[int, int]] = {}
        self._before: list[tuple[Slot, int, torch.Tensor | None]] = []
        # The slots with hooks that no optimiser has stepped since their hooks changed.
        self.unstepped: set[Slot] = set()

    def begin_pass(self, slots: Iterable[Slot]) -> None:
        earlier, self._hooks, self._before = self._hooks, {}, []
        for slot in slots:
            parameter = slot.parameter
            on_tensor = len(post_accumulate_hooks(parameter) or ()) + len(tensor_hooks(parameter) or ())
            if count := on_tensor + max(len(slot.node_hooks) - 1, 0):
                earlier_count, passes = earlier.get(slot, (0, 0))
                passes = passes + 1 if count == earlier_count else 1
                self._hooks[slot] = count, passes
                if passes == 1:
                    self.unstepped.add(slot)
                fingerprint = _fingerprint(parameter) if passes <= _CHECKED_PASSES or slot in self.unstepped else None
                self._before.append((slot, version(parameter), fingerprint))

    def end_pass(self) -> None:
        before, self._before = self._before, []
        changed = [
            (slot.name, slot.parameter)
            for slot, old_version, fingerprint in before
            if version(slot.parameter) != old_version
            or (fingerprint is not None and _has_changed(slot.parameter, fingerprint))
        ]
        if (name := _first_different(self._group, changed)) is not None:
            raise UsageError(
                f"a hook has changed {name!r} inside backward, so that it differs between ranks. "
                "Update the weights after backward has returned"
            )


class LocalPassCheck:
    """Tracks *mixed* gradients: those that a local pass has added to before their means were applied or zeroed.

    Such a pass may add the same on all ranks, as a penalty on the weights does, or its result may be discarded.
    So this raises only if an update uses gradients that differ between ranks.
    """

    def __init__(self, group: Group, slots: Sequence[Slot]) -> None:
        self._group = group
        self._slots = slots
        # Whether a pass has been averaged since the last forward pass and the last step of an optimiser.
        self.has_unapplied_means = False
        # Maps the index of each mixed gradient to the fingerprint of its weight.
        self.mixed: dict[int, torch.Tensor] = {}
        self._task = -1

    def note_local(self, index: int, incoming: torch.Tensor | None) -> None:
        """Called from the hook in a local pass, after autograd has added `incoming` to the gradient."""
        slot = self._slots[index]
        # Another wrapper may be averaging this pass.
        if not self.has_unapplied_means or len(slot.node_hooks) > 1:
            return
        if self._task != graph_task_id():
            self._task = graph_task_id()
            gradient = slot.parameter.grad
            earlier = gradient if gradient is None or incoming is None else gradient + -incoming
            others = (other.parameter.grad for other in self._slots if other is not slot)
            if not _is_nonzero(earlier) and not any(map(_is_nonzero, others)):
                self.has_unapplied_means = False
                self.mixed.clear()
                return
        if index not in self.mixed:
            self.mixed[index] = _fingerprint(slot.parameter)

    def note_averaged(self, unused: set[int]) -> None:
        self.has_unapplied_means = True
        if self.mixed:
            self.mixed = {index: self.mixed[index] for index in unused & self.mixed.keys()}

    def before_step(self, stepped: Sequence[int]) -> None:
        slots = [self._slots[index] for index in sorted(self.mixed.keys() & stepped)]
        if any(_is_nonzero(slot.parameter.grad) for slot in slots):
            gradients = [(slot.name, slot.parameter.grad) for slot in slots]
            self._require_same([(name, gradient.to_dense()) for name, gradient in gradients if gradient is not None])
        for index in stepped:
            self.mixed.pop(index, None)

    def before_forward(self) -> None:
        """Catches a hand-written update, which calls no optimiser hook and so shows only as a change in the weights."""
        self.has_unapplied_means = False
        if mixed := self.mixed:
            self.mixed = {}
            slots = [self._slots[index] for index in sorted(mixed)]
            if any(_has_changed(self._slots[index].parameter, before) for index, before in mixed.items()):
                self._require_same([(slot.name, slot.parameter) for slot in slots])

    def _require_same(self, named: Sequence[tuple[str, torch.Tensor]]) -> None:
        if (name := _first_different(self._group, named)) is not None:
            raise UsageError(
                f"the update of {name!r} differs between ranks, because a backward pass that did not go through the "
                "wrapper followed the averaged one. Add up the losses, and call `backward` once"
            )
