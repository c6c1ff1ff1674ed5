import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import _core, _lifetime
from ._arrays import Array, DType, ReduceOp, Tensor, Tensors, capsules_of, enum_value, size_bytes
from ._errors import Error, GroupError


class Divergence(NamedTuple):
    tensor: int
    """The position in the list of the first tensor that differs."""
    ranks: list[int]
    """The ranks that disagree with the most common value of that tensor, or all ranks if there is a tie."""


class Work(_lifetime.Resource):
    """An asynchronous operation. It keeps its tensors alive, so dropping it without a wait blocks until it ends."""

    def __init__(self, handle: "_core.Handle", capsules: Sequence[object], stream: int | None, wait: bool) -> None:
        super().__init__(handle)
        self._capsules = capsules
        self._stream = stream
        self._awaited = False
        if wait:
            self.wait()

    def wait(self, stream: int | None = None) -> None:
        """Makes the result safe to use: on the host, or on `stream`, which by default is the operation's."""
        _core.work_wait(self._handle, self._stream if stream is None else stream)
        self._awaited = True

    def synchronize(self) -> None:
        """Blocks the host until the operation has finished."""
        _core.work_synchronize(self._handle)
        self._awaited = True

    def done(self) -> bool:
        return _core.work_done(self._handle)

    def close(self) -> None:
        if not self._awaited:
            with contextlib.suppress(Error):  # the group's next call raises it again
                self.synchronize()
        super().close()


