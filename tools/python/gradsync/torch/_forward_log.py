"""Decides whether a backward pass belongs to a forward pass of the wrapper, and so whether to average it."""

import bisect
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import torch
from torch.autograd.graph import Node

from ._internals import leaves, next_sequence_nr, sequence_nr

# Older forward passes are still recognised by the hooks on their outputs.
_REMEMBERED_PASSES = 4096
_RUNNING = sys.maxsize


def _roots(frame: FrameType | None) -> Iterator[Node]:
    """Autograd does not tell a hook where its pass started, so this reads the argument of the call to `backward`."""
    code = inspect.unwrap(torch.autograd.backward).__code__
    while frame is not None:
        if frame.f_code is code:
            for root in leaves(frame.f_locals.get("tensors")):
                node = root if isinstance(root, Node) else getattr(root, "grad_fn", None)
                if node is not None:
                    yield node
        frame = frame.f_back


class _SequenceRanges:
    """The range of autograd sequence numbers that each forward pass on one thread has given to its nodes."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends_and_syncs: list[tuple[int, bool]] = []

    def open(self, sync: bool) -> None:
        if len(self._starts) == 2 * _REMEMBERED_PASSES:
            del self._starts[:_REMEMBERED_PASSES], self._ends_and_syncs[:_REMEMBERED_PASSES]
        start = next_sequence_nr()
        # A new thread may reuse the identifier of one that has ended, and its sequence numbers start from 0.
        if self._starts and start < self._starts[-1]:
            del self._starts[:], self._ends_and_syncs[:]
        self._starts.append(start)
        self._ends_and_syncs.append((_RUNNING, sync))

    def close(self) -> None:
        end, (_, sync) = next_sequence_nr(), self._ends_and_syncs.pop()
        if end == self._starts[-1]:
            self._starts.pop()
        else:
            self._ends_and_syncs.append((end, sync))

    def change_open(self, sync: bool) -> bool:
        """Returns false if no forward pass is running."""
        if not self._ends_and_syncs or self._ends_and_syncs[-1][0] != _RUNNING:
            return False
        self._ends_and_syncs[-1] = _RUNNING, sync
        return True

    def sync_of(self, node: Node) -> bool | None:
        """Whether the forward pass that made the node was synchronised, or None if no forward pass made it."""
        number = sequence_nr(node)
        index = bisect.bisect_right(self._starts, number) - 1
        if index < 0:
            return None
        end, sync = self._ends_and_syncs[index]
        return sync if number < end else None


class ForwardLog:
    """Records the wrapper's forward passes. Each is synchronised, or else was made in `no_sync`.

    As under DDP, the first backward pass after a forward pass belongs to it, whatever its graph. For any later one, the
    graph is searched from its roots for a node whose sequence number lies in the range of a forward pass. That works
    even for tensors that the module did not return.
    """

    def __init__(self) -> None:
        # Whether the next backward pass is to be synchronised, or None if no forward pass is waiting for one.
        self._expected: bool | None = None
        # Whether gradients have been averaged since the last synchronised forward pass.
        self.averaged = False
        self._ranges: dict[int, _SequenceRanges] = {}

    def expect(self, sync: bool) -> None:
        self._expected = sync or bool(self._expected)
        self.averaged = self.averaged and not sync

    def expect_if_none_pending(self, sync: bool) -> None:
        if self._expected is None:
            self.expect(sync)

    def begin_forward(self, sync: bool) -> tuple[bool | None, bool]:
        """Returns what `end_forward` needs. Backward may run before that, inside the forward pass."""
        before = self._expected, self.averaged
        if torch.is_grad_enabled():
            self.expect(sync)
        thread = threading.get_ident()
        if thread not in self._ranges:
            alive = set(sys._current_frames())
            self._ranges = {other: ranges for other, ranges in self._ranges.items() if other in alive}
            self._ranges[thread] = _SequenceRanges()
        self._ranges[thread].open(sync)
        return before

    def end_forward(self, before: tuple[bool | None, bool], failed: bool) -> None:
        self._ranges[threading.get_ident()].close()
        if failed and self._expected is not None:
            self._expected, self.averaged = before

    def change_running_forward(self, sync: bool) -> None:
        """Lightning runs a whole training step inside the forward pass, and so enters `no_sync` there."""
        ranges = self._ranges.get(threading.get_ident())
        if ranges is not None and ranges.change_open(sync) and self._expected is not None:
            self._expected = None
            self.expect(sync)

    def knows_this_thread(self) -> bool:
        return threading.get_ident() in self._ranges

    def begin_backward(self) -> None:
        self._expected = None

    def sync_of_backward(self, search: bool = True) -> bool | None:
        """Called from a hook. Returns whether to synchronise the running pass, or None if it bypasses the wrapper."""
        if self._expected or not search:
            return self._expected
        found = self._expected
        # On a GPU the hook runs on a thread of autograd's, while the thread that called `backward` waits.
        roots = {thread: list(_roots(sys._current_frames().get(thread))) for thread in list(sys._current_frames())}
        # If the thread that called `backward` has made no forward pass, the graph may be from any thread that has.
        is_foreign = not any(roots.get(thread) for thread in self._ranges)
        for thread, ranges in self._ranges.items():
            stack = [root for some in roots.values() for root in some] if is_foreign else roots.get(thread, [])
            seen = set(stack)
            while stack:
                node = stack.pop()
                sync = ranges.sync_of(node)
                if sync:
                    return True
                if sync is not None:
                    found = False
                    continue
                for successor, _ in node.next_functions:
                    if successor is not None and successor not in seen:
                        seen.add(successor)
                        stack.append(successor)
        return found
