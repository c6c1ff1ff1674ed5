"""Lets ranks with fewer batches shadow the others' steps, in PyTorch's `Join` context."""

from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from ._attachment import Attachment
from ._completer import wait_for_turn
from ._tensors import current_stream, device_of

_ACTIVE, _SYNCS_BUFFERS, _AVERAGES, _ABANDONS = 1, 2, 4, 8


class _Census(NamedTuple):
    """What the ranks that have not joined are about to do. As under DDP, the last of them is the `root`."""

    root: int
    syncs_buffers: bool
    averages: bool


def before_forward(wrapper: Any, attachment: Attachment) -> int:
    """Tells the ranks that have joined about a forward pass. Returns the rank whose buffers count."""
    Join.notify_join_context(wrapper)
    attachment.contents(wrapper.module)
    syncs_buffers = wrapper.will_sync_module_buffers()
    averages = torch.is_grad_enabled() and attachment.syncs_backward
    return _take_census(wrapper, attachment, _ACTIVE | syncs_buffers * _SYNCS_BUFFERS | averages * _AVERAGES).root


def before_abandoning(wrapper: Any, attachment: Attachment) -> None:
    """Shadows the forward passes that the other ranks have yet to make in this step."""
    while attachment.announced_step != attachment.step_state.reductions:
        Join.notify_join_context(wrapper)
        _shadow_forward(wrapper, attachment, _take_census(wrapper, attachment, _ACTIVE | _ABANDONS))


def _shadow_forward(wrapper: Any, attachment: Attachment, census: _Census) -> None:
    if attachment.is_due:
        attachment.attach()
    if census.syncs_buffers:
        attachment.contents(wrapper.module)
        attachment.buffers_root = census.root
        wrapper._sync_buffers()


def _take_census(wrapper: Any, attachment: Attachment, own_flags: int) -> _Census:
    """Collective. The host waits for the result."""
    group = attachment.group
    gathered = torch.empty(group.size, dtype=torch.uint8, device=device_of(group))
    wait_for_turn(group)
    group.allgather(gathered.new_tensor([own_flags]), gathered, stream=current_stream(group.device))
    flags = gathered.tolist()
    active = [rank for rank, one in enumerate(flags) if one]
    # DDP leaves the division to a communication hook.
    divides_by_all = wrapper.divide_by_initial_world_size or attachment.comm_hook is not None
    attachment.step_state.scale = 1 if divides_by_all else group.size / len(active)
    if averages := any(one & _AVERAGES for one in flags) or all(flags[rank] & _ABANDONS for rank in active):
        attachment.announced_step = attachment.step_state.reductions
    return _Census(active[-1], any(one & _SYNCS_BUFFERS for one in flags), averages)


class WrapperJoinHook(JoinHook):
    def __init__(self, wrapper: Any, attachment: Attachment) -> None:
        super().__init__()
        self._wrapper, self._attachment = wrapper, attachment

    def main_hook(self) -> None:
        """Does on a rank that has joined what the others do in one forward pass and its backward pass."""
        attachment = self._attachment
        census = _take_census(self._wrapper, attachment, 0)
        _shadow_forward(self._wrapper, attachment, census)
        if census.averages and attachment.synchroniser is not None:
            attachment.synchroniser.shadow()
        attachment.buffers_are_due = census.averages

    def post_hook(self, is_last_joiner: bool) -> None:
        """Gives all ranks the model of one that has trained to the end."""
        attachment = self._attachment
        root = _take_census(self._wrapper, attachment, is_last_joiner * _ACTIVE).root
        attachment.step_state.scale = 1
        attachment.replica.sync_parameters(attachment.group, root)
        if self._wrapper.forward_sync_buffers:
            attachment.contents(self._wrapper.module)
            attachment.broadcast_buffers(root)
