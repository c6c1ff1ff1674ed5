"""An elastic job that keeps a PyTorch model, its optimiser and its scheduler."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _elastic
from .._errors import UsageError
from . import _tensors
from ._elastic_state import RegisteredState, Stateful
from ._wrapper import DistributedDataParallel


class ElasticJob(_elastic.ElasticJob):
    """A `gradsync.ElasticJob` for PyTorch. The first `step` of a registered optimiser commits the step."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._models: list[DistributedDataParallel] = []
        self._sharing_buffers: list[DistributedDataParallel] = []
        self._state = RegisteredState(_tensors.device_of(self.group))
        self._reductions_before_step = 0
        hook = register_optimizer_step_pre_hook(functools.partial(_before_optimizer, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    def register(self, module: torch.nn.Module, *others: Stateful, **options: Any) -> DistributedDataParallel:
        """Returns `module` in a `DistributedDataParallel` with these `options`, which follows the job's group.

        `others` are the optimiser, and whatever else changes in a step: a scheduler, a `GradScaler`, an average of the
        weights. From now on each step begins by seeding PyTorch's generators, from the seed that rank 0 has now and
        from the number of the batch. So dropout draws the same numbers whichever process plays that batch.
        """
        if self._epoch != 0:
            raise UsageError("register: the job has started; register everything before the first step")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise UsageError("register takes the module itself, and returns the wrapper")
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise UsageError(f"register: a {type(other).__name__} has no state_dict and load_state_dict")
        # All processes get the state before the first step, so the wrapper need not send it.
        options.update(process_group=self.group, init_sync=False)
        model = DistributedDataParallel(module, **options)
        if model.device != self._state.device:
            model.close()
            raise UsageError(f"the module is on {model.device}, so make the job with that device")
        self._state.add(module, *others)
        self._sharing_buffers += [model] if model.forward_sync_buffers else []
        model.forward_sync_buffers = False
        self._models.append(model)
        return model

    def commit(self) -> None:
        # DDP sends rank 0's buffers as the next step begins, by when they could have been lost with that rank.
        for model in self._sharing_buffers if self._phase == "computing" else ():
            model._attachment.contents(model.module)
            model._attachment.broadcast_buffers(0)
        super().commit()
        self._state.forget_snapshot()

    def _next(self, end: int) -> _elastic.Turn | None:
        if self._epoch == 0 and self._models:
            if self._state.lacks_scheduler():
                raise UsageError("the optimiser has a scheduler that has not been registered; pass it to `register`")
            self.keep_bytes(self._state.save, self._state.load, self._state.signature())
        try:
            turn = super()._next(end)
        finally:
            self._state.restore_snapshot()
        if turn is None:
            self._detach()
            return None
        for model in self._models:
            model.training = model.module.training
            if model.group is not self.group:
                model._move_to(self.group)
        self._reductions_before_step = self._reductions()
        self._state.take_snapshot()
        self._state.seed_generators(turn.batch)
        return turn

    def _reductions(self) -> int:
        return sum(model._attachment.step_state.reductions for model in self._models)

    def _begin_update(self, optimizer: torch.optim.Optimizer, closure: object) -> None:
        if self._phase not in ("computing", "updating"):
            return
        if not self._state.has(optimizer):
            if self._state.is_trained_by(optimizer):
                raise UsageError("this optimiser has not been registered, so a new rank would lack its state")
            return
        if closure is not None:
            raise UsageError("an elastic job cannot have an optimiser's closure, since that reduces while it updates")
        if self.group.size > 1 and self._reductions() == self._reductions_before_step:
            raise UsageError(
                "no gradient has been averaged in this step; call the wrapper that `register` has returned"
            )
        self.commit()

    def _leave_group(self) -> None:
        self._detach()
        for model in self._models:
            # A gradient may be half reduced, and may lie in memory that an evicted rank can still write to.
            model.zero_grad(set_to_none=True)
        super()._leave_group()

    def _detach(self) -> None:
        for model in self._models:
            model.close()


def _before_optimizer(job: Callable[[], ElasticJob | None], optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if (alive := job()) is not None and not (alive._closed or alive._inherited):
        alive._begin_update(optimizer, kwargs.get("closure", args[1] if len(args) > 1 else None))
