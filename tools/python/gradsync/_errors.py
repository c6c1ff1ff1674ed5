from collections.abc import Sequence


class Error(RuntimeError):
    """The base of all that gradsync raises."""


class UsageError(Error):
    """The call was refused and nothing has changed."""


class FileError(Error):
    """A file or folder could not be written."""


class GroupError(Error):
    """The group has failed for good, along with its Reducers. `culprits` are the ranks to blame, if they are known."""

    def __init__(self, message: str, culprits: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.culprits = list(culprits)


class GroupTimeoutError(GroupError):
    """A `GroupError` because a wait reached the group's timeout."""
