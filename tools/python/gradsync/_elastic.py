"""A training loop that goes on after it has lost a rank."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Literal

from . import _core, _lifetime
from ._arrays import Tensors, capsules_of, enum_value
from ._errors import GroupError, UsageError
from ._group import Group
from ._reducer import Reducer
from ._start import Device, GroupOptions, Store, core_init_options

Recovery = Literal["replace", "shrink"]


@dataclasses.dataclass(frozen=True)
class Turn:
    """The step that this rank is to play, inside `with turn:`. After a `GroupError` there, it comes again."""

    step: int
    rank: int
    size: int
    batch: int
    """This rank's batch, if each takes one in a step. Over the steps that count, each number occurs exactly once."""
    epoch: int
    """Changes whenever the job's group does."""
    _job: "ElasticJob" = dataclasses.field(repr=False, compare=False)

    def __enter__(self) -> "Turn":
        self._job._enter_turn()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return self._job._exit_turn(error)


class ElasticJob(_lifetime.Resource):
    """Make Reducers on `group`, register them and the state with `keep`, and loop over `steps`.

    A step has two parts. The first computes and reduces the gradients, and may be repeated, so it must not change the
    state. The second comes after `commit`, updates the state, and must issue no collective.

    `device`, `options`, `rank`, `size` and `store` are as for `init`, but the store also needs a method
    `set_if_absent(key, value)` that returns the value which the key then has. The rest is as in C++, in seconds.
    """

    def __init__(
        self,
        device: Device = None,
        options: GroupOptions | None = None,
        *,
        recovery: Recovery = "replace",
        min_size: int = 1,
        replacement_timeout: float = 600,
        first_step: int = 0,
        first_batch: int | None = None,
        rank: int | None = None,
        size: int | None = None,
        store: Store | str | os.PathLike[str] | None = None,
    ) -> None:
        fields = SimpleNamespace(
            init=core_init_options(device, options, rank, size, store),
            recovery=enum_value(recovery, Recovery),
            min_size=min_size,
            replacement_timeout_ms=round(min(replacement_timeout, 1e9) * 1e3),
            first_step=first_step,
            first_batch=first_batch,
        )
        super().__init__(_core.elastic_job(fields))
        self._group: Group | None = None
        self._kept: list[object] = []
        self._reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()
        self._phase: Literal["given", "computing", "updating", "ended"] = "ended"
        self._epoch = 0
        # The progress after the present step, until that is lost or the next begins.
        self._after_step: tuple[int, int] | None = None

    @property
    def group(self) -> Group:
        """The group of the present step, which is closed when the job leaves it. At first it is a group of one."""
        if self._group is None:
            self._group = Group(_core.elastic_group(self._handle))
        return self._group

    @property
    def reports(self) -> bool:
        """After the last step this is true in exactly one process, which may then save or print the result."""
        return _core.elastic_reports(self._handle)

    @property
    def progress(self) -> tuple[int, int] | None:
        """The `first_step` and `first_batch` to save with a checkpoint, after `with turn:` or after an error.

        It is None if this process has no state worth saving: it has never been a rank, or its update was interrupted.
        """
        if self._phase == "updating":
            raise UsageError("progress: the update is not over; save the checkpoint after the `with turn:` block")
        if self._phase == "ended" and self._after_step is not None:
            return self._after_step
        return _core.elastic_progress(self._handle)

    def keep(self, state: Reducer | Tensors) -> None:
        """Registers a Reducer, or tensors that the update changes in place and that are the same on all ranks."""
        if isinstance(state, Reducer):
            _core.elastic_keep_reducer(self._handle, state._handle)
            self._reducers.add(state)
        else:
            _core.elastic_keep(self._handle, capsules := capsules_of(state, None))
            self._kept += capsules

    def keep_bytes(self, save: Callable[[], bytes], load: Callable[[bytes], object], signature: str = "") -> None:
        """Registers any other state. `load` gets what `save` has returned on another rank, when this one needs it.

        `signature` describes what must be the same in all processes, and the job rejects one in which it differs.
        """

        def checked_save() -> bytes:
            if not isinstance(saved := save(), bytes):
                raise TypeError(f"`save` has returned a {type(saved).__name__}, and not bytes")
            return saved

        _core.elastic_keep_callbacks(self._handle, checked_save, load, signature)

    def keep_forward_state(self, state: Tensors) -> None:
        """Registers tensors that the first part of a step changes. They are put back before a step is repeated."""
        _core.elastic_keep_forward_state(self._handle, capsules := capsules_of(state, None))
        self._kept += capsules

    def steps(self, end: int) -> Iterator[Turn]:
        """Yields the steps before `end`. Raises `GroupError` if the job has stopped, or has evicted this rank."""
        while (turn := self._next(end)) is not None:
            self._phase = "given"
            yield turn
            if self._phase != "ended":
                raise UsageError("the whole step must be inside `with turn:`, or the job could not repeat it")

    def commit(self) -> None:
        """Ends the first part of the step. Without a call, the end of `with turn:` does."""
        if self._phase != "updating":
            _core.elastic_commit(self._handle)
            self._phase = "updating"

    def end_early(self) -> None:
        """Makes the present step the last, in place of `break`. All ranks must call it in that step."""
        _core.elastic_end_early(self._handle)

    def _next(self, end: int) -> Turn | None:
        self._after_step = None
        if (found := _core.elastic_next(self._handle, end)) is None:
            return None
        turn = Turn(*found, self)
        self._after_step = turn.step + 1, turn.batch - turn.rank + turn.size
        if turn.epoch != self._epoch:
            self._epoch = turn.epoch
            self._leave_group()
            for reducer in self._reducers:
                reducer._group = self.group
        return turn

    def _leave_group(self) -> None:
        if self._group is not None:
            self._group.close()
        self._group = None

    def _enter_turn(self) -> None:
        if self._phase != "given":
            raise UsageError("a turn can be entered only once")
        self._phase = "computing"

    def _exit_turn(self, error: BaseException | None) -> bool:
        try:
            if error is None:
                self.commit()
        except GroupError as lost:
            error = lost
        self._phase = "ended"
        if error is not None:
            self._after_step = None
        if isinstance(error, GroupError):
            self._retry()
        elif error is not None:
            self._abort_with(error)
        return isinstance(error, GroupError)

    def _retry(self) -> None:
        _core.elastic_retry(self._handle)
        self._leave_group()

    def _abort_with(self, error: BaseException) -> None:
        _core.elastic_leave(self._handle, f"it raised {type(error).__name__}: {error}")
