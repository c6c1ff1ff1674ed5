"""Holds every use of PyTorch's private names, so that a new version of PyTorch can break only this file.

The private names by which PyTorch and its libraries call gradsync are in `_ddp_base.py` and `_backend_base.py`.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.autograd.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])


def _private(path: str, owner: object = torch, owner_name: str = "torch") -> Any:
    """Most names are looked up as this module is imported, so that a missing one cannot fail in the middle of a job."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        raise ImportError(
            f"gradsync.torch needs {owner_name}.{path}, which PyTorch {torch.__version__} lacks. "
            "It has been tested with PyTorch 2.3 and 2.16"
        ) from None


def _private_attribute(sample: object, *names: str) -> Callable[[Any], Any]:
    """Returns a function that reads those attributes of an object like `sample`."""
    for name in names:
        _private(name, sample, type(sample).__name__)
    return operator.attrgetter(*names)


# The id of the backward pass that this thread is running, or -1.
graph_task_id = _private("_C._current_graph_task_id")
# The sequence number of the next autograd node that this thread makes, and that of a given node.
next_sequence_nr = _private("autograd._get_sequence_nr")
_private("_C._FunctionBase._sequence_nr")
sequence_nr = operator.methodcaller("_sequence_nr")
# False in `torch.autograd.grad` and in `backward(inputs=...)`.
accumulates_everywhere = _private("autograd._is_checkpoint_valid")
# Each takes a list of tensors and is a single kernel on a GPU.
copy_each, multiply_each = _private("_foreach_copy_"), _private("_foreach_mul_")
# Each takes a parameter, and returns a collection of its hooks or None.
post_accumulate_hooks = _private_attribute(torch.Tensor, "_post_accumulate_grad_hooks")
tensor_hooks = _private_attribute(torch.Tensor, "_backward_hooks")
# A tensor's version counter grows with each in-place change, except one made through `.data`.
version = _private_attribute(torch.Tensor, "_version")
# Returns the dictionaries of a module's own parameters, buffers and children.
module_tables = _private_attribute(torch.nn.Module(), "_parameters", "_buffers", "_modules")

_module_hooks = _private_attribute(torch.nn.Module(), "_backward_hooks", "_backward_pre_hooks")
_global_hooks = _private_attribute(torch.nn.modules.module, "_global_backward_hooks", "_global_backward_pre_hooks")
_in_functorch = _private("_C._are_functorch_transforms_active")
_current_node = _private("_C._current_autograd_node")
_queue_callback = _private("autograd.Variable._execution_engine.queue_callback")
_use_count, _storage_address = _private("_C._storage_Use_Count"), _private_attribute(torch.UntypedStorage, "_cdata")
_profiler_enabled = _private("autograd._profiler_enabled")
_disable_dynamo = _private("_disable_dynamo")
_tree_flatten, _tree_map_only = _private("utils._pytree.tree_flatten"), _private("utils._pytree.tree_map_only")
_to_kwargs = _private("distributed.utils._to_kwargs")
_create_group = _private("distributed.distributed_c10d._new_process_group_helper")
_c10d = _private("distributed.distributed_c10d")
# A device's current stream, at a fraction of the cost of `torch.cuda.current_stream`.
raw_stream: Any = _private("_C._cuda_getCurrentRawStream") if torch.backends.cuda.is_built() else None
store_of = _private("distributed.distributed_c10d._get_process_group_store")
_private("distributed.distributed_c10d._world.pg_map")
_private("utils.hooks.RemovableHandle.next_id")
_private("nn.parallel.DistributedDataParallel._active_ddp_module")


def in_backward() -> bool:
    return graph_task_id() != -1


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, *_parameters: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")


def accumulators(parameters: Sequence[torch.Tensor]) -> tuple[tuple[Node | None, int], ...] | None:
    """Returns the edge to each parameter's AccumulateGrad node, which a frozen one lacks, or None inside `torch.func`.

    One probe node over all parameters is much cheaper than the usual way, which makes a view of each.
    """
    if _in_functorch():
        return None
    probe = _Probe.apply(*parameters)
    return ((None, 0),) * len(parameters) if probe.grad_fn is None else probe.grad_fn.next_functions


def after_backward(callback: Callable[[], None]) -> None:
    """Queues `callback` from a hook, for the end of the outermost backward pass. If that raises, it is never called."""

    def at_end() -> None:
        # Reentrant checkpointing runs a nested pass inside a node, whose successors belong to the outer pass.
        node = _current_node()
        edges = () if node is None else node.next_functions
        successors = [successor for successor, _ in edges if successor is not None]
        if not successors:
            callback()
            return

        def in_outer_pass(_gradients: object) -> None:
            while handles:
                handles.pop().remove()
            after_backward(callback)

        handles = [successor.register_prehook(in_outer_pass) for successor in successors]

    _queue_callback(at_end)


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """The number of tensors that share `storage`."""
    return _use_count(_storage_address(storage)) - 1


