"""A drop-in replacement for PyTorch's `DistributedDataParallel`."""

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._errors import UsageError
from .._group import Group
from .._start import init_again, options_of_init
from . import _optimizers, _tensors
from ._backward import Synchroniser
from ._forward_log import ForwardLog
from ._internals import contents, in_backward, in_functional_call, map_tensors, not_compiled, post_accumulate_hooks
from ._replica import Replica

__all__ = ["DistributedDataParallel", "default_group"]


_default_groups: dict[tuple[int | None, float | None], Group] = {}


def default_group(device: torch.device | str | int = "cpu") -> Group:
    """The group of all ranks, for tensors on `device`. The first call for a device is collective.

    The group has the options that `gradsync.init` was last given for that device, and its `rank`, `size` and `store`.
    A call of `init` for fewer ranks than before, or than the launcher started, does not count: pass such a group to
    the wrapper as `process_group`.
    """
    device = torch.device(device)
    index = None
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
    options = options_of_init.get(index)
    # Only the timeout calls for a new group, since options such as `log_sink` may differ between ranks.
    key = index, None if options is None else options.timeout
    if key not in _default_groups:
        _default_groups[key] = init_again(index)
    return _default_groups[key]


def _or_true(option: bool | None) -> bool:
    return option is None or bool(option)


class _Forward(NamedTuple):
    """The state that `_begin_forward` passes to `_end_forward`."""

    log_before: tuple[bool | None, bool]
    synchronised: bool
    trained: list[torch.Tensor]
    frozen: list[torch.Tensor]


