"""PyTorch's `Work` and `Future` for the operations of the backend."""

import collections
import concurrent.futures
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _group
from .._errors import GroupTimeoutError
from ._backend_base import WorkBase
from ._collectives import Started
from ._serial_thread import SerialThread
from ._tensors import current_stream

Job = concurrent.futures.Future[Any]

_POLL_S = 0.001


class Completer:
    """Ends the asynchronous operations of one process group, on a thread of its own for those on the host.

    A future's callbacks run on that thread and may issue operations, as PowerSGD's do. All ranks must issue theirs in
    one order, so any other thread waits for the callbacks before it issues the group's next operation.
    """

    def __init__(self) -> None:
        self._thread = SerialThread("gradsync-futures")
        self._last_that_may_issue: Job | None = None
        # An operation keeps its tensors alive, and dropping it would wait for it.
        self._in_flight: collections.deque[_group.Work] = collections.deque()

    def wait_for_turn(self) -> None:
        if (job := self._last_that_may_issue) is not None and not self._thread.is_current():
            concurrent.futures.wait([job])
            self._last_that_may_issue = None

    def keep(self, work: _group.Work) -> None:
        while self._in_flight and self._in_flight[0].done():
            self._in_flight.popleft()
        self._in_flight.append(work)

    def submit(self, job: Callable[[], object], may_issue: bool) -> Job:
        """A callback's own jobs run at once, since it may wait for them."""
        if self._thread.is_current():
            (done := Job()).set_result(job())
            return done
        submitted = self._thread.submit(job)
        if may_issue:
            self._last_that_may_issue = submitted
        return submitted

    def close(self) -> None:
        self._thread.stop()
        self._in_flight.clear()


class Work(WorkBase):
    """`pending` is an operation, a job on some thread, or None for what has ended. Only a message has a `peer`."""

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
        if isinstance(pending := self._pending, Started):
            pending.work.wait(current_stream(self._device))
            self._pending = Started(pending.work)
            if pending.finish is not None:
                pending.finish()
        elif pending is not None:
            pending.result()
        return True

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

    def _host_future(self) -> "torch.futures.Future[Any]":
        # An error must come from a callback, because `set_exception` hides it from later callbacks and from C++.
        gate: torch.futures.Future[Any] = torch.futures.Future()
        future = gate.then(lambda _: self.result())

        def complete(_message: object = None) -> None:
            self._completer.submit(lambda: gate.set_result(None), may_issue=True)

        if self._peer is not None and isinstance(self._pending, concurrent.futures.Future):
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
        return Work(completer, completer.submit(started.wait, may_issue=False), result)
    started.wait()
    finished = torch.cuda.current_stream(device).record_event()
    return Work(completer, Started(started.work, finished.wait), result, device)
