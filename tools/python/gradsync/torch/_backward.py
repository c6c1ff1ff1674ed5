"""Drives a Reducer from autograd's hooks."""

import functools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._errors import UsageError
from .._group import Group
from .._reducer import Reducer, Step
from ._drift import HookedWeights, MixedGradients
from ._forward_log import ForwardLog
from ._internals import (
    accumulates_everywhere,
    accumulators,
    after_backward,
    graph_task,
    in_backward,
    post_accumulate_hooks,
    tensor_hooks,
)
from ._slot import Slot
from ._tensors import current_stream, declare, device_of

_shape = operator.attrgetter("shape")
_node_hooks = operator.attrgetter("node_hooks")


def _call_if_alive(own: "weakref.ref[Synchroniser]", method: Callable[..., None], *args: Any) -> None:
    if (alive := own()) is not None and not alive.closed:
        method(alive, *args)


class _Pass:
    """A backward pass that counts. Only autograd holds its callback, so an exception in backward drops that."""

    def __init__(self, sync: bool, extra: bool, callback: Callable[[], None]) -> None:
        self.sync = sync
        # Whether another pass has been averaged since the last forward pass.
        self.extra = extra
        self.firings: dict[int, int] = {}
        self.marked: set[int] = set()
        self.callback = weakref.ref(callback)