class DistributedDataParallel(torch.nn.Module):
    """Broadcasts rank 0's parameters and buffers, and from then on averages the gradients during each backward.

    The arguments up to `static_graph` mean what they do in PyTorch, but `process_group` is a `gradsync.Group`. The
    rest are the Reducer's. None stands for an argument's default.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int | None = 0,
        *,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        init_sync: bool | None = True,
        process_group: Group | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool | None = False,
        gradient_as_bucket_view: bool | None = None,
        static_graph: bool | None = False,
        deterministic: bool | None = False,
        overlap: bool | None = True,
        wire_dtype: torch.dtype | None = None,
        trace_folder: str | os.PathLike[str] | None = "",
        plan_file: str | os.PathLike[str] | None = "",
    ) -> None:
        super().__init__()
        self._replica = Replica(module)
        named = [torch.device(device) for device in [*(device_ids or []), output_device] if device is not None]
        device = self._replica.check() or (named[0] if named else torch.device("cpu"))
        if any(other.type != device.type or other.index not in (None, device.index) for other in named):
            raise UsageError(f"the module is on {device}, so device_ids and output_device can name only that")
        if wire_dtype is not None and wire_dtype not in _tensors.WIRE_DTYPES:
            raise UsageError(f"wire_dtype is {wire_dtype!r}, and not torch.bfloat16, float16, float32 or int8")
        if process_group is not None and not isinstance(process_group, Group):
            raise UsageError("process_group must be a gradsync.Group, such as one from gradsync.init or Group.split")

        self.module = module
        self.process_group = group = process_group or default_group(device)
        self.broadcast_buffers = _or_true(broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers)
        self.device = device
        # As in PyTorch it has no effect, since inputs are never split among devices.
        self.dim = dim or 0
        self.device_ids = [device.index] if device_ids else None
        self.output_device = device.index if device_ids else None
        self.find_unused_parameters = bool(find_unused_parameters)
        self.require_backward_grad_sync = True
        # The flag is 1 once a step has been lost after backward returned.
        with torch.inference_mode(False):
            self.skip_flag = torch.zeros((), dtype=torch.float32, device=device)
        can_lose_steps = device.type == "cuda" and group.size > 1
        self._skip_flag_guard = _optimizers.SkipFlagGuard(self.skip_flag, group) if can_lose_steps else None
        self._input_device = device if device_ids else None
        self._init_sync = _or_true(init_sync)
        self._require_buffer_sync = True
        self._options: dict[str, Any] = {
            "as_view": None if gradient_as_bucket_view is None else bool(gradient_as_bucket_view),
            "find_unused_parameters": bool(find_unused_parameters or static_graph),
            "deterministic": bool(deterministic),
            "overlap": _or_true(overlap),
            "wire_dtype": None if wire_dtype is None else _tensors.WIRE_DTYPES[wire_dtype],
            "trace_folder": trace_folder or "",
            "plan_file": plan_file or "",
        }
        if bucket_cap_mb is not None:
            self._options["first_bucket_bytes"] = self._options["bucket_bytes"] = int(bucket_cap_mb * 2**20)
        self._log = ForwardLog()
        self._synchroniser: Synchroniser | None = None
        # A copy may never be trained, or be made on one rank alone, so it attaches only when it is first trained.
        self._attaches_later = False
        if group.size > 1 or trace_folder or os.environ.get("GRADSYNC_TRACES"):
            self._attach()
            if self._init_sync and (self.broadcast_buffers or forward_sync_buffers is not None):
                self._replica.sync_first_buffers(group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (device := self._input_device) is not None:
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        if self._attaches_later:
            self._begin_forward_of_copy()
        synchroniser = self._synchroniser
        state = None if synchroniser is None or synchroniser.closed else self._begin_forward(synchroniser)
        if state is None:
            return self.module(*args, **kwargs)
        try:
            output = self.module(*args, **kwargs)
        except BaseException:
            self._end_forward(state, None, failed=True)
            raise
        self._end_forward(state, output, failed=False)
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes made inside only accumulate, until the first one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def compare_replicas(self) -> tuple[str, list[int]] | None:
        """Collective. Returns the first parameter that differs between ranks and the ranks in the minority, or None."""
        self._replica.set_module(self.module)
        named = self._replica.parameters()
        found = _tensors.compare(self.process_group, list(named.values()))
        return None if found is None else (list(named)[found.tensor], found.ranks)

    def close(self) -> None:
        """Collective. Removes the hooks, so that the module trains locally from now on. Its gradients stay valid."""
        if self._synchroniser is not None:
            self._synchroniser.close()
        self._synchroniser = self._skip_flag_guard = None
        self._attaches_later = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        """Wraps a copy of the module, in the same group."""
        clone = memo[id(self)] = object.__new__(type(self))
        memo[id(self.process_group)] = self.process_group
        unattached = dict.fromkeys(("_synchroniser", "_skip_flag_guard", "_replica", "_log"))
        clone.__dict__.update(copy.deepcopy(vars(self) | unattached, memo))
        clone._replica, clone._log = Replica(clone.module), ForwardLog()
        clone._attaches_later = self._attaches_later or self._synchroniser is not None
        if self._skip_flag_guard is not None:
            clone._skip_flag_guard = _optimizers.SkipFlagGuard(clone.skip_flag, clone.process_group)
        return clone

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("the wrapper cannot be pickled or copied shallowly; use its `.module`, or its state_dict()")

    @not_compiled
    def _begin_forward_of_copy(self) -> None:
        self._replica.set_module(self.module)
        if not (torch.is_grad_enabled() and self._trained_parameters()):
            self._sync_buffers(contents(self).buffers, sync_next=False)
            return
        if in_functional_call():
            raise UsageError("a copy of the wrapper cannot start inside functional_call; call it once outside it first")
        self._attach()
        self._attaches_later = False

    def _sync_buffers(self, buffers: list[torch.Tensor], sync_next: bool) -> None:
        if self.broadcast_buffers and self._require_buffer_sync and self.process_group.size > 1:
            self._replica.sync_buffers(self.process_group, buffers)
        # Setting an attribute of a module is slow.
        if self._require_buffer_sync != sync_next:
            self._require_buffer_sync = sync_next

    @not_compiled
    def _begin_forward(self, synchroniser: Synchroniser) -> _Forward | None:
        sync, trains = self.require_backward_grad_sync, torch.is_grad_enabled()
        self._replica.set_module(self.module)
        walked = contents(self)
        parameters = walked.parameters if trains else []
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        # Checkpointing may rerun the forward pass during backward. The reentrant kind builds the graph only then.
        recomputes = in_backward()
        if not recomputes:
            synchroniser.cancel_failed_pass()
        if trains:
            if not recomputes:
                synchroniser.before_forward(trained)
            synchroniser = self._reattach_if_changed(synchroniser, trained)
            if walked.has_backward_hooks or any(map(post_accumulate_hooks, trained)):
                synchroniser.always_copy_gradients()
        if recomputes:
            if not synchroniser.in_pass():
                self._log.expect_if_none_pending(sync)
            self._require_buffer_sync |= trains and sync
            return None
        self._sync_buffers(walked.buffers, sync_next=trains and sync)
        frozen = [p for p in parameters if not p.requires_grad] if len(trained) < len(parameters) else []
        return _Forward(self._log.begin_forward(sync), trains and sync, trained, frozen)

    @not_compiled
    def _end_forward(self, forward: _Forward, output: object, failed: bool) -> None:
        self._log.end_forward(forward.log_before, failed)
        if failed or (synchroniser := self._synchroniser) is None:
            return
        unfrozen = [parameter for parameter in forward.frozen if parameter.requires_grad]
        if unfrozen or (forward.trained and synchroniser.nodes_may_change()):
            synchroniser = self._reattach_if_changed(synchroniser, unfrozen)
        if forward.synchronised:
            any_trained = any(map(synchroniser.covers, forward.trained or unfrozen))
            synchroniser.hook_outputs(_tensors.tensors_in(output), any_trained)

    def _reattach_if_changed(self, synchroniser: Synchroniser, trained: list[torch.Tensor]) -> Synchroniser:
        """Builds a new Synchroniser if parameters have been unfrozen, added, replaced or converted."""
        fits = synchroniser.refresh_hooks()
        if fits and synchroniser.covers_all(trained):
            return synchroniser
        # The tensors that `functional_call` has put in the module are local to this rank, and are not averaged.
        is_functional = in_functional_call()
        shared = filter(self._replica.knows, trained) if is_functional else self._trained_parameters().values()
        if fits and synchroniser.covers_all(shared):
            return synchroniser
        if is_functional or synchroniser.in_pass():
            raise UsageError(
                "the trained parameters have changed, which cannot take effect inside "
                f"{'functional_call' if is_functional else 'a backward pass'}; call the wrapper once outside it first"
            )
        if (device := self._replica.check()) not in (None, self.device):
            raise UsageError(f"the module has moved from {self.device} to {device}; wrap it after moving it")
        return self._attach()

    def _trained_parameters(self) -> dict[str, torch.Tensor]:
        # A plain tensor in a parameter's place is a temporary substitute, such as one from `functional_call`.
        named = {name: p for name, p in self._replica.parameters().items() if isinstance(p, torch.nn.Parameter)}
        # A parameter that has been frozen may still have a gradient to average, or be unfrozen in the next step.
        covers = self._synchroniser.covers if self._synchroniser is not None else lambda _: False
        return {name: p for name, p in named.items() if p.requires_grad or (covers(p) and p.dtype in _tensors.DTYPES)}

    def _attach(self) -> Synchroniser:
        """Collective. Hooks the parameters that are or were trained. If it raises, the old hooks stay in place."""
        group, before = self.process_group, self._synchroniser
        with torch.inference_mode(False):
            new = Synchroniser(group, self._trained_parameters(), self._log, self.skip_flag, **self._options)
        try:
            self._replica.register_parameters(group, self._init_sync)
        except BaseException:
            new.close()
            raise
        if before is not None:
            new.continue_from(before)
            before.close()
        _optimizers.install_hooks()
        self._synchroniser = new
        return new
