"""Ends a search by the work done, which is the same on every run. The clock is only a backstop."""

from __future__ import annotations

import time


class Budget:
    """Work is counted in seconds of a nominal core, from estimates that no clock enters."""

    def __init__(self, work: float, seconds: float) -> None:
        self.work = work
        self.spent = 0.0
        self.deadline = time.monotonic() + seconds
        self.was_cut = False
        """Whether the clock stopped anything, so that another run may find another plan."""

    def spend(self, microseconds: float) -> None:
        self.spent += microseconds * 1e-6

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def in_time(self) -> bool:
        self.was_cut = self.was_cut or self.seconds_left() <= 0
        return self.seconds_left() > 0

    def remains(self) -> bool:
        return self.spent < self.work and self.in_time()
