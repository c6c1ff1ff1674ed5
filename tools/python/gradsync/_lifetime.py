"""Closes what is still open when Python exits, in the same order on all ranks, and then ends MPI if we began it."""

import atexit
import os
import sys
import weakref
from types import TracebackType
from typing import TypeVar

from . import _core

Self = TypeVar("Self", bound="Resource")

_open: "weakref.WeakKeyDictionary[Resource, None]" = weakref.WeakKeyDictionary()
_pid = os.getpid()
_finalize_mpi = False
_failed = False
# How long to wait for the other ranks to exit, after a failure. Python alone can take seconds to end.
_patience_ms = 10_000


class Resource:
    """Owns a handle. It is closed by `close`, by the end of a `with` block, or else when it is collected."""

    def __init__(self, handle: "_core.Handle") -> None:
        self._handle = handle
        self._closed = False
        _open[self] = None

    def close(self) -> None:
        """Waits for what is in flight. All ranks should close a group or a Reducer at the same point."""
        self._closed = True
        _core.close(self._handle)
        _open.pop(self, None)

    def _leave_with(self, error: BaseException) -> None:
        """Tells the other ranks, which have not seen `error` and would go on waiting."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and self in _open and not (isinstance(error, SystemExit) and not error.code):
            self._leave_with(error)
        self.close()

    def __del__(self) -> None:
        if not getattr(self, "_closed", True):
            self.close()


def start_mpi() -> None:
    global _finalize_mpi
    if _core.mpi_start():
        _finalize_mpi = True


def note_timeout(timeout_ms: int) -> None:
    global _patience_ms
    _patience_ms = max(_patience_ms, timeout_ms)


def note_failure() -> None:
    global _failed
    _failed = True


@atexit.register
def _close_all() -> None:
    if os.getpid() != _pid:
        return
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    resources = list(_open)[::-1]
    if uncaught is not None:
        for resource in resources:
            resource._leave_with(uncaught)
    for resource in resources:
        resource.close()
    _core.stop_callbacks()
    # MPI_Finalize waits for all ranks with no deadline. Without it, the launcher ends them and reports a failure.
    if not _finalize_mpi or uncaught is not None:
        return
    _core.mpi_end(_patience_ms if _failed else None)
