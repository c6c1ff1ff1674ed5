"""Sends and receives tensors in host memory as Gloo does: by tag, and independently of all other operations.

A group runs its operations in order, so a receive that is posted early would hold up all that follows it. Messages
therefore travel in *channels*. Each is a group of two ranks for one direction, with a thread at either end.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._errors import GroupError, UsageError
from .._group import Group
from .._start import GroupOptions, Store, init_apart
from .._torch_start import TorchStore
from ._collectives import Exported
from ._serial_thread import Job, SerialThread
from ._tensors import flat_copy, flat_view, overwrite

_SENDER, _RECEIVER = 0, 1


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return (flat_copy(tensor) if (flat := flat_view(tensor)) is None else flat).view(torch.uint8)


class Route(NamedTuple):
    """What the channels of a process group have in common."""

    store: Any
    options: GroupOptions
    check: Callable[[], None]
    """Raises if the process group has failed."""


class _End:
    """This rank's end of the channel from `source` to `target`. It connects with the first message."""

    def __init__(self, route: Route, source: int, target: int, role: int) -> None:
        self._store: Store = TorchStore(route.store, f"gradsync/{source}>{target}")
        self._route = route
        self._ranks = source, target
        self._role = role
        self._thread = SerialThread(f"gradsync-{source}>{target}")
        self._group: Group | None = None
        self._last_job: Job | None = None
        self._is_closing = False
        self._error: BaseException | None = None

    # An end is its own store, so that it can stop waiting for a peer that never comes.
    def set(self, key: str, value: str, /) -> None:
        self._store.set(key, value)

    def get(self, key: str, /) -> str | None:
        if self._is_closing:
            raise UsageError("the process group has been destroyed")
        self._route.check()
        return self._store.get(key)

    def abort(self, reason: str) -> None:
        if self._group is not None:
            self._group.abort(reason)

    def close(self) -> None:
        self._is_closing = True
        if self._last_job is not None and not self._last_job.done():
            self.abort("the process group was destroyed with a message under way")
        self._thread.stop()
        if self._group is not None:
            self._group.close()

    def _submit(self, job: Callable[[Group], None]) -> Job:
        def run() -> None:
            try:
                if self._error is None:
                    self._group = self._group or init_apart(None, self._route.options, self._role, 2, self)
                    job(self._group)
            except GroupError as error:
                source, target = self._ranks
                text = f"a message from rank {source} to rank {target} failed; counting them as 0 and 1: {error}"
                self._error = type(error)(text, [self._ranks[rank] for rank in error.culprits])
            if self._error is not None:
                raise self._error

        self._last_job = self._thread.submit(run)
        return self._last_job


class _Sender(_End):
    def send(self, tensor: torch.Tensor, tag: int) -> Job:
        payload = _bytes_of(tensor)
        header = torch.tensor([tag, len(payload)], device="cpu")

        def transfer(group: Group) -> None:
            for part in (header, payload):
                group.send(Exported(part), _RECEIVER)

        return self._submit(transfer)


class _Receiver(_End):
    """Keeps MPI's two queues for each tag: the receives that are *posted*, and the messages that are *unexpected*."""

    def __init__(self, route: Route, source: int, target: int, role: int) -> None:
        super().__init__(route, source, target, role)
        self._lock = threading.Lock()
        self._posted: dict[int, collections.deque[tuple[torch.Tensor, Job]]] = {}
        self._unexpected: dict[int, collections.deque[torch.Tensor]] = {}

    def recv(self, tensor: torch.Tensor, tag: int) -> Job:
        received = Job()
        with self._lock:
            if (payload := _take(self._unexpected, tag)) is None:
                self._posted.setdefault(tag, collections.deque()).append((tensor, received))
        if payload is not None:
            self._deliver(payload, tensor, received)
            return received

        def pass_on_error(job: Job) -> None:
            if not received.done():
                received.set_exception(job.exception())

        def receive_until_matched(group: Group) -> None:
            while not received.done():
                self._receive_one(group)

        self._submit(receive_until_matched).add_done_callback(pass_on_error)
        return received

    def close(self) -> None:
        # The job of a receive that has been matched ends by itself.
        if not self._posted:
            self._thread.stop()
        super().close()

    def _receive_one(self, group: Group) -> None:
        group.recv(Exported(header := torch.empty(2, dtype=torch.int64, device="cpu")), _SENDER)
        tag, size_bytes = header.tolist()
        with self._lock:
            first = self._posted[tag][0][0] if tag in self._posted else None
        payload = None if first is None else flat_view(first)
        if payload is None or payload.nbytes != size_bytes:
            payload = torch.empty(size_bytes, dtype=torch.uint8, device="cpu")
        group.recv(Exported(payload := payload.view(torch.uint8)), _SENDER)
        with self._lock:
            if (posted := _take(self._posted, tag)) is None:
                self._unexpected.setdefault(tag, collections.deque()).append(payload)
        if posted is not None:
            self._deliver(payload, *posted)

    def _deliver(self, payload: torch.Tensor, tensor: torch.Tensor, received: Job) -> None:
        if len(payload) != tensor.nbytes:
            source, target = self._ranks
            text = f"rank {source} has sent {len(payload)} bytes, but rank {target} receives into {tensor.nbytes}"
            received.set_exception(UsageError(text))
            return
        if payload.data_ptr() != tensor.data_ptr():
            overwrite(tensor, payload)
        received.set_result(None)


def _take(queues: dict[int, collections.deque[Any]], tag: int) -> Any:
    if (queue := queues.get(tag)) is None:
        return None
    if len(queue) == 1:
        del queues[tag]
    return queue.popleft()


class Channels:
    """One rank's channels to and from the other ranks of a process group."""

    def __init__(self, route: Route, rank: int) -> None:
        self._route = route
        self._rank = rank
        self._senders: dict[int, _Sender] = {}
        self._receivers: dict[int, _Receiver] = {}

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Job:
        if peer not in self._senders:
            self._senders.setdefault(peer, _Sender(self._route, self._rank, peer, _SENDER))
        return self._senders[peer].send(tensor, tag)

    def recv(self, tensor: torch.Tensor, peer: int, tag: int) -> Job:
        if peer not in self._receivers:
            self._receivers.setdefault(peer, _Receiver(self._route, peer, self._rank, _RECEIVER))
        return self._receivers[peer].recv(tensor, tag)

    def abort(self, reason: str) -> None:
        for end in (*self._senders.values(), *self._receivers.values()):
            end.abort(reason)

    def close(self) -> None:
        """All ranks close their channels in one order, so that none waits for a rank that is waiting for it."""
        ends: dict[tuple[int, int], _End] = {(self._rank, peer): end for peer, end in self._senders.items()}
        ends.update({(peer, self._rank): end for peer, end in self._receivers.items()})
        self._senders, self._receivers = {}, {}
        for _, end in sorted(ends.items()):
            end.close()
