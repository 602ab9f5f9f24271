"""Counts the steps that each task got, and tells a real drift from the luck of the draw."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

TOLERANCE = 0.05  # of a task's planned share
_FALSE_ALARM_ODDS = 1e-6  # at one look
_MOST_STICKINESS = 200
_STICKINESS_BEFORE_A_SWITCH = 4.0


class Tally:
    def __init__(self, planned: Mapping[str, float]) -> None:
        self.planned = planned
        self.steps = 0
        self.counts: dict[str, float] = dict.fromkeys(planned, 0.0)
        self._squares: dict[str, float] = defaultdict(float)
        self._products: dict[str, float] = defaultdict(float)  # of each step's share and the one before
        self._previous: Mapping[str, float] = {}

    def add(self, shares: Mapping[str, float]) -> None:
        """One step, shared among tasks. Its batches and samples count as one draw, since they may be."""
        self.steps += 1
        for name, share in shares.items():
            self.counts[name] = self.counts.get(name, 0.0) + share
            self._squares[name] += share * share
            self._products[name] += share * self._previous.get(name, 0.0)
        self._previous = shares

    def off_plan(self, slack: float = 0) -> list[str]:
        """The tasks that chance does not explain, the worst first. `slack` steps may have been miscounted."""
        if not self.steps:
            return []
        stickiness = {name: self._stickiness(name) for name in self.counts}
        usual = max(filter(None, stickiness.values()), default=_STICKINESS_BEFORE_A_SWITCH)
        # Minus the logarithm of Chernoff's bound on the chance of a share this far off.
        surprise = {
            name: self.steps / (stickiness[name] or usual) * self._divergence(name, slack)
            for name in self.counts
        }
        enough = math.log(2 * len(self.counts) / _FALSE_ALARM_ODDS)
        return sorted(
            (name for name in surprise if surprise[name] > enough), key=lambda name: -surprise[name]
        )

    def _divergence(self, name: str, slack: float) -> float:
        planned = self.planned.get(name, 0.0)
        gap = self.counts[name] / self.steps - planned
        distance = abs(gap) - (slack + 1) / self.steps  # one batch off is on plan
        if distance <= TOLERANCE * planned:
            return 0.0
        seen = planned + math.copysign(distance, gap)
        return _relative_entropy(seen, planned) + _relative_entropy(1 - seen, 1 - planned)

    def _stickiness(self, name: str) -> float | None:
        """How many steps are worth one independent draw, for a loop that stays with a task for a while."""
        mean = self.counts[name] / self.steps
        variance = self._squares[name] / self.steps - mean * mean
        if variance < 1e-12:
            return None
        correlation = (self._products[name] / self.steps - mean * mean) / variance
        return min(max((1 + correlation) / max(1 - correlation, 1e-9), 1.0), _MOST_STICKINESS)


def _relative_entropy(seen: float, planned: float) -> float:
    if seen <= 0:
        return 0.0
    return seen * math.log(seen / planned) if planned > 0 else math.inf
