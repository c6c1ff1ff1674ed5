"""Drives a Reducer from autograd's hooks.

Each parameter's AccumulateGrad node has a hook, and so has each output of the module. The first hook to run in a
backward pass calls `Reducer.begin` and queues a callback for the end of the pass. A parameter's hook hands its gradient
to the `LoadQueue`, which loads it into its slot and marks it ready. The callback marks the rest, calls `Reducer.finish`
and writes the means to `.grad`.
"""

import functools
import operator
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._errors import UsageError
from ._drift import HookUpdateCheck, LocalPassCheck
from ._forward_log import ForwardLog
from ._internals import (
    accumulates_everywhere,
    accumulators,
    after_backward,
    copy_each,
    graph_task_id,
    hook_output,
    hooks_added,
    in_backward,
    in_compiled_autograd,
    post_accumulate_hooks,
    profiled,
    tensor_hooks,
)
from ._load_queue import LoadQueue
from ._reduction import Reduction
from ._slot import Slot
from ._sparse_slot import SparseSlot
from ._used_parameters import UsedParameters

_shape = operator.attrgetter("shape")
_node_hooks = operator.attrgetter("node_hooks")


def _call_if_alive(weak_self: "weakref.ref[Synchroniser]", method: Callable[..., None], *args: Any) -> None:
    if (alive := weak_self()) is not None and not alive.closed:
        method(alive, *args)


class _Pass:
    """A running backward pass. Only autograd holds its callback, so a dead `callback` means that backward raised."""

    def __init__(self, sync: bool, is_extra: bool, callback: Callable[[], None]) -> None:
        self.sync = sync
        # Whether another pass has been averaged since the last forward pass.
        self.is_extra = is_extra
        self.hook_calls: dict[int, int] = {}
        self.marked: set[int] = set()
        # The parameters whose hooks may take one of the two fast paths. A batched one is removed when its hook has run.
        self.unbatched: Collection[int] = ()
        self.batched: set[int] = set()
        # The batched parameters whose hooks have run, but which `hook_calls` and `marked` do not show yet.
        self.unrecorded: list[int] = []
        # The parameters whose hooks have taken no fast path.
        self.on_slow_path: set[int] = set()
        self.callback = weakref.ref(callback)