class Group(_lifetime.Resource):
    """A process group, made by `init` or another factory.

    An operation takes one tensor or a list. It calls `Work.wait` before it returns, unless `wait` is false.
    """

    def __init__(self, handle: "_core.Handle") -> None:
        super().__init__(handle)
        self.rank, self.size, self.device, self.backend = _core.group_info(handle)

    def allreduce(
        self,
        tensors: Tensors,
        op: ReduceOp = "sum",
        *,
        scale: float = 1,
        deterministic: bool = False,
        stream: int | None = None,
        wait: bool = True,
    ) -> Work:
        """Reduces in place. The result is bitwise identical on all ranks."""
        capsules = capsules_of(tensors, stream)
        handle = _core.allreduce(self._handle, capsules, enum_value(op, ReduceOp), scale, deterministic, stream)
        return Work(handle, capsules, stream, wait)

    def reduce_scatter(
        self,
        inputs: Tensors,
        outputs: Tensors,
        op: ReduceOp = "sum",
        *,
        scale: float = 1,
        deterministic: bool = False,
        stream: int | None = None,
        wait: bool = True,
    ) -> Work:
        """Each input has `size` blocks as long as its output, and rank r receives block r, reduced over all ranks."""
        read, written = capsules_of(inputs, stream), capsules_of(outputs, stream)
        handle = _core.reduce_scatter(
            self._handle, read, written, enum_value(op, ReduceOp), scale, deterministic, stream
        )
        return Work(handle, read + written, stream, wait)

    def reduce(
        self,
        tensors: Tensors,
        root: int = 0,
        op: ReduceOp = "sum",
        *,
        scale: float = 1,
        deterministic: bool = False,
        stream: int | None = None,
        wait: bool = True,
    ) -> Work:
        """Reduces in place on `root`. The other ranks' tensors keep their contents."""
        capsules = capsules_of(tensors, stream)
        handle = _core.reduce(self._handle, capsules, root, enum_value(op, ReduceOp), scale, deterministic, stream)
        return Work(handle, capsules, stream, wait)

    def broadcast(self, tensors: Tensors, root: int = 0, *, stream: int | None = None, wait: bool = True) -> Work:
        """Broadcasts in place. The tensors may have any dtypes, and small ones are coalesced."""
        capsules = capsules_of(tensors, stream)
        return Work(_core.broadcast(self._handle, capsules, root, stream), capsules, stream, wait)

    def allgather(self, inputs: Tensors, outputs: Tensors, *, stream: int | None = None, wait: bool = True) -> Work:
        """Each output has `size` blocks as long as its input, and block r receives rank r's input."""
        read, written = capsules_of(inputs, stream), capsules_of(outputs, stream)
        return Work(_core.allgather(self._handle, read, written, stream), read + written, stream, wait)

    def alltoall(self, inputs: Tensors, outputs: Tensors, *, stream: int | None = None, wait: bool = True) -> Work:
        """Block r of an input goes to rank r, and block r of its output comes from there."""
        read, written = capsules_of(inputs, stream), capsules_of(outputs, stream)
        return Work(_core.alltoall(self._handle, read, written, stream), read + written, stream, wait)

    def allgatherv(
        self, input: Tensor, outputs: Sequence[Tensor], *, stream: int | None = None, wait: bool = True
    ) -> Work:
        """`outputs[r]` receives rank r's input. Sizes may differ from rank to rank."""
        read, written = capsules_of([input], stream), capsules_of(outputs, stream)
        return Work(_core.allgatherv(self._handle, read, written, stream), read + written, stream, wait)

    def alltoallv(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, stream: int | None = None, wait: bool = True
    ) -> Work:
        """`inputs[r]` goes to rank r, and `outputs[r]` comes from there. Sizes may differ from pair to pair."""
        read, written = capsules_of(inputs, stream), capsules_of(outputs, stream)
        return Work(_core.alltoallv(self._handle, read, written, stream), read + written, stream, wait)

    def gather(
        self,
        input: Tensor,
        outputs: Sequence[Tensor] | None = None,
        root: int = 0,
        *,
        stream: int | None = None,
        wait: bool = True,
    ) -> Work:
        """`outputs[r]` on `root` receives rank r's input. The other ranks need no outputs, and sizes may differ."""
        read, written = capsules_of([input], stream), capsules_of([] if outputs is None else outputs, stream)
        return Work(_core.gather(self._handle, read, written, root, stream), read + written, stream, wait)

    def scatter(
        self,
        inputs: Sequence[Tensor] | None,
        output: Tensor,
        root: int = 0,
        *,
        stream: int | None = None,
        wait: bool = True,
    ) -> Work:
        """Rank r receives `inputs[r]` of `root`. The other ranks need no inputs, and sizes may differ."""
        read, written = capsules_of([] if inputs is None else inputs, stream), capsules_of([output], stream)
        return Work(_core.scatter(self._handle, read, written, root, stream), read + written, stream, wait)

    def send(self, tensors: Tensors, peer: int, *, stream: int | None = None, wait: bool = True) -> Work:
        capsules = capsules_of(tensors, stream)
        return Work(_core.send(self._handle, capsules, peer, stream), capsules, stream, wait)

    def recv(self, tensors: Tensors, peer: int, *, stream: int | None = None, wait: bool = True) -> Work:
        capsules = capsules_of(tensors, stream)
        return Work(_core.recv(self._handle, capsules, peer, stream), capsules, stream, wait)

    def send_recv(
        self,
        sends: Sequence[tuple[Tensor, int]],
        recvs: Sequence[tuple[Tensor, int]],
        *,
        stream: int | None = None,
        wait: bool = True,
    ) -> Work:
        """Starts all these together, like `batch_isend_irecv`. Each is a tensor and a peer."""
        read, written = (capsules_of([tensor for tensor, _ in pairs], stream) for pairs in (sends, recvs))
        to, sources = ([peer for _, peer in pairs] for pairs in (sends, recvs))
        return Work(_core.send_recv(self._handle, read, to, written, sources, stream), read + written, stream, wait)

    def barrier(self, *, stream: int | None = None, timeout: float | None = None) -> None:
        """`timeout`, in seconds, replaces the group's timeout for this barrier if it is longer."""
        with contextlib.nullcontext() if timeout is None else self.extended_timeout(timeout):
            _core.barrier(self._handle, stream)

    @contextlib.contextmanager
    def extended_timeout(self, seconds: float) -> Iterator[None]:
        """Within the block, and for at most `seconds`, no wait times out on any rank of this process's open groups.

        Only the straggler needs to enter the block, such as the rank that writes a checkpoint. All open groups are
        covered because that rank delays them all, including the one that the PyTorch wrapper makes for itself.
        """
        limit_ms = round(min(seconds, 1e9) * 1e3)
        with contextlib.ExitStack() as extensions:
            extensions.callback(_core.close, _core.extend_timeout(self._handle, limit_ms))
            for other in _lifetime.still_open(Group):
                if other is not self:
                    with contextlib.suppress(Error):  # a group that has failed raises in its own next call
                        extensions.callback(_core.close, _core.extend_timeout(other._handle, limit_ms))
            yield

    def compare_replicas(self, tensors: Tensors, *, stream: int | None = None) -> Divergence | None:
        """A blocking collective. Returns None if the tensors are bitwise identical on all ranks."""
        found = _core.compare_replicas(self._handle, capsules_of(tensors, stream), stream)
        return None if found is None else Divergence(*found)

    def split(self, color: int, key: int = 0) -> "Group | None":
        """Ranks with the same `color` form a new group, ordered by `key`. A negative `color` returns None."""
        handle = _core.split(self._handle, color, key)
        return None if handle is None else Group(handle)

    def allocate(self, shape: Sequence[int], dtype: DType = "f32") -> Array:
        """Collective. Returns zeros in the kind of memory that the backend reduces fastest."""
        return Array(_core.allocate(self._handle, size_bytes(shape, dtype)), shape, dtype)

    def abort(self, reason: str) -> None:
        """Fails the group, and so ends every wait on it, on all ranks."""
        _core.abort(self._handle, reason)

    def check(self) -> None:
        """Raises `GroupError` if the group has failed."""
        _core.check(self._handle)

    def write_flight_record(self, folder: str | os.PathLike[str]) -> str:
        """Writes this rank's last operations to a file in `folder`, and returns its path."""
        return _core.write_flight_record(self._handle, os.fspath(folder))

    def close(self) -> None:
        try:
            self.check()
        except GroupError:
            pass
        except Error:
            return  # It is closed already, or it belongs to the parent of this forked child.
        super().close()

    def _abort_with(self, error: BaseException) -> None:
        with contextlib.suppress(Error):
            self.abort(f"{type(error).__name__}: {error}")
