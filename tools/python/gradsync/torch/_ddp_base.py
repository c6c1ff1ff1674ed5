"""The attributes and private methods of PyTorch's DDP that Lightning, Accelerate, PyTorch and subclasses use."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join, Joinable
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._errors import UsageError
from ._attachment import Attachment
from ._internals import in_backward
from ._tensors import Broadcast


class _Unsupported(UsageError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` works."""


def _unsupported(name: str) -> _Unsupported:
    return _Unsupported(f"{name} is private to PyTorch's DistributedDataParallel, and gradsync has nothing like it")


class _Absent:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        raise _unsupported(f"{vars(self).get('_name')}.{name}")


class _Reducer(_Absent):
    def __init__(self, attachment: Attachment) -> None:
        super().__init__("reducer")
        self._attachment = attachment

    def prepare_for_backward(self, outputs: Iterable[torch.Tensor]) -> None:
        self._attachment.expect_backward(outputs)

    def _rebuild_buckets(self) -> bool:
        """The Reducer does that by itself, as it does the work of the methods that follow."""
        return False

    def prepare_for_forward(self) -> None:
        pass

    _delay_all_reduce = prepare_for_forward

    def _check_reducer_finalized(self) -> None:
        if self._attachment.synchroniser is not None and self._attachment.synchroniser.in_pass():
            raise UsageError("a backward pass is still being averaged")

    def _remove_autograd_hooks(self) -> None:
        self._attachment.close()


class JoinWithoutWorld(Join):
    """`Join` asks the default process group for its rank, so it fails if `torch.distributed` is not initialised."""

    def _extract_dist_info(self) -> None:
        self._process_group, self._device = self._joinables[0].join_process_group, self._joinables[0].join_device
        self._rank = self._process_group.rank()


class DDPBase(TorchDDP):
    """Nothing of PyTorch's constructor runs. Its methods that are not overridden here or in the wrapper work as is."""

    broadcast_bucket_size = 250 << 20
    is_multi_device_module = use_side_stream_for_tensor_copies = False
    _delay_all_reduce_all_params = _use_python_reducer = _require_manual_backward_finalization = False
    _attachment: Attachment

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        Joinable.__init__(self)

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._attachment.syncs_backward

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._attachment.syncs_backward = bool(value)
        self._attachment.log.change_running_forward(bool(value))

    @property
    def require_forward_param_sync(self) -> bool:
        return self._attachment.buffers_are_due

    @require_forward_param_sync.setter
    def require_forward_param_sync(self, value: bool) -> None:
        self._attachment.buffers_are_due = bool(value)

    @property
    def require_manual_backward_finalization(self) -> bool:
        """It may be set, but the gradients are averaged by the end of backward either way."""
        return self._require_manual_backward_finalization

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        self._require_manual_backward_finalization = bool(required)

    @property
    def should_finalize_after_backward(self) -> bool:
        return self._require_manual_backward_finalization

    def finalize_backward(self) -> None:
        if not self._require_manual_backward_finalization or in_backward():
            raise UsageError("call finalize_backward after backward, with require_manual_backward_finalization set")

    @property
    def reducer(self) -> _Reducer:
        return _Reducer(self._attachment)

    @property
    def logger(self) -> _Absent:
        return _Absent("logger")

    @property
    def parameters_to_ignore(self) -> set[str]:
        return self._attachment.replica.ignored

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:
        return self._attachment.replica.buffers()

    @property
    def modules_buffers(self) -> list[torch.Tensor]:
        return list(self._attachment.replica.buffers().values())

    @property
    def _module_parameters(self) -> list[torch.Tensor]:
        return list(self._attachment.replica.parameters().values())

    @property
    def _comm_hooks(self) -> list[tuple[Any, object]]:
        return [] if (hook := self._attachment.comm_hook) is None else [(hook.function, hook.state)]

    @property
    def _has_rebuilt_buckets(self) -> bool:
        return self._attachment.step_state.reductions > 0

    def _is_in_join(self) -> bool:
        return self._join_config.enable

    def _log_and_throw(self, kind: type[Exception], message: str) -> None:
        raise kind(message)

    # Subclasses override any of the methods from here to `_distributed_broadcast_coalesced`, so each calls the next.

    def _sync_buffers_if_due(self) -> None:
        if self._check_sync_bufs_pre_fwd():
            self._sync_buffers()

    def _check_sync_bufs_pre_fwd(self) -> bool:
        return self.will_sync_module_buffers()

    def will_sync_module_buffers(self) -> bool:
        return self.require_forward_param_sync and self.forward_sync_buffers and self._attachment.has_buffers()

    def _sync_buffers(self) -> None:
        self._sync_module_buffers(self._attachment.buffers_root)

    def _sync_module_buffers(self, authoritative_rank: int) -> None:
        self._default_broadcast_coalesced(authoritative_rank=authoritative_rank)

    def _default_broadcast_coalesced(
        self, bufs: Any = None, bucket_size: Any = None, authoritative_rank: int = 0
    ) -> None:
        if bufs is None and type(self)._distributed_broadcast_coalesced is DDPBase._distributed_broadcast_coalesced:
            self._attachment.broadcast_buffers(authoritative_rank)
        else:
            tensors = self.modules_buffers if bufs is None else bufs
            self._distributed_broadcast_coalesced(
                tensors, bucket_size or self.broadcast_bucket_size, authoritative_rank
            )

    def _distributed_broadcast_coalesced(self, tensors: Any, buffer_size: int, authoritative_rank: int = 0) -> None:
        Broadcast(tensors).run(self._attachment.group, authoritative_rank)

    def _assign_modules_buffers(self) -> None:
        """The buffers are looked up whenever they are needed."""

    def _set_static_graph(self) -> None:
        self.static_graph, options = True, self._attachment.options
        reduction = dataclasses.replace(options.reduction, find_unused_parameters=True)
        self._attachment.change(dataclasses.replace(options, reduction=reduction), self._attachment.comm_hook)

    def _register_builtin_comm_hook(self, kind: Any) -> None:
        halves = kind == dist.BuiltinCommHookType.FP16_COMPRESS
        self.register_comm_hook(
            self.process_group, default_hooks.fp16_compress_hook if halves else default_hooks.allreduce_hook
        )

    def _register_buffer_comm_hook(self, *_args: Any, **_kwargs: Any) -> None:
        raise _unsupported("_register_buffer_comm_hook")

    def _update_process_group(self, new_process_group: Any) -> None:
        raise _unsupported("_update_process_group")

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        """No timings are sampled. `trace_folder` records every step."""

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        trained = [parameter for parameter in self._module_parameters if parameter.requires_grad]
        return {
            "backend_name": "gradsync",
            "module_name": type(self.module).__name__,
            "rank": self._attachment.group.rank,
            "world_size": self._attachment.group.size,
            "iteration": self._attachment.step_state.reductions,
            "num_parameter_tensors": len(trained),
            "total_parameter_size_bytes": sum(parameter.nbytes for parameter in trained),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "broadcast_buffers": int(self.forward_sync_buffers),
            "find_unused_parameters": int(self.find_unused_parameters),
            "gradient_as_bucket_view": int(bool(self.gradient_as_bucket_view)),
            "static_graph": int(self.static_graph),
            "has_rebuilt_buckets": int(self._has_rebuilt_buckets),
        } | ({} if (hook := self._attachment.comm_hook) is None else {"comm_hook": hook.name})
