"""The PyTorch objects that have been registered with an elastic job."""

import copy
import io
from typing import Any, NamedTuple, Protocol

import torch

from ._optimizers import forget_interrupted_step


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class _SavedBuffer(NamedTuple):
    owner: torch.nn.Module
    name: str
    buffer: torch.Tensor
    before: torch.Tensor


class RegisteredState:
    """Parameters and optimisers' state change only after `commit`, and are too large to copy in each step.

    The rest goes into a snapshot, which is put back if the step is repeated: buffers, modes, learning rates, and the
    state of the other objects. A scheduler and a `GradScaler` move on without a commit whenever the scaler skips the
    optimiser.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._all: list[Stateful] = []
        self._seed = 0
        self._snapshot: tuple[list[_SavedBuffer], dict[torch.nn.Module, bool], list[Any]] | None = None

    def add(self, *objects: Stateful) -> None:
        self._all = list({id(one): one for one in (*self._all, *objects)}.values())
        self._seed = torch.initial_seed()

    def has(self, candidate: object) -> bool:
        return any(candidate is one for one in self._all)

    def is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        own = {id(parameter) for module in self._modules() for parameter in module.parameters()}
        return any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"])

    def lacks_scheduler(self) -> bool:
        """A scheduler leaves "initial_lr" in its optimiser. It may be of any class."""
        optimizers = [one for one in self._all if isinstance(one, torch.optim.Optimizer)]
        is_scheduled = any("initial_lr" in group for optimizer in optimizers for group in optimizer.param_groups)
        known = torch.nn.Module | torch.optim.Optimizer | torch.amp.GradScaler
        return is_scheduled and all(isinstance(one, known) for one in self._all)

    def signature(self) -> str:
        parameters = [(name, p.shape, p.dtype) for module in self._modules() for name, p in module.named_parameters()]
        return repr(([type(one).__name__ for one in self._all], parameters))

    def seed_generators(self, batch: int) -> None:
        # The generator for the CPU takes only the low 32 bits, which an odd factor keeps distinct.
        seed = (self._seed * 0x9E3779B97F4A7C15 + (batch + 1) * 0xBF58476D1CE4E5B9) % 2**64
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def take_snapshot(self) -> None:
        modules = [owner for module in self._modules() for owner in module.modules()]
        buffers = [
            _SavedBuffer(owner, name, buffer, buffer.detach().clone())
            for owner in modules
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        self._snapshot = buffers, {module: module.training for module in modules}, list(map(_small_state, self._all))

    def forget_snapshot(self) -> None:
        self._snapshot = None

    @torch.no_grad()
    def restore_snapshot(self) -> None:
        if self._snapshot is None:
            return
        (buffers, modes, states), self._snapshot = self._snapshot, None
        for module, training in modes.items():
            module.training = training
        for owner, name, buffer, before in buffers:
            setattr(owner, name, buffer.copy_(before))
        for one, state in zip(self._all, states, strict=True):
            self._restore_small_state(one, state)

    def save(self) -> bytes:
        self.restore_snapshot()
        torch.save([self._seed, [one.state_dict() for one in self._all]], saved := io.BytesIO())
        return saved.getvalue()

    def load(self, saved: bytes) -> None:
        self.restore_snapshot()
        self._seed, states = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
        for one, state in zip(self._all, states, strict=True):
            one.load_state_dict(state)

    def _modules(self) -> list[torch.nn.Module]:
        return [one for one in self._all if isinstance(one, torch.nn.Module)]

    def _restore_small_state(self, one: Stateful, state: Any) -> None:
        if isinstance(one, torch.optim.Optimizer):
            forget_interrupted_step(one)
            for group, before in zip(one.param_groups, state, strict=True):
                group.update(before)
        elif not isinstance(one, torch.nn.Module):
            if isinstance(one, torch.amp.GradScaler):
                # This makes it forget that it has unscaled the lost step's gradients.
                one.scale(torch.zeros((), device=self.device))
                one.update(one.get_scale())
            one.load_state_dict(state)


def _small_state(one: Stateful) -> Any:
    if isinstance(one, torch.optim.Optimizer):
        return [
            {key: copy.copy(value) for key, value in group.items() if key != "params"} for group in one.param_groups
        ]
    return None if isinstance(one, torch.nn.Module) else copy.deepcopy(one.state_dict())
