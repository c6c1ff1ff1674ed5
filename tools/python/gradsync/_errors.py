from collections.abc import Sequence


class Error(RuntimeError):
    """The base class of gradsync's exceptions."""


class UsageError(Error):
    """The call was rejected and nothing has changed."""


class FileError(Error):
    """A file or folder could not be written."""


class GroupError(Error):
    """The group and its Reducers have failed permanently. `culprits` are the ranks at fault, if they are known."""

    def __init__(self, message: str, culprits: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.culprits = list(culprits)


class GroupTimeoutError(GroupError):
    """The group has failed because a wait reached its timeout."""