class Synchroniser:
    """Each synchronised backward pass ends with every `.grad` averaged.

    A gradient that the pass did not reach is sent as it stands. The mean of what has been averaged before is itself,
    so any number of passes may follow one forward pass, each over any of the parameters.

    Autograd accumulates a gradient once in a pass, but reentrant checkpointing does so once for each use. So a gradient
    is marked by its hook only when that has been seen to fire once a pass, and until then at the end of the pass.
    """

    def __init__(
        self,
        group: Group,
        named: Mapping[str, torch.Tensor],
        log: ForwardLog,
        skip_flag: torch.Tensor,
        as_view: bool | None,
        **options: Any,
    ) -> None:
        self.closed = False
        self._slots: list[Slot] = []
        self._group = group
        self._log = log
        self._finds_unused: bool = options["find_unused_parameters"]
        self._overlaps: bool = options["overlap"]
        self._reducer = Reducer(group, [declare(*item) for item in named.items()], send_unused_contents=True, **options)
        self._skip_flag = skip_flag
        self._own_skip_flag = torch.from_dlpack(self._reducer.skip_flag())
        self._ids = {id(parameter): index for index, parameter in enumerate(named.values())}
        self._most_firings = [0] * len(named)
        # The parameters that their hooks may mark.
        self._early: set[int] = set()
        self._pass: _Pass | None = None
        # The last graph task that has been averaged, or that has been found to go round the wrapper.
        self._settled_task = -1
        # The last graph task that has gone through an output, but accumulates only for its `inputs`, if at all.
        self._task_through_output = -1
        # The parameters that have had a gradient since the last reduction, and those of them from a pass that raised.
        self._used: set[int] = set()
        self._unaveraged: set[int] = set()
        # The parameters that no pass has given a gradient, although find_unused_parameters is off.
        self._missing: set[int] = set()
        # The parameters that DDP would still wait for. Any pass that reaches one counts, whatever its graph.
        self._awaited: set[int] = set()
        # The parameters that have themselves been outputs since the last reduction.
        self._returned: set[int] = set()
        self._hooked = HookedWeights(group)
        self._local = MixedGradients(group, self._slots)

        # Weak, so that the parameters do not keep a wrapper alive that its user has dropped.
        own = weakref.ref(self)
        self._weakly = functools.partial(functools.partial, _call_if_alive, own)
        for index, (name, parameter) in enumerate(named.items()):
            hook, on_touch = functools.partial(self._hook, own, index), self._weakly(Synchroniser._on_touch, index)
            self._slots.append(Slot(name, parameter, self._reducer.gradient(index), as_view, hook, on_touch))
        self._parameters = list(named.values())
        # The parameters' nodes and shapes when the slots last followed them.
        self._followed: object = None
        self._nodes_have_changed = False
        with torch.enable_grad():
            self.follow_parameters()
        synchronisers.add(self)

    def covers(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._ids

    def covers_all(self, parameters: Iterable[torch.Tensor]) -> bool:
        return all(map(self._ids.__contains__, map(id, parameters)))

    def follow_parameters(self) -> bool:
        """Finds nodes that `swap_tensors` or a conversion has replaced. False if a slot no longer fits."""
        edges = accumulators(self._parameters)
        now = edges, list(map(_shape, self._parameters))
        if edges is None or now == self._followed:
            return True
        self._nodes_have_changed = self._followed is not None
        fits = [slot.follow(node) for slot, (node, _) in zip(self._slots, edges, strict=True)]
        self._followed = now if all(fits) else None
        return all(fits)

    def nodes_may_change(self) -> bool:
        """Whether to look again after a forward pass, which may itself convert or offload its parameters."""
        return self._nodes_have_changed or self._settled_task == -1

    def continue_from(self, other: "Synchroniser") -> None:
        """Takes over the gradients that have been accumulated in `no_sync`, and those that are yet to come."""
        for old_index, old in enumerate(other._slots):
            if (index := self._ids.get(id(old.parameter))) is not None:
                self._slots[index].continue_from(old)
                if old_index in other._used:
                    self._used.add(index)

    def separate_gradients(self) -> None:
        """From now on no `.grad` is averaged in place, so hooks may do with it what they like."""
        for slot in self._slots:
            slot.separate = True

    def drop_broken_pass(self) -> None:
        """Outside backward, a pass is still open only if an exception ended it."""
        if (broken := self._pass) is None:
            return
        self._pass = None
        self._reducer.cancel()
        for slot in self._slots:
            slot.end_pass()
        if broken.sync:
            self._unaveraged.update(broken.firings)

    def end_step(self, present: Iterable[torch.Tensor]) -> None:
        """Before a forward pass, when no more backward passes are expected for the one before it."""
        if self._unaveraged:
            self._group.check()
        self._awaited.clear()
        if self._missing:
            self._require_used(self._indices(present))
            self._missing.clear()
        self._local.before_forward()

    def _indices(self, parameters: Iterable[torch.Tensor]) -> Iterator[int]:
        return (index for index in map(self._ids.get, map(id, parameters)) if index is not None)

    def _require_used(self, indices: Iterable[int]) -> None:
        if missing := sorted(self._missing.intersection(indices)):
            more = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
            self._fail(
                f'the last step had no gradient for "{self._slots[missing[0]].name}"{more}. '
                "If a step may leave parameters out, set find_unused_parameters"
            )

    def require_averaged(self, optimizer: torch.optim.Optimizer) -> None:
        """Before an optimiser's step, which must not apply what is still this rank's own."""
        indices = self._indices(parameter for group in optimizer.param_groups for parameter in group["params"])
        if (first := next(indices, None)) is None:
            return
        local, unstepped = self._local, self._hooked.unstepped
        is_unfinished = in_backward() or self._running_pass() or self._unaveraged
        if is_unfinished or self._awaited or self._missing or local.mixed or unstepped:
            held = [first, *indices]
            self._require_finished(held)
            self._require_used(held)
            local.before_step(held)
            self._awaited.difference_update(held)
            unstepped.difference_update(self._slots[index] for index in held)
        local.means_are_waiting = False

    def _require_finished(self, held: Iterable[int]) -> None:
        for index in held:
            slot = self._slots[index]
            if not in_backward():
                self.drop_broken_pass()
            elif self._pass is not None or self._sync_of_backward() is not None:
                raise UsageError(
                    f"an optimiser steps {slot.name!r} inside backward, before its gradient has been averaged. "
                    "Call `step` after backward has returned"
                )
            if index in self._unaveraged and slot.parameter.grad is not None and slot.parameter.grad.any():
                self._group.check()
                raise UsageError(f"the gradient of {slot.name!r} has not been averaged, since its backward pass raised")

    def in_pass(self) -> bool:
        return self._running_pass() is not None

    def watch(self, outputs: Iterable[torch.Tensor], any_trained: bool) -> None:
        """Makes every backward pass through `outputs` take part in a reduction, even if it reaches no parameter."""
        if any_trained or self._finds_unused:
            hook = self._weakly(Synchroniser._on_output)
            tensors = list(outputs)
            for node in {tensor.grad_fn for tensor in tensors} - {None}:
                node.register_prehook(hook)
            if self._finds_unused:
                self._returned.update(self._indices(tensors))

    def close(self) -> None:
        self._let_go()
        self._reducer.close()

    def __del__(self) -> None:
        self._let_go()

    def _let_go(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._followed = None
        while self._slots:
            self._slots.pop().close()

    def _fail(self, reason: str) -> None:
        self._group.abort(reason)
        self._group.check()

    def _running_pass(self) -> _Pass | None:
        if self._pass is not None and self._pass.callback() is None:
            self.drop_broken_pass()
        return self._pass

    def _sync_of_backward(self) -> bool | None:
        if graph_task() == self._task_through_output:
            return True
        sync = self._log.sync_of_backward(search=graph_task() != self._settled_task)
        if sync is None:
            self._settled_task = graph_task()
        return sync

    def _begin(self, sync: bool) -> _Pass:
        self._log.begin_backward()
        extra = sync and self._log.averaged
        if extra:
            # If one rank alone makes such a pass, it must not be paired with the others' next step.
            self._used_anywhere(())
        self._reducer.begin(sync=sync, stream=current_stream(self._group.device))
        callback = self._weakly(Synchroniser._finish)
        self._pass = _Pass(sync, extra, callback)
        after_backward(callback)
        if not sync:
            return self._pass
        slots = self._slots if self._has_other_hooks() else ()
        self._hooked.begin_pass(slots)
        for slot in slots:
            if len(slot.node_hooks) > 1:
                # Another wrapper may write its mean into a shared gradient before this pass ends.
                slot.load(slot.parameter.grad)
        return self._pass

    def _has_other_hooks(self) -> bool:
        return (
            any(map(post_accumulate_hooks, self._parameters))
            or any(map(tensor_hooks, self._parameters))
            or max(map(len, map(_node_hooks, self._slots)), default=0) > 1
        )

    def _on_output(self, _gradients: object) -> None:
        if not accumulates_everywhere():
            self._task_through_output = graph_task()
        elif self._running_pass() is None:
            self._begin(sync=True)

    def _on_touch(self, index: int) -> None:
        if not in_backward() and self._log.knows_this_thread():
            self.drop_broken_pass()
        if (running := self._running_pass()) is not None:
            self.separate_gradients()
            if index not in running.marked:
                self._slots[index].rescue()

    @staticmethod
    def _hook(
        own: "weakref.ref[Synchroniser]", index: int, _outgoing: object, incoming: Sequence[torch.Tensor | None]
    ) -> None:
        """It runs for each parameter in each pass, so it does the usual case of `_on_gradient` with few calls."""
        if (self := own()) is None or self.closed:
            return
        running = self._pass
        if (
            running is not None
            and running.sync
            and index in self._early
            and running.callback() is not None
            and self._slots[index].load_in_place(incoming[0])
        ):
            self._used.add(index)
            running.firings[index] = 1
            running.marked.add(index)
            device = self._group.device
            _core.mark_ready(self._reducer._handle, index, None, None if device is None else current_stream(device))
        else:
            self._on_gradient(index, incoming[0])

    def _on_gradient(self, index: int, incoming: torch.Tensor | None) -> None:
        slot = self._slots[index]
        running = self._pass
        if running is None or running.callback() is None:
            self.drop_broken_pass()
            if (sync := index in self._awaited or self._sync_of_backward()) is None:
                # A later reduction would change this gradient even if no rank uses the parameter in it.
                slot.move_out()
                self._unaveraged.discard(index)
                self._local.note_local(index, incoming)
                return
            running = self._begin(sync)
        gradient = slot.parameter.grad
        if gradient is None:
            if incoming is not None and slot.parameter.requires_grad:
                raise UsageError(f"a hook has taken the gradient of {slot.name!r} away before it was averaged")
            return
        self._used.add(index)
        firings = running.firings[index] = running.firings.get(index, 0) + 1
        if not running.sync:
            slot.adopt(gradient, incoming)
            if firings == 1:
                self._mark(running, index)
            return
        if index in running.marked:
            self._fail(
                f"the gradient of {slot.name!r} grew after it had been sent, as it had not in earlier passes. "
                "Checkpoint with use_reentrant=False, or set overlap=False"
            )
        if slot.load(gradient, incoming) and index in self._early:
            self._mark(running, index)

    def _mark(self, running: _Pass, index: int) -> None:
        running.marked.add(index)
        device = self._group.device
        self._reducer.mark_ready(index, stream=None if device is None else current_stream(device))

    def _finish(self) -> None:
        if (running := self._pass) is None:
            return
        # In a steady step the hooks have marked every gradient, and there is nothing to learn.
        is_steady = running.sync and len(running.marked) == len(self._slots)
        for index, firings in () if is_steady else running.firings.items():
            if firings > self._most_firings[index]:
                self._most_firings[index] = firings
                self._early.discard(index)
                if firings == 1 and self._overlaps:
                    self._early.add(index)
        if running.sync:
            try:
                self._average(running, is_steady)
            except BaseException:
                self.drop_broken_pass()
                raise
        else:
            self._reducer.finish(stream=current_stream(self._group.device))
        self._pass = None
        self._settled_task = graph_task()
        if running.sync:
            self._hooked.end_pass()

    def _average(self, running: _Pass, is_steady: bool) -> None:
        slots = self._slots
        # The Reducer plans from this order, so those that will always be late come last.
        late = [] if is_steady else [index for index in running.firings if index not in running.marked]
        late.sort(key=lambda index: running.firings[index] > 1)
        idle = [] if is_steady else [index for index in range(len(slots)) if index not in running.firings]
        for index in idle:
            if not slots[index].loaded:
                slots[index].load(slots[index].parameter.grad)
        for index in (*late, *idle):
            slots[index].borrow()
            if index in self._used or not self._finds_unused:
                self._mark(running, index)
        step = self._reducer.finish(stream=current_stream(self._group.device))
        # The wrapper's flag outlives this Reducer. On the host a step that is lost has raised by now.
        if self._group.device is not None:
            self._skip_flag.copy_(self._own_skip_flag)

        for index in (*late, *idle):
            slots[index].give_back()
        unused = self._find_unused(running, step, [index for index in idle if index not in self._used])
        for index in unused:
            slots[index].end_pass()
        for slot in [slot for index, slot in enumerate(slots) if index not in unused] if unused else slots:
            slot.deliver()
        if running.extra:
            self._awaited.intersection_update(idle)
        elif self._finds_unused:
            self._awaited = unused & self._returned
        else:
            self._awaited = {index for index in idle if slots[index].parameter.requires_grad}
        self._returned.clear()
        self._local.note_averaged(unused)
        self._used.clear()
        self._unaveraged.clear()
        self._log.averaged = True

    def _find_unused(self, running: _Pass, step: Step, unused_here: list[int]) -> set[int]:
        """Those of `unused_here` whose `.grad` stays as it is, because no other rank has used them either."""
        if self._finds_unused:
            return {index for index in unused_here if not step.used(index)}
        slots = self._slots
        unset = [index for index in unused_here if slots[index].parameter.grad is None]
        if running.extra:
            used = self._used_anywhere(unused_here)
            unused = set(unset) - set(used.nonzero().flatten().tolist()) if unset else set()
            self._missing &= unused
            return unused
        # Ranks that reached all parameters join no further collective. A mean of zeros leaves it open whether one of
        # them has a `.grad` where this rank has None, so the next forward pass fails unless a later pass settles that.
        nonzero = torch.stack([slots[index].mean().any() for index in unset]).tolist() if unset else []
        unused = {index for index, is_nonzero in zip(unset, nonzero, strict=True) if not is_nonzero}
        self._missing = {index for index in unused if self._used and slots[index].parameter.requires_grad}
        return unused

    def _used_anywhere(self, unused_here: Sequence[int]) -> torch.Tensor:
        used = torch.ones(len(self._slots), dtype=torch.uint8, device=device_of(self._group))
        if unused_here:
            used[list(unused_here)] = 0
        self._group.allreduce(used, "max", stream=current_stream(self._group.device))
        return used


synchronisers: weakref.WeakSet[Synchroniser] = weakref.WeakSet()


def _forget_inherited() -> None:
    """A forked child may be unable to read the gradients, so it leaves them where they are."""
    for synchroniser in list(synchronisers):
        synchroniser.closed = True


os.register_at_fork(after_in_child=_forget_inherited)
