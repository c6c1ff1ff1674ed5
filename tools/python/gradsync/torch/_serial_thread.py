"""A thread that runs jobs one after another."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Job = Future[Any]


def run_job(call: Callable[[], object], job: Job) -> None:
    try:
        job.set_result(call())
    except BaseException as error:
        job.set_exception(error)


class SerialThread:
    """Starts with its first job. Python would wait for an executor's thread before a failing rank could tell the others
    at exit, so this one is a daemon, which its owner stops."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Job] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._starting = threading.Lock()

    def submit(self, call: Callable[[], object]) -> Job:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        self._jobs.put((call, job := Job()))
        return job

    def stop(self) -> None:
        """Waits for the jobs that have been submitted."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._jobs.put(None)
            self._thread.join()

    def _run(self) -> None:
        while (entry := self._jobs.get()) is not None:
            run_job(*entry)
            # The job's tensors must not stay alive while the thread is idle.
            del entry
