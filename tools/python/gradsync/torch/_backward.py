"""Drives a Reducer from autograd's hooks."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .._errors import UsageError
from .._group import Group
from .._reducer import Reducer
from ._tensors import current_stream, declare, gradient_strides


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: calls `callback` when the outermost backward pass has ended."""

    def at_end() -> None:
        # Reentrant checkpointing runs a pass of its own inside a node. Its successors belong to the pass around it.
        node = torch._C._current_autograd_node()
        successors = (
            [] if node is None else [following for following, _ in node.next_functions if following is not None]
        )
        if not successors:
            callback()
            return

        def in_outer_pass(_gradients: object) -> None:
            for handle in handles:
                handle.remove()
            after_backward(callback)

        handles = [following.register_prehook(in_outer_pass) for following in successors]

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name) for name in value.__dataclass_fields__])


class Synchroniser:
    """Each `.grad` is a view of the Reducer's arena. One that lies elsewhere is copied there by its hook.

    A backward pass counts only if it follows a forward pass of the wrapper, or goes through the output of one.

    Autograd accumulates a gradient once in a pass, but reentrant checkpointing does so once for each use. So a gradient
    is marked by its hook only when that has been seen to fire once a pass, and until then at the end of the pass.
    """

    def __init__(
        self, group: Group, named: Mapping[str, torch.nn.Parameter], skip_flag: torch.Tensor, **options: Any
    ) -> None:
        self._group = group
        self._names = list(named)
        self._parameters = list(named.values())
        self._finds_unused: bool = options["find_unused_parameters"]
        self._overlaps: bool = options["overlap"]
        # An unused `.grad` may hold what earlier passes have left in it.
        self._reducer = Reducer(group, [declare(*item) for item in named.items()], send_unused_contents=True, **options)
        self._skip_flag = skip_flag
        self._own_skip_flag = torch.from_dlpack(self._reducer.skip_flag())
        self._places: list[tuple[int, tuple[int, ...]]] = []
        self._views = [self._make_view(id) for id in range(len(named))]
        self._places = [(view.data_ptr(), view.stride()) for view in self._views]
        self._known = {id(parameter) for parameter in self._parameters}
        self._most_firings = [0] * len(named)

        # Whether the next pass is to be synchronised, or None if none is expected.
        self._expected: bool | None = None
        self._in_pass = False
        self._sync = True
        self._firings: dict[int, int] = {}

        # Weak, so that the parameters do not keep a wrapper alive that its user has dropped.
        own = weakref.proxy(self)
        self._hooks = [
            p.register_post_accumulate_grad_hook(functools.partial(Synchroniser._on_gradient, own, id))
            for id, p in enumerate(self._parameters)
        ]

    def covers(self, parameter: torch.nn.Parameter) -> bool:
        return id(parameter) in self._known

    def drop_broken_pass(self) -> None:
        """Outside backward, a pass is still open only if an exception ended it."""
        if self._in_pass:
            self._in_pass = False
            self._reducer.cancel()
            self._group.check()

    def expect(self, sync: bool) -> None:
        """From inside a backward pass, for which no forward pass may be waiting."""
        if self._expected is None and not self._in_pass:
            self._expected = sync

    def watch(self, output: object, sync: bool) -> None:
        """Makes the next backward pass count, and every one through `output`, even if it reaches no parameter here."""
        self._expected = sync or bool(self._expected)
        own = weakref.ref(self)

        def on_output(_gradient: torch.Tensor) -> None:
            # Not in `torch.autograd.grad`, which accumulates nothing.
            if (alive := own()) is not None and alive._hooks and torch.autograd._is_checkpoint_valid():
                alive.expect(sync)
                if alive._finds_unused:
                    alive._begin()

        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(on_output)

    def close(self) -> None:
        self.__del__()
        self._reducer.close()

    def __del__(self) -> None:
        while getattr(self, "_hooks", None):
            self._hooks.pop().remove()

    def _begin(self) -> None:
        if self._in_pass:
            return
        self._sync, self._expected = bool(self._expected), None
        self._reducer.begin(sync=self._sync, stream=current_stream(self._group.device))
        self._in_pass = True
        self._firings = {}
        after_backward(self._finish)

    def _make_view(self, id: int) -> torch.Tensor:
        parameter = self._parameters[id]
        strides = self._places[id][1] if self._places else gradient_strides(parameter)
        return torch.from_dlpack(self._reducer.gradient(id)).as_strided(parameter.shape, strides)

    def _lies_in_arena(self, id: int, tensor: torch.Tensor) -> bool:
        """Assigning to `.data`, `Module.to` and `share_memory` move a tensor, and leave it the same object."""
        return tensor.layout == torch.strided and (tensor.data_ptr(), tensor.stride()) == self._places[id]

    def _view(self, id: int) -> torch.Tensor:
        if not self._lies_in_arena(id, self._views[id]):
            self._views[id] = self._make_view(id)
        return self._views[id]

    def _adopt(self, id: int, gradient: torch.Tensor) -> None:
        if gradient.layout != torch.strided:
            raise UsageError(f"{self._names[id]!r} has a sparse gradient, which gradsync does not take")
        if gradient.requires_grad:
            raise UsageError(
                f"the gradient of {self._names[id]!r} has a graph; use torch.autograd.grad with create_graph"
            )
        self._parameters[id].grad = self._view(id).copy_(gradient)

    def _marks_early(self, id: int) -> bool:
        return self._overlaps and self._most_firings[id] == 1

    def _on_gradient(self, id: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or (self._expected is None and not self._in_pass):
            return
        self._begin()
        if gradient.requires_grad or not self._lies_in_arena(id, gradient):
            self._adopt(id, gradient)
        firings = self._firings[id] = self._firings.get(id, 0) + 1
        if not self._marks_early(id):
            return
        if firings == 1:
            self._reducer.mark_ready(id, stream=current_stream(self._group.device))
        elif self._sync:
            self._group.abort(
                f"the gradient of {self._names[id]!r} grew after it had been sent, as it had not in earlier passes. "
                "Checkpoint with use_reentrant=False, or set overlap=False"
            )
            self._group.check()

    def _finish(self) -> None:
        stream = current_stream(self._group.device)
        # The Reducer plans from this order, so those that will always be late come last.
        for id, firings in sorted(self._firings.items(), key=lambda item: item[1] > 1):
            if not self._marks_early(id):
                self._reducer.mark_ready(id, stream=stream)
            self._most_firings[id] = max(self._most_firings[id], firings)

        idle = [id for id in range(len(self._views)) if id not in self._firings] if self._sync else []
        for id in idle:
            self._prepare_idle(id, stream)
        step = self._reducer.finish(stream=stream)
        self._in_pass = False
        # The wrapper's flag outlives this Reducer. On the host a step that is lost has raised by now.
        if self._sync and self._group.device is not None:
            self._skip_flag.copy_(self._own_skip_flag)
        for id in idle:
            if self._parameters[id].requires_grad and step.used(id):
                self._parameters[id].grad = self._view(id)

    def _prepare_idle(self, id: int, stream: int | None) -> None:
        parameter = self._parameters[id]
        if parameter.grad is None:
            self._view(id).zero_()
        elif not self._lies_in_arena(id, parameter.grad):
            self._adopt(id, parameter.grad)
        if not parameter.requires_grad and not self._finds_unused:
            self._reducer.mark_ready(id, stream=stream)
