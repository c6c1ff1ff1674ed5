"""PyTorch's `Work` and `Future` for the operations of the backend."""

import concurrent.futures
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import GroupTimeoutError
from ._backend_base import WorkBase
from ._collectives import Started
from ._completer import Completer
from ._serial_thread import Job
from ._tensors import current_stream

_POLL_S = 0.001


class Work(WorkBase):
    """`pending` is an operation, a job on some thread, or None for what has ended. Only a message has a `peer`.

    The `finish` of an operation is called at every wait.
    """

    def __init__(
        self,
        completer: Completer,
        pending: Started | Job | None,
        result: Sequence[torch.Tensor],
        device: int | None = None,
        peer: int | None = None,
    ) -> None:
        super().__init__()
        self._completer = completer
        self._pending = pending
        self._result = list(result)
        self._device = device
        self._peer = peer
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout is not None and timeout > timedelta(0):
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise GroupTimeoutError(f"the operation has not ended within the {timeout} that `wait` was given")
                time.sleep(_POLL_S)
        self._end()
        if self._future is not None and self._device is None:
            self._future.wait()
        return True

    def _end(self) -> list[torch.Tensor]:
        if isinstance(pending := self._pending, Started):
            pending.work.wait(current_stream(self._device))
            # On a GPU, an operation's tensors must outlive the wait, which may be on another stream than their own.
            if self._device is None:
                self._completer.release(pending.work)
            if pending.finish is not None:
                pending.finish()
        elif pending is not None:
            pending.result()
        return self._result

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        pending = self._pending
        return pending is None or (pending.work if isinstance(pending, Started) else pending).done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._result

    def source_rank(self) -> int:
        return -1 if self._peer is None else self._peer

    def get_future(self) -> "torch.futures.Future[Any]":
        if self._future is None:
            self._future = self._host_future() if self._device is None else self._device_future(self._device)
        return self._future

    def _has_ended(self) -> bool:
        try:
            return self.is_completed()
        except RuntimeError:
            return True

    def _host_future(self) -> "torch.futures.Future[Any]":
        # An error must come from a callback, because `set_exception` hides it from later callbacks and from C++.
        gate: torch.futures.Future[Any] = torch.futures.Future()
        future = gate.then(lambda _: self._end())

        def complete(_message: object = None) -> None:
            self._completer.start_issuer(lambda: gate.set_result(None))

        if self._has_ended():
            gate.set_result(None)
        elif self._peer is not None and isinstance(self._pending, concurrent.futures.Future):
            # A message must not hold up the group's collectives, so its callbacks take their turn once it has ended.
            self._pending.add_done_callback(complete)
        else:
            complete()
        return future

    def _device_future(self, device: int) -> "torch.futures.Future[Any]":
        """As with PyTorch's NCCL backend, the future is complete at once, and orders the streams that use it."""
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[torch.device("cuda", device)])
        with torch.cuda.stream(torch.cuda.Stream(device)):
            future.set_result(self.result())
        return future


def end_later(completer: Completer, started: Started, result: Sequence[torch.Tensor], device: int | None) -> dist.Work:
    """Returns the `Work` of an operation for which the caller may never wait, but whose result must still arrive."""
    if started.finish is None:
        if device is None or not torch.cuda.is_current_stream_capturing():
            completer.keep(started.work)
        return Work(completer, started, result, device)
    if device is None:
        return Work(completer, completer.copy_later(started.wait), result)
    started.wait()
    finished = torch.cuda.current_stream(device).record_event()
    return Work(
        completer, Started(started.work, lambda: torch.cuda.current_stream(device).wait_event(finished)), result, device
    )
