"""The replacement for PyTorch's `DistributedDataParallel`."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook

from .._errors import UsageError
from .._group import Group
from . import _groups, _join, _mixed_precision, _tensors
from ._attachment import Attachment, Forward, Options
from ._backend import lend
from ._comm_hook import TorchHook
from ._ddp_base import DDPBase, JoinWithoutWorld, TorchDDP
from ._internals import ActiveWrappers, in_backward, move_inputs, not_compiled, only_callees_compiled, profiled
from ._reduction import ReductionOptions
from ._replica import Replica


def _or_true(option: bool | None) -> bool:
    return option is None or bool(option)


def _device_of(replica: Replica, given: Sequence[int | torch.device | None]) -> torch.device:
    """Checks the module, and that the devices which the caller has `given` are the module's."""
    named = [torch.device(f"cuda:{one}" if isinstance(one, int) else one) for one in given if one is not None]
    device = replica.check() or (named[0] if named else torch.device("cpu"))
    if any(other.type != device.type or other.index not in (None, device.index) for other in named):
        raise UsageError(f"the module is on {device}, so device_ids and output_device can name only that")
    return device


class DistributedDataParallel(DDPBase):
    """Broadcasts rank 0's parameters and buffers, and from then on averages the gradients during each backward.

    It is a `torch.nn.parallel.DistributedDataParallel`, whose arguments it takes, and `process_group` may also be a
    `gradsync.Group`. The arguments from `deterministic` on are the Reducer's. None stands for an argument's default.
    """

    group: Group
    """The group over which the gradients are averaged, whatever kind `process_group` is."""
    skip_flag: torch.Tensor
    """An f32 scalar on the device. It is 1 after a lost or abandoned step, or if `grad_norm` is not finite."""
    grad_norm: torch.Tensor
    """The norm of all gradients as backward left them, as an f64 scalar. It exists only with `compute_norm`."""

    divide_by_initial_world_size = True

    def __init__(
        self,
        module: torch.nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int | None = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool | None = True,
        process_group: Group | dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool | None = False,
        check_reduction: bool | None = False,
        gradient_as_bucket_view: bool | None = None,
        static_graph: bool | None = False,
        delay_all_reduce_named_params: Iterable[tuple[str, torch.Tensor]] | None = None,
        param_to_hook_all_reduce: torch.Tensor | None = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool | None = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool | None = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool | None = False,
        *,
        deterministic: bool | None = False,
        overlap: bool | None = True,
        wire_dtype: torch.dtype | None = None,
        step_agreement: bool | None = False,
        compute_norm: bool | None = False,
        trace_folder: str | os.PathLike[str] | None = "",
        plan_file: str | os.PathLike[str] | None = "",
    ) -> None:
        super().__init__()
        if (delay_all_reduce_named_params is None) != (param_to_hook_all_reduce is None):
            raise ValueError("delay_all_reduce_named_params and param_to_hook_all_reduce must be given together")
        if wire_dtype is None and mixed_precision is not None:
            wire_dtype = mixed_precision.reduce_dtype or mixed_precision.param_dtype
        if wire_dtype is not None and wire_dtype not in _tensors.WIRE_DTYPES:
            raise UsageError(f"wire_dtype is {wire_dtype!r}, and not torch.bfloat16, float16, float32 or int8")
        if device_mesh is not None:
            if process_group is not None or device_mesh.ndim != 1:
                raise UsageError("device_mesh must have one dimension, and takes the place of process_group")
            self.device_mesh, process_group = device_mesh, device_mesh.get_group(0)
        caps_mb = bucket_cap_mb_list or ((1, 25) if bucket_cap_mb is None else (bucket_cap_mb,))
        never_ignored = tuple(name for name, _ in delay_all_reduce_named_params or ())
        self.module = module
        self.device = _device_of(Replica(module, never_ignored), [*(device_ids or []), output_device])
        self.device_type = self.device.type
        self.device_ids = [self.device.index] if device_ids else None
        self.output_device = self.device.index if device_ids else None
        # As in PyTorch it has no effect, since inputs are never split among devices.
        self.dim = dim or 0
        self.forward_sync_buffers = _or_true(
            broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        )
        self.bucket_bytes_cap = int(caps_mb[-1] * 2**20)
        self.find_unused_parameters = bool(find_unused_parameters)
        self.gradient_as_bucket_view = None if gradient_as_bucket_view is None else bool(gradient_as_bucket_view)
        self.static_graph = bool(static_graph)
        self.mixed_precision = mixed_precision
        # Scripts read these, but they have no further effect.
        self.bucket_bytes_cap_list = [int(cap_mb * 2**20) for cap_mb in bucket_cap_mb_list or ()]
        self.bucket_bytes_cap_default = bucket_cap_mb is None and not bucket_cap_mb_list
        self.skip_all_reduce_unused_params = bool(skip_all_reduce_unused_params)
        self.batched_grad_copy, self.lazy_bucket_allocation = bool(batched_grad_copy), bool(lazy_bucket_allocation)
        reduction = ReductionOptions(
            find_unused_parameters=self.find_unused_parameters or self.static_graph,
            first_bucket_bytes=int(caps_mb[0] * 2**20),
            bucket_bytes=self.bucket_bytes_cap,
            small_last_bucket=self.bucket_bytes_cap_default,
            deterministic=bool(deterministic),
            overlap=_or_true(overlap),
            wire_dtype=None if wire_dtype is None else _tensors.WIRE_DTYPES[wire_dtype],
            step_agreement=bool(step_agreement),
            compute_norm=bool(compute_norm),
            trace_folder=trace_folder or "",
            plan_file=plan_file or "",
        )
        self._start(process_group, Options(reduction, self.gradient_as_bucket_view, _or_true(init_sync), never_ignored))
        attachment = self._attachment
        if mixed_precision is not None:
            _mixed_precision.cast_buffers(module, mixed_precision.buffer_dtype, attachment.replica.ignored)
        if attachment.is_due:
            attachment.attach()
            if _or_true(init_sync) and (self.forward_sync_buffers or forward_sync_buffers is not None):
                attachment.replica.sync_first_buffers(self._attachment.group, attachment.contents(module).buffers)

    def _start(self, process_group: Any, options: Options) -> None:
        self.process_group, group = _groups.resolve(process_group, self.device)
        self._attachment = Attachment(self.module, self.device, group, options)
        state = self._attachment.step_state
        own = {"group": group, "skip_flag": state.skip_flag} | ({} if state.norm is None else {"grad_norm": state.norm})
        # A subclass may use these names for attributes of its own, which a copy keeps.
        self.__dict__.update(own | vars(self))

    def _move_to(self, group: Group) -> None:
        """Closes the wrapper and starts it afresh in another group. The next forward pass that trains attaches it."""
        old = self._attachment
        if old.comm_hook is not None:
            raise UsageError("an elastic job cannot have a communication hook, whose state dies with its rank")
        old.close()
        for name in ("group", "skip_flag", "grad_norm"):
            self.__dict__.pop(name, None)
        self._start(group, old.options)
        self._attachment.step_state.weight = old.step_state.weight

    @only_callees_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        open_forwards = self._attachment.open_forwards
        depth = len(open_forwards)
        with profiled("DistributedDataParallel.forward"):
            try:
                args, kwargs = self._pre_forward(*args, **kwargs)
                return self._post_forward(self._run_ddp_forward(*args, **kwargs))
            finally:
                if len(open_forwards) > depth:
                    self._attachment.end_forward(open_forwards.pop(), None, failed=True)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes made inside only accumulate, until the first one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def register_comm_hook(self, state: object, hook: Callable[[Any, Any], Any]) -> None:
        """From the next forward pass on, `hook(state, bucket)` reduces each bucket, as under PyTorch's DDP."""
        checked = TorchHook.checked(state, hook, self._attachment.group)
        options = self._attachment.options
        if self._attachment.comm_hook is not None:
            raise UsageError("register_comm_hook can only be called once")
        if options.reduction.wire_dtype or options.reduction.step_agreement or options.reduction.deterministic:
            raise UsageError("a communication hook cannot be combined with wire_dtype, step_agreement or deterministic")
        # A hook sees the buckets, so they are DDP's.
        reduction = dataclasses.replace(options.reduction, small_last_bucket=False)
        self._attachment.change(dataclasses.replace(options, reduction=reduction), checked)

    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Join:
        """A context in which ranks may have different numbers of batches, as under PyTorch's DDP."""
        context = JoinWithoutWorld if isinstance(self.process_group, Group) else Join
        return context(
            [self], enable, throw_on_early_termination, divide_by_initial_world_size=divide_by_initial_world_size
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self.divide_by_initial_world_size = kwargs.get("divide_by_initial_world_size", True)
        return _join.WrapperJoinHook(self, self._attachment)

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return lend(self._attachment.group) if isinstance(self.process_group, Group) else self.process_group

    def set_weight(self, weight: float) -> None:
        """From now on the mean is `sum(weight * gradient) / sum(weight)` over the ranks. Needs `step_agreement`.

        Call it before the backward pass that is averaged, for instance with the number of tokens since the last one.
        """
        self._require_option("set_weight", "step_agreement")
        if not 0 <= (weight := float(weight)) <= 2**64:
            raise UsageError(f"the weight is {weight}, and not from 0 to 2^64")
        self._attachment.step_state.weight = weight

    @not_compiled
    def abandon(self) -> None:
        """Makes all ranks skip this step, in place of this rank's averaged backward pass. Needs `step_agreement`.

        Call it before any forward pass of the step, after one, or first thing after forward or backward has raised.
        """
        self._require_option("abandon", "step_agreement")
        attachment = self._attachment
        if self._is_in_join():
            _join.before_abandoning(self, attachment)
        elif not attachment.has_begun_step():
            # The other ranks begin their step with a forward pass, which has collectives of its own.
            with torch.enable_grad():
                attachment.end_forward(self._begin_forward(), None, failed=True)
        if attachment.synchroniser is None:
            raise UsageError("abandon: the wrapper has been closed")
        attachment.synchroniser.abandon()
        attachment.buffers_are_due = True

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0, *, scaler: Any = None) -> torch.Tensor:
        """Clips the gradients by their global norm, and returns that.

        With `compute_norm`, the Euclidean norm is `grad_norm`, so they are not read again. Pass a `GradScaler` instead
        of calling its `unscale_`; the limit and the result are then for the unscaled gradients.
        """
        state, synchroniser = self._attachment.step_state, self._attachment.synchroniser
        scale = 1 if scaler is None else scaler.scale(torch.ones_like(state.skip_flag))
        if state.norm is None or synchroniser is None or norm_type != 2:
            return torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm * float(scale), norm_type) / scale
        norm = state.norm / scale
        _tensors.multiply(synchroniser.gradients(), (max_norm / (norm + 1e-6)).clamp_(max=1).float())
        return norm

    def compare_replicas(self) -> tuple[str, list[int]] | None:
        """Collective. Returns the first parameter that differs between ranks and the ranks in the minority, or None."""
        self._attachment.replica.set_module(self.module)
        named = self._attachment.replica.parameters()
        found = _tensors.compare(self._attachment.group, list(named.values()))
        return None if found is None else (list(named)[found.tensor], found.ranks)

    def close(self) -> None:
        """Collective. Removes the hooks, so that the module trains locally from now on. Its gradients stay valid."""
        self._attachment.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        """Wraps a copy of the module, in the same group."""
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(self._own_state(), memo))
        clone._start(self.process_group, self._attachment.options)
        clone._attachment.is_due &= self._attachment.is_due or self._attachment.synchroniser is not None
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """As under PyTorch's DDP, only a wrapper with the default group can be pickled, and it is loaded into that."""
        if not _groups.is_default(self.process_group):
            raise UsageError("only a wrapper with the default process group can be pickled; save its state_dict()")
        return self._own_state() | {"options": dataclasses.asdict(self._attachment.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes the state of PyTorch's own DDP, which has no `options`."""
        unused = state["find_unused_parameters"] or state["static_graph"]
        options = state.pop("options", {"reduction": {"find_unused_parameters": unused}})
        torch.nn.Module.__setstate__(self, {"forward_sync_buffers": state.get("broadcast_buffers")} | state)
        self._start(None, Options(**options | {"reduction": ReductionOptions(**options["reduction"])}))

    def _own_state(self) -> dict[str, Any]:
        """Leaves out what ties the wrapper to the other ranks, and a copy makes anew."""
        state = self._attachment.step_state
        own = {"group": self._attachment.group, "skip_flag": state.skip_flag, "grad_norm": state.norm}
        left_out = {"process_group", "device_mesh", "_attachment"}
        left_out.update(name for name, value in own.items() if vars(self).get(name) is value)
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def _require_option(self, what: str, option: str) -> None:
        if not getattr(self._attachment.options.reduction, option):
            raise UsageError(f"{what} needs a wrapper that was made with {option}=True")

    # Subclasses of DDP override the methods that follow, so `forward` calls them as DDP's does.

    @not_compiled
    def _pre_forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._attachment.open_forwards.append(self._begin_forward())
        return move_inputs(args, kwargs, self.device) if self.device_ids else (args, kwargs)

    @only_callees_compiled
    def _run_ddp_forward(self, *args: Any, **kwargs: Any) -> Any:
        _active.enter(self)
        try:
            if (dtype := getattr(self.mixed_precision, "param_dtype", None)) is None:
                return self.module(*args, **kwargs)
            return _mixed_precision.run_in(dtype, self.module, self.parameters_to_ignore, args, kwargs)
        finally:
            _active.leave(self)

    @not_compiled
    def _post_forward(self, output: Any) -> Any:
        attachment = self._attachment
        attachment.end_forward(
            attachment.open_forwards.pop() if attachment.open_forwards else self._begin_forward(), output, failed=False
        )
        return output

    def _begin_forward(self) -> Forward | None:
        attachment = self._attachment
        attachment.buffers_root = (
            _join.before_forward(self, attachment) if self._is_in_join() and not in_backward() else 0
        )
        return attachment.begin_forward(self, self._sync_buffers_if_due)


_active = ActiveWrappers(TorchDDP, DistributedDataParallel)
