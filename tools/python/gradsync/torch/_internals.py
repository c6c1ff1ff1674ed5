"""Holds every use of PyTorch's private APIs, so that a new version of PyTorch can break only this file."""

import inspect
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.graph import Node
from torch.utils._pytree import tree_flatten, tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

# The id of the backward pass that this thread is running, or -1.
graph_task_id = torch._C._current_graph_task_id
# The sequence number of the next autograd node that this thread makes.
next_sequence_nr = torch.autograd._get_sequence_nr
sequence_nr = operator.methodcaller("_sequence_nr")
# False in `torch.autograd.grad` and in `backward(inputs=...)`.
accumulates_everywhere = torch.autograd._is_checkpoint_valid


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
    if torch._C._are_functorch_transforms_active():
        return None
    probe = _Probe.apply(*parameters)
    return ((None, 0),) * len(parameters) if probe.grad_fn is None else probe.grad_fn.next_functions


def after_backward(callback: Callable[[], None]) -> None:
    """Queues `callback` from a hook, for the end of the outermost backward pass. If that raises, it is never called."""

    def at_end() -> None:
        # Reentrant checkpointing runs a nested pass inside a node, whose successors belong to the outer pass.
        node = torch._C._current_autograd_node()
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

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """The number of tensors that share `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


# Each takes a parameter, and returns a collection of its hooks or None.
post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
tensor_hooks = operator.attrgetter("_backward_hooks")
# A tensor's version counter grows with each in-place change, except one made through `.data`.
version = operator.attrgetter("_version")


class Contents(NamedTuple):
    """What a module and all its submodules hold. A tied tensor is listed once for each module that has it."""

    parameters: list[torch.Tensor]
    buffers: list[torch.Tensor]
    has_backward_hooks: bool


def contents(root: torch.nn.Module) -> Contents:
    """Walks the module tree once. This is several times faster than `Module.parameters`, but has another order."""
    global_hooks = torch.nn.modules.module
    hooked = bool(global_hooks._global_backward_hooks or global_hooks._global_backward_pre_hooks)
    parameters: list[torch.Tensor | None] = []
    buffers: list[torch.Tensor | None] = []
    modules, seen = [root], {id(root), id(None)}
    for module in modules:
        if own := module._parameters:
            parameters += own.values()
        if own := module._buffers:
            buffers += own.values()
        if module._backward_hooks or module._backward_pre_hooks:
            hooked = True
        if children := module._modules:
            for child in children.values():
                if (key := id(child)) not in seen:
                    seen.add(key)
                    modules.append(child)
    return Contents([p for p in parameters if p is not None], [b for b in buffers if b is not None], hooked)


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


def default_store() -> object:
    """The store with which `torch.distributed` was initialised."""
    return torch.distributed.distributed_c10d._get_default_store()


def supports_found_inf(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def not_compiled(function: Function) -> Function:
    """Keeps `torch.compile` out of `function`. The public decorator would import the compiler along with gradsync."""
    return torch._disable_dynamo(function)


def leaves(tree: object) -> list[Any]:
    return tree_flatten(tree)[0]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map_only(torch.Tensor, function, tree)
