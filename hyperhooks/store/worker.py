"""A thread for slow writes, so that they never delay the journals."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

PATIENCE = 120.0
"""Seconds that training waits for a disk on which nothing moves, before recording is given up."""
QUEUE_BYTES = 256 * 2**20


def stalled() -> TimeoutError:
    return TimeoutError(f"the disk has not answered for {PATIENCE:.0f} s")


class Worker:
    """Runs jobs in order. Its thread lives only while there are jobs, which must not raise."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def submit(self, job: Callable[[], None], size: int) -> None:
        """Queue `job`, which holds `size` bytes, as soon as there is room."""
        with self._changed:
            self._wait_until(lambda: not self._jobs or self._bytes + size <= QUEUE_BYTES)
            self._jobs.append((job, size))
            self._bytes += size
            if len(self._jobs) > 1:
                return
        try:
            threading.Thread(target=self._work, name="hyperhooks-files", daemon=True).start()
        except RuntimeError:  # no thread can start at interpreter exit
            self._work()

    def drain(self) -> None:
        with self._changed:
            self._wait_until(lambda: not self._jobs)

    def _wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if not self._changed.wait(PATIENCE):
                raise stalled()

    def _work(self) -> None:
        while True:
            self._jobs[0][0]()
            with self._changed:
                self._bytes -= self._jobs.popleft()[1]
                self._changed.notify_all()
                if not self._jobs:
                    return
