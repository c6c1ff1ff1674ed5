"""Closes open resources at exit, in the same order on all ranks, and then finalises MPI if gradsync initialised it."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from typing import TypeVar

from . import _core
from ._errors import GroupError

Self = TypeVar("Self", bound="Resource")

_open: "weakref.WeakKeyDictionary[Resource, None]" = weakref.WeakKeyDictionary()
# The shortest timeout for the other ranks to start or to exit, since Python alone can take seconds to do either.
MIN_TIMEOUT_MS = 10_000

_failed = False
_start_failed = False
_longest_timeout_ms = 0


class Resource:
    """Owns a handle. It is closed by `close`, by the end of a `with` block, or else when it is collected."""

    def __init__(self, handle: "_core.Handle") -> None:
        self._handle = handle
        self._closed = False
        _open[self] = None

    def close(self) -> None:
        """Waits for pending operations. All ranks should close a group or a Reducer at the same point."""
        self._closed = True
        _core.close(self._handle)
        _open.pop(self, None)

    def _abort_with(self, error: BaseException) -> None:
        """Aborts the group, because the other ranks have not seen `error` and would go on waiting."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self in _open and not (isinstance(error, SystemExit) and not error.code):
            self._abort_with(error)
        self.close()

    def __del__(self) -> None:
        if not getattr(self, "_closed", True):
            self.close()


def still_open(kind: type[Self]) -> list[Self]:
    return [resource for resource in list(_open) if isinstance(resource, kind)]


@contextlib.contextmanager
def starting(timeout_ms: int) -> Iterator[None]:
    """Wraps a group's creation. Its timeout and whether it failed decide how long MPI_Finalize may wait at exit."""
    global _longest_timeout_ms, _start_failed
    _longest_timeout_ms = max(_longest_timeout_ms, timeout_ms)
    try:
        yield
    except GroupError:
        _start_failed = True
        raise
    _start_failed = False


def note_failure() -> None:
    global _failed
    _failed = True


@atexit.register
def _close_all() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    resources = list(_open)[::-1]
    if uncaught is not None:
        for resource in resources:
            resource._abort_with(uncaught)
    for resource in resources:
        resource.close()
    _core.stop_callbacks()
    if _core.build()[1]:
        warn_after_ms = min(max(_longest_timeout_ms // 3, 1000), 30_000)
        limit_ms = max(_longest_timeout_ms, MIN_TIMEOUT_MS) if _failed or _start_failed else None
        _core.mpi_finalize_at_exit(uncaught is None, warn_after_ms, limit_ms)


def _forget_inherited() -> None:
    """A forked child must not close the resources that it inherits, because its parent still uses them."""
    for resource in list(_open):
        resource._closed = True
    _open.clear()


os.register_at_fork(after_in_child=_forget_inherited)
