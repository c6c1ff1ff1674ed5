"""Closes open resources at exit, in the same order on all ranks."""

import atexit
import os
import sys
import weakref
from typing import TypeVar

from . import _core

Self = TypeVar("Self", bound="Resource")

_open: "weakref.WeakKeyDictionary[Resource, None]" = weakref.WeakKeyDictionary()


class Resource:
    """Owns a handle. It is closed by `close`, by the end of a `with` block, or else when it is collected."""

    def __init__(self, handle: "_core.Handle") -> None:
        self._handle = handle
        self._closed = False
        self._inherited = False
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
        if not getattr(self, "_closed", True) and not self._inherited:
            self.close()


def still_open(kind: type[Self]) -> list[Self]:
    """Other threads, such as a communication hook's, may open resources meanwhile, so this takes an atomic copy."""
    return [resource for reference in _open.keyrefs() if isinstance(resource := reference(), kind)]


def abort_all_if_uncaught() -> None:
    """Tells the other ranks if an exception is ending this process."""
    if not hasattr(sys, "ps1") and (uncaught := getattr(sys, "last_value", None)) is not None:
        for resource in still_open(Resource)[::-1]:
            resource._abort_with(uncaught)


@atexit.register
def _close_all() -> None:
    abort_all_if_uncaught()
    for resource in still_open(Resource)[::-1]:
        resource.close()
    _core.stop_callbacks()


def _forget_inherited() -> None:
    """A forked child must not close the resources that it inherits, because its parent still uses them."""
    for resource in list(_open):
        resource._inherited = True
    _open.clear()


os.register_at_fork(after_in_child=_forget_inherited)