class Synchroniser:
    """Averages every `.grad` by the end of each synchronised backward pass.

    A gradient that the pass did not reach is sent unchanged. Averaging a mean again does not change it, so any number
    of backward passes may follow one forward pass, each over any of the parameters.

    A hook normally runs once in a pass, but under reentrant checkpointing it runs once for each use. So a hook marks
    its gradient ready only if earlier passes have called it once; other gradients are marked at the end of the pass.
    """

    def __init__(
        self, reduction: Reduction, named: Mapping[str, torch.Tensor], log: ForwardLog, as_view: bool | None
    ) -> None:
        self.closed = False
        self.step_state = reduction.step_state
        self._slots: list[Slot] = []
        self._group = group = reduction.group
        self._log = log
        self._reduction = reduction
        self._queue = LoadQueue(reduction, self._slots)
        self._ids = {id(parameter): index for index, parameter in enumerate(named.values())}
        self._max_hook_calls = [0] * len(named)
        # The parameters whose hooks may mark them ready, so that their allreduce overlaps with backward.
        self._overlapped: set[int] = set()
        self._pass: _Pass | None = None
        # The last graph task that has been averaged or found to bypass the wrapper. Its graph is not searched again.
        self._last_task = -1
        # The last `backward(inputs=...)` or `autograd.grad` call that has gone through an output of the module.
        self._task_through_output = -1
        self._used = UsedParameters(group, self._slots, reduction.find_unused_parameters)
        self._hook_update_check = HookUpdateCheck(group)
        self._local_pass_check = LocalPassCheck(group, self._slots)

        # The hooks hold weak references, so that the parameters do not keep a dropped wrapper alive.
        weak_self = weakref.ref(self)
        self._weak_callback = functools.partial(functools.partial, _call_if_alive, weak_self)
        for index, (name, parameter) in enumerate(named.items()):
            hook = functools.partial(self._hook, weak_self, index)
            on_access = self._weak_callback(Synchroniser._on_access, index)
            kind = SparseSlot if index in reduction.sparse else Slot
            self._slots.append(kind(name, parameter, reduction.memory(index), as_view, hook, on_access))
        self._sparse_slots = [slot for slot in self._slots if isinstance(slot, SparseSlot)]
        self._parameters = list(named.values())
        # The last list that `covers_all` has found to be covered. A steady step asks about the same one again.
        self._covered: Iterable[torch.Tensor] | None = None
        # The value of `hooks_added` at which no parameter had a hook of anyone else's.
        self._unhooked_at = -1
        # Whether the user's code is known to read or change gradients during backward.
        self._is_watched = False
        self._has_fast_paths = False
        # The overlapped parameters, divided into those whose slots are batched and the others.
        self._batched: set[int] = set()
        self._unbatched: set[int] = set()
        # The parameters' nodes and shapes at the last `refresh_hooks`.
        self._hooked_nodes: object = None
        self._nodes_have_changed = False
        with torch.enable_grad():
            self.refresh_hooks()
        synchronisers.add(self)

    def covers(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._ids

    def covers_all(self, parameters: Iterable[torch.Tensor]) -> bool:
        if parameters is not self._covered and not all(map(self._ids.__contains__, map(id, parameters))):
            return False
        self._covered = parameters
        return True

    def refresh_hooks(self) -> bool:
        """Hooks any node that `swap_tensors` or a conversion has replaced. Returns false if a slot no longer fits."""
        edges = accumulators(self._parameters)
        now = edges, list(map(_shape, self._parameters))
        if edges is None or now == self._hooked_nodes:
            return True
        self._nodes_have_changed = self._hooked_nodes is not None
        fits = [slot.hook_node(node) for slot, (node, _) in zip(self._slots, edges, strict=True)]
        self._hooked_nodes = now if all(fits) else None
        return all(fits)

    def nodes_may_change(self) -> bool:
        """Whether to refresh the hooks after a forward pass, which may itself convert or offload its parameters."""
        return self._nodes_have_changed or self._last_task == -1

    def continue_from(self, other: "Synchroniser") -> None:
        """Takes over the gradients accumulated in `no_sync`, and the nodes of graphs that have yet to run backward."""
        for old_index, old in enumerate(other._slots):
            if (index := self._ids.get(id(old.parameter))) is not None:
                self._slots[index].continue_from(old)
                if old_index in other._used.locally:
                    self._used.locally.add(index)

    def always_copy_gradients(self) -> None:
        """From now on no `.grad` is averaged in place, so the user's hooks may read and change it."""
        if not self._is_watched:
            self._is_watched = True
            for slot in self._slots:
                slot.always_copy = True
        if self._pass is not None:
            self._pass.unbatched, self._pass.batched = (), set()

    def cancel_failed_pass(self) -> None:
        """Cancels the open pass, if any. Outside backward, a pass is still open only if an exception ended it."""
        if (failed := self._pass) is None:
            return
        self._pass = None
        self._record_batched(failed)
        self._queue.cancel()
        self._reduction.cancel()
        for slot in self._slots:
            slot.end_pass()
        if failed.sync:
            self._used.unaveraged.update(failed.hook_calls)

    def before_forward(self, trained: Iterable[torch.Tensor]) -> None:
        """Ends the previous step, for which no more backward passes are expected."""
        self._used.before_forward(self._indices(trained))
        self._local_pass_check.before_forward()

    def _indices(self, parameters: Iterable[torch.Tensor]) -> Iterator[int]:
        return (index for index in map(self._ids.get, map(id, parameters)) if index is not None)

    def require_averaged(self, optimizer: torch.optim.Optimizer) -> bool:
        """Raises before an optimiser's step if that would apply a gradient that has not been averaged.

        Returns whether the optimiser has any of these parameters.
        """
        indices = self._indices(parameter for group in optimizer.param_groups for parameter in group["params"])
        if (first := next(indices, None)) is None:
            return False
        local, unstepped = self._local_pass_check, self._hook_update_check.unstepped
        is_unfinished = in_backward() or self._running_pass() or self._used.unaveraged
        if is_unfinished or self._used.awaited or self._used.missing or local.mixed or unstepped:
            stepped = [first, *indices]
            self._require_finished(stepped)
            self._used.require_used(stepped)
            local.before_step(stepped)
            self._used.awaited.difference_update(stepped)
            unstepped.difference_update(self._slots[index] for index in stepped)
        local.has_unapplied_means = False
        return True

    def _require_finished(self, stepped: Iterable[int]) -> None:
        for index in stepped:
            if not in_backward():
                self.cancel_failed_pass()
            elif self._pass is not None or self._sync_of_backward() is not None:
                raise UsageError(
                    f"an optimiser steps {self._slots[index].name!r} inside backward, before its gradient has been "
                    "averaged. Call `step` after backward has returned"
                )
            self._used.require_averaged(index)

    def in_pass(self) -> bool:
        return self._running_pass() is not None

    def hook_outputs(self, outputs: Iterable[torch.Tensor], any_trained: bool) -> None:
        """Makes every backward pass through `outputs` take part in a reduction, even if it reaches no parameter."""
        if any_trained or self._used.find_unused_parameters:
            hook = self._weak_callback(Synchroniser._on_output)
            tensors = list(outputs)
            for node in {tensor.grad_fn for tensor in tensors} - {None}:
                hook_output(node, hook)
            if self._used.find_unused_parameters:
                self._used.returned.update(self._indices(tensors))

    def abandon(self) -> None:
        """Makes all ranks skip the step, whether or not a pass of it has raised or is still to come."""
        running, self._pass = self._pass, None
        if running is None or not running.sync:
            running = _Pass(True, False, self.abandon)
        self._record_batched(running)
        self._log.begin_backward()
        self._average(running, abandons=True)

    def shadow(self) -> None:
        """Takes part in the other ranks' averaged pass with zeros, and leaves this rank's `.grad` as it is."""
        self.cancel_failed_pass()
        self._reduction.begin(sync=True, has_data=False)
        for slot in self._slots:
            slot.unalias()
            slot.load(None)
            slot.swap_in()
        if not self._used.find_unused_parameters:
            self._reduction.mark_ready(range(len(self._slots))[::-1])
        self._reduction.finish(self._sparse_slots)
        for slot in self._slots:
            slot.end_pass()

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]

    def close(self) -> None:
        self._remove_hooks()
        self._reduction.close()

    def __del__(self) -> None:
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._hooked_nodes = None
        while self._slots:
            self._slots.pop().close()

    def _running_pass(self) -> _Pass | None:
        if self._pass is not None and self._pass.callback() is None:
            self.cancel_failed_pass()
        return self._pass

    def _sync_of_backward(self) -> bool | None:
        if graph_task_id() == self._task_through_output:
            return True
        sync = self._log.sync_of_backward(search=graph_task_id() != self._last_task)
        if sync is None:
            self._last_task = graph_task_id()
        return sync

    def _begin(self, sync: bool) -> _Pass:
        if in_compiled_autograd():
            raise UsageError(
                "compiled autograd is not supported, because it does not say when a backward pass ends. Compile only "
                "the model: its backward graph is then compiled too, and cut at the buckets"
            )
        self._log.begin_backward()
        is_extra = sync and self._log.averaged
        if is_extra:
            # If only this rank makes an extra pass, this fails the group rather than join the others' next step.
            self._used.allreduce_used_map(())
        self._reduction.begin(sync)
        callback = self._weak_callback(Synchroniser._finish)
        self._pass = running = _Pass(sync, is_extra, callback)
        after_backward(callback)
        if not sync:
            return running
        self._queue.begin_pass()
        slots = self._slots if self._has_other_hooks() else ()
        # With `create_graph`, which enables gradients here, each gradient must be looked at.
        if not slots and not self._is_watched and not torch.is_grad_enabled():
            running.unbatched, running.batched = self._unbatched, self._batched.copy()
        self._hook_update_check.begin_pass(slots)
        for slot in slots:
            if len(slot.node_hooks) > 1:
                # Another wrapper may write its mean into a shared gradient before this pass ends.
                slot.load(slot.parameter.grad)
        return running

    def _has_other_hooks(self) -> bool:
        if (added := hooks_added()) != self._unhooked_at and (
            any(map(post_accumulate_hooks, self._parameters))
            or any(map(tensor_hooks, self._parameters))
            or max(map(len, map(_node_hooks, self._slots)), default=0) > 1
        ):
            return True
        self._unhooked_at = added
        return False

    def _on_output(self, _gradients: object) -> None:
        if not accumulates_everywhere():
            self._task_through_output = graph_task_id()
        elif self._running_pass() is None:
            self._begin(sync=True)

    def _on_access(self, index: int) -> None:
        if not in_backward() and self._log.knows_this_thread():
            self.cancel_failed_pass()
        if (running := self._running_pass()) is not None:
            self.always_copy_gradients()
            if index not in running.marked:
                self._slots[index].allow_access()

    @staticmethod
    def _hook(
        weak_self: "weakref.ref[Synchroniser]", index: int, _outgoing: object, incoming: Sequence[torch.Tensor | None]
    ) -> None:
        """The AccumulateGrad hook. It runs for every parameter, so it inlines the usual cases of `_on_gradient`."""
        if (self := weak_self()) is None or self.closed:
            return
        running = self._pass
        if running is None or running.callback() is None:
            self._on_gradient(index, incoming[0])
        elif index in running.batched and incoming[0] is not None and self._parameters[index].requires_grad:
            running.batched.remove(index)
            running.unrecorded.append(index)
            self._queue.add_small(index)
        elif index in running.unbatched and (source := self._slots[index].begin_load(incoming[0])) is not None:
            self._used.locally.add(index)
            running.hook_calls[index] = 1
            running.marked.add(index)
            self._queue.add(index, self._slots[index], source)
        else:
            self._on_gradient(index, incoming[0])

    def _on_gradient(self, index: int, incoming: torch.Tensor | None) -> None:
        slot = self._slots[index]
        running = self._pass
        if running is None or running.callback() is None:
            self.cancel_failed_pass()
            if (sync := index in self._used.awaited or self._sync_of_backward()) is None:
                # In the slot, a later reduction would overwrite this local gradient even if no rank used the parameter.
                slot.unalias()
                self._used.unaveraged.discard(index)
                self._local_pass_check.note_local(index, incoming)
                return
            running = self._begin(sync)
        self._record_batched(running)
        running.batched.discard(index)
        running.on_slow_path.add(index)
        gradient = slot.parameter.grad
        if gradient is None:
            if incoming is not None and slot.parameter.requires_grad:
                raise UsageError(f"a hook has taken the gradient of {slot.name!r} away before it was averaged")
            return
        self._used.locally.add(index)
        hook_calls = running.hook_calls[index] = running.hook_calls.get(index, 0) + 1
        if not running.sync:
            slot.try_alias(gradient, incoming)
            if hook_calls == 1:
                self._reduction.mark_ready([index])
            return
        if index in running.marked:
            self._group.abort(
                f"the gradient of {slot.name!r} grew after it was marked ready, unlike in earlier passes. "
                "Checkpoint with use_reentrant=False, or set overlap=False"
            )
            self._group.check()
        if slot.load(gradient, incoming) and index in self._overlapped:
            self._mark(running, index)

    def _record_batched(self, running: _Pass) -> None:
        if indices := running.unrecorded:
            running.unrecorded = []
            self._used.locally.update(indices)
            running.hook_calls.update(dict.fromkeys(indices, 1))
            running.marked.update(indices)

    def _mark(self, running: _Pass, index: int) -> None:
        running.marked.add(index)
        self._queue.add(index, self._slots[index], self._slots[index].view)

    def _finish(self) -> None:
        if (running := self._pass) is None:
            return
        self._record_batched(running)
        # In a steady step the hooks have marked every gradient, so the counts of hook calls have not changed.
        is_steady = running.sync and len(running.marked) == len(self._slots)
        for index, hook_calls in () if is_steady else running.hook_calls.items():
            if hook_calls > self._max_hook_calls[index]:
                self._max_hook_calls[index] = hook_calls
                self._batched, self._unbatched, self._has_fast_paths = set(), set(), False
                self._overlapped.discard(index)
                if hook_calls == 1 and self._reduction.overlaps:
                    self._overlapped.add(index)
        if running.sync:
            try:
                with profiled("gradsync:finish"):
                    self._average(running, is_steady)
            except BaseException:
                self.cancel_failed_pass()
                raise
        else:
            self._reduction.finish_accumulating()
        self._pass = None
        self._last_task = graph_task_id()
        if running.sync:
            self._hook_update_check.end_pass()

    def _average(self, running: _Pass, is_steady: bool = False, abandons: bool = False) -> None:
        slots = self._slots
        # The Reducer rebuilds its buckets from this order, so gradients that can never overlap are marked last.
        unmarked = [] if is_steady else [index for index in running.hook_calls if index not in running.marked]
        unmarked.sort(key=lambda index: running.hook_calls[index] > 1)
        unreached = [] if is_steady else [index for index in range(len(slots)) if index not in running.hook_calls]
        for index in unreached:
            if not slots[index].loaded:
                slots[index].load(slots[index].parameter.grad)
        for index in (*unmarked, *unreached):
            slots[index].swap_in()
            if not abandons and (index in self._used.locally or not self._used.find_unused_parameters):
                self._mark(running, index)
        self._queue.cancel() if abandons else self._queue.flush()
        step = self._reduction.finish(self._sparse_slots, abandons)

        for index in (*unmarked, *unreached):
            slots[index].swap_out()
        unused = set() if step is None else self._used.find_unused(step, unreached, running.is_extra)
        self._store_means(running, unused, is_steady)
        if not is_steady or not self._has_fast_paths:
            self._choose_fast_paths()
            self._has_fast_paths = is_steady
        self._used.after_reduction(() if step is None else unreached, unused, running.is_extra)
        self._local_pass_check.note_averaged(unused)
        self._log.averaged = True

    def _store_means(self, running: _Pass, unused: set[int], is_steady: bool) -> None:
        slots = self._slots
        for index in unused:
            slots[index].end_pass()
        is_batched = is_steady and bool(self._batched) and self._queue.store_batched_means()
        targets: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        for index in self._unbatched | running.on_slow_path if is_batched else set(range(len(slots))) - unused:
            slots[index].store_mean(targets, sources)
        if targets:
            copy_each(targets, sources)

    def _choose_fast_paths(self) -> None:
        for slot in self._slots:
            slot.choose_fast_path()
        self._batched = {index for index in self._overlapped if self._slots[index].batched}
        self._unbatched = self._overlapped - self._batched
        self._queue.set_batched(self._batched)


synchronisers: weakref.WeakSet[Synchroniser] = weakref.WeakSet()


def _forget_inherited() -> None:
    """A forked child may be unable to read the gradients, so it leaves them where they are."""
    for synchroniser in list(synchronisers):
        synchroniser.closed = True


os.register_at_fork(after_in_child=_forget_inherited)
