"""Keeps a script that makes a new model or optimizer for every task from keeping the deep checks awake."""

from __future__ import annotations

_REASONS = frozenset({"model", "optimizer", "unfreeze"})
_ALWAYS_HEEDED, _TRIALS_HEEDED = 8, 64
_LEAST_STAY, _TRIAL_STAY, _LONG_STAY = 8, 16, 256
"""In backward passes, since a run may never update."""


class Rebuilds:
    def __init__(self) -> None:
        self._count = self._last_pass = self._longest_stay = 0
        self._passed_over: frozenset[str] = frozenset()

    def is_routine(self, reasons: frozenset[str], passes: int) -> bool:
        """Count a wake. True if it is only one of many in a row."""
        if not reasons & _REASONS:
            return False
        self._count += 1
        stay, self._last_pass = passes - self._last_pass, passes
        heeded = _TRIALS_HEEDED if stay >= _TRIAL_STAY else _ALWAYS_HEEDED
        one_of_many = stay < _LONG_STAY and self._count > heeded
        if one_of_many:
            self._longest_stay = max(self._longest_stay, stay)
        routine = one_of_many and reasons <= _REASONS and self._count.bit_count() > 1
        self._passed_over = self._passed_over | reasons if routine else frozenset()
        return routine

    def take_overdue(self, passes: int) -> frozenset[str]:
        """The reasons that were passed over, once the newest model has far outlasted those before it."""
        if not self._passed_over or passes - self._last_pass < max(_LEAST_STAY, 2 * self._longest_stay):
            return frozenset()
        overdue, self._passed_over = self._passed_over, frozenset()
        return overdue
