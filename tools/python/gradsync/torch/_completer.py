"""Ends the asynchronous operations of a process group, and keeps the order of those that their callbacks issue."""

import collections
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Callable

from .._errors import GroupTimeoutError
from .._group import Group, Work
from ._serial_thread import Job, SerialThread, run_job


class _Turn(threading.local):
    # On the thread of a job that may issue operations, the jobs that come before it.
    after: list[Job] | None = None


class Completer:
    """A future's callbacks run on a thread of their own and may issue operations, as PowerSGD's do.

    All ranks must issue theirs in one order. So whoever issues an operation first waits for its *turn*: until the
    callbacks of all futures that were asked for before it have returned.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._copier = SerialThread("gradsync-results")
        self._last_copy: Job | None = None
        self._issuers: list[Job] = []
        self._turn = _Turn()
        # An operation keeps its tensors alive, and dropping it would wait for it.
        self._in_flight: collections.deque[Work] = collections.deque()

    def wait_for_turn(self) -> None:
        earlier = self._issuers if self._turn.after is None else self._turn.after
        if earlier and concurrent.futures.wait(list(earlier), self._timeout_s).not_done:
            raise GroupTimeoutError(f"the callbacks of an earlier future have not returned after {self._timeout_s:g} s")

    def wait_for_copies(self) -> None:
        if self._last_copy is not None:
            concurrent.futures.wait([self._last_copy])

    def keep(self, work: Work) -> None:
        while self._in_flight and self._in_flight[0].done():
            self._in_flight.popleft()
        self._in_flight.append(work)

    def release(self, work: Work) -> None:
        """The operation has been waited for."""
        with contextlib.suppress(ValueError):
            self._in_flight.remove(work)

    def copy_later(self, wait_and_copy: Callable[[], None]) -> Job:
        self._last_copy = self._copier.submit(wait_and_copy)
        return self._last_copy

    def start_issuer(self, call: Callable[[], object]) -> Job:
        """Runs a call that may issue operations. One that comes from another such runs at once, within its turn."""
        job = Job()
        if self._turn.after is not None:
            run_job(call, job)
            return job
        earlier = [other for other in self._issuers if not other.done()]
        self._issuers = [*earlier, job]

        def run() -> None:
            self._turn.after = earlier
            run_job(call, job)

        threading.Thread(target=run, name="gradsync-future", daemon=True).start()
        return job

    def close(self) -> None:
        if self._turn.after is None:
            concurrent.futures.wait(self._issuers, self._timeout_s)
        self._copier.stop()
        self._in_flight.clear()


# The completer of each group that a process group shares with wrappers.
completers: weakref.WeakKeyDictionary[Group, Completer] = weakref.WeakKeyDictionary()


def wait_for_turn(group: Group) -> None:
    """The wrapper calls this before an operation of its own on the group."""
    if (completer := completers.get(group)) is not None:
        completer.wait_for_turn()
