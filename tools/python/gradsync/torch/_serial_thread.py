"""A thread that runs jobs one after another."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

_Job = tuple[Callable[[], object], "Future[object]"]


class SerialThread:
    """Starts with its first job. Python would wait for an executor's thread before a failing rank could tell the others
    at exit, so this one is a daemon, which its owner stops."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._starting = threading.Lock()

    def submit(self, job: Callable[[], object]) -> "Future[object]":
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._jobs.put((job, future := Future[object]()))
        return future

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Waits for the jobs that have been submitted."""
        if self._thread.is_alive() and not self.is_current():
            self._jobs.put(None)
            self._thread.join()

    def _run(self) -> None:
        while (entry := self._jobs.get()) is not None:
            try:
                entry[1].set_result(entry[0]())
            except BaseException as error:
                entry[1].set_exception(error)
            # The job's tensors must not stay alive while the thread is idle.
            del entry