def has_backward_hooks(modules: Iterable[torch.nn.Module]) -> bool:
    return any(_global_hooks(torch.nn.modules.module)) or any(map(any, map(_module_hooks, modules)))


_output_hooks = 0


def hook_output(node: Node, hook: Callable[..., None]) -> None:
    global _output_hooks
    node.register_prehook(hook)
    _output_hooks += 1


def hooks_added() -> int:
    """Changes whenever a hook is added to any module, tensor or node, except by `hook_output`."""
    return torch.utils.hooks.RemovableHandle.next_id - _output_hooks


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """A range in PyTorch's profiler, which costs nothing while that is off."""
    return torch.profiler.record_function(name) if _profiler_enabled() else contextlib.nullcontext()


def in_compiled_autograd() -> bool:
    if (compiler := sys.modules.get("torch._dynamo.compiled_autograd")) is None:
        return False
    flag = "in_compiled_autograd_region" if torch.__version__ >= "2.4" else "compiled_autograd_enabled"
    return _private(flag, compiler, compiler.__name__)


def intercept_new_groups(replace: Callable[[int, str, object], tuple[str, object]]) -> None:
    """From now on a new process group gets the backend and options that `replace(rank, backend, options)` returns."""
    signature = inspect.signature(_create_group)
    options = "backend_options" if "backend_options" in signature.parameters else "pg_options"

    def create_replaced(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        given["backend"], given[options] = replace(given["group_rank"], given["backend"], given.get(options))
        return _create_group(**given)

    _c10d._new_process_group_helper = create_replaced


def ignored_names(module: torch.nn.Module) -> set[str]:
    # DDP spells the root module's own parameters with a leading dot in one place, and without it in another.
    return {name.lstrip(".") for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ())}


def in_functional_call() -> bool:
    """`torch.func.functional_call` puts its caller's tensors in the module for a while, and leaves no other sign."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.nn.utils.stateless":
        frame = frame.f_back
    return frame is not None


def spawn_arguments() -> tuple[int, int | None] | None:
    """The index that `torch.multiprocessing.spawn` has given this process, and the number of processes.

    Both are stored only on the call stack. The number is in the parent's frames, which only a forked process has.
    """
    index = None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.multiprocessing.spawn":
            if index is None and frame.f_code.co_name == "_wrap":
                index = frame.f_locals.get("i")
            elif index is not None and frame.f_code.co_name == "start_processes":
                return index, frame.f_locals.get("nprocs")
        frame = frame.f_back
    return None if index is None else (index, None)


def is_registered(process_group: object) -> bool:
    return process_group in _c10d._world.pg_map


def timeout_of(process_group: Any) -> timedelta | None:
    """Gloo and NCCL keep it in their options, and other backends do not tell."""
    get_backend, devices = _private_attribute(process_group, "_get_backend", "_device_types")(process_group)
    known = [backend for backend in map(get_backend, devices) if backend.name() in ("gloo", "nccl")]
    return _private("options._timeout", known[0], "Backend") if known else None


def supports_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def not_compiled(function: Function) -> Function:
    """Keeps `torch.compile` out of `function`. The public decorator would import the compiler along with gradsync."""
    return _disable_dynamo(function)


@functools.cache
def keep_compiler_out_of_hooks() -> None:
    """A compiled function that calls `backward` would otherwise have the hooks compiled too."""
    _private("add", importlib.import_module("torch._dynamo.trace_rules"), "torch._dynamo.trace_rules")("gradsync")


def only_callees_compiled(function: Function) -> Function:
    return _disable_dynamo(function, recursive=False)


class ActiveWrappers:
    """`torch.compile` cuts its graphs at the buckets of the wrapper whose forward pass began last and is still running.

    PyTorch has one variable for all threads, whose forward passes need not end in the reverse order of their beginning.
    """

    def __init__(self, *classes: Any) -> None:
        self._classes = classes
        self._lock = threading.Lock()
        self._running: list[object] = []
        self._outer: object = None

    @not_compiled
    def enter(self, wrapper: object) -> None:
        with self._lock:
            if not self._running:
                self._outer = self._classes[0]._active_ddp_module
            self._running.insert(0, wrapper)
            self._show(wrapper)

    @not_compiled
    def leave(self, wrapper: object) -> None:
        with self._lock:
            self._running.remove(wrapper)
            self._show(self._running[0] if self._running else self._outer)
            if not self._running:
                self._outer = None

    def _show(self, wrapper: object) -> None:
        for ddp in self._classes:
            ddp._active_ddp_module = wrapper


def move_inputs(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """Does it exactly as DDP does, which knows of `PackedSequence` and of any mapping."""
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, False)
    return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)


def leaves(tree: object) -> list[Any]:
    return _tree_flatten(tree)[0]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return _tree_map_only(torch.Tensor, function, tree)
