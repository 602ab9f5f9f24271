"""After a NaN that the run survives, tapes the calls inside the model, so that the next one is exact."""

from __future__ import annotations

_FIRST_STEPS, _GROWTH = 1000, 4
_OVERFLOW_STEPS, _MOST_OVERFLOWS = 100, 3


class FollowUp:
    def __init__(self) -> None:
        self._last_step = -1
        self._steps = _FIRST_STEPS
        self._overflows_left = _MOST_OVERFLOWS

    def covers(self, step: int) -> bool:
        return step <= self._last_step

    def start(self, step: int) -> int:
        """How many steps it will last."""
        if not self.covers(step):
            self._steps *= _GROWTH if self._last_step >= 0 else 1  # the last one ended too soon
        self._last_step = step + self._steps
        return self._steps

    def after_overflow(self, step: int) -> bool:
        """Healthy float16 runs overflow now and then, so only the first few get a short look."""
        self._overflows_left -= 1
        if self._overflows_left > 0:
            self._last_step = max(self._last_step, step + _OVERFLOW_STEPS)
        return self._overflows_left >= 0

    def stop(self) -> None:
        self._last_step = -1
