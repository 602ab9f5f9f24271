"""The longest paths met so far. Each bounds the step time of every split, at the cost of a dot product."""

from __future__ import annotations

import numpy as np

from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.problem import Problem


class Paths:
    def __init__(self, problem: Problem, budget: Budget, capacity: int) -> None:
        self._simulator, self._budget = problem.simulator, budget
        self._columns = np.array(
            [[2 * c + half for c in cells for half in (0, 1)] for cells in problem.stage_cells]
        )
        self._rows = np.zeros((capacity, 2 * problem.schedule.cells + 1))
        self._last_needed = np.zeros(capacity, dtype=int)
        self._simulations = 0
        self.by_stage = np.zeros((*self._columns.shape, capacity))
        """How often each path meets each of a stage's durations."""

    @property
    def rows(self) -> np.ndarray:
        """The paths as `Simulator.longest_path` gives them."""
        return self._rows[self._last_needed > 0]

    def lengths(self, durations: np.ndarray) -> np.ndarray:
        return np.einsum("pd,d->p", self._rows[:, :-1], durations) + self._rows[:, -1]

    def in_model_order(self, stage_durations: list[np.ndarray]) -> np.ndarray:
        durations = np.empty(self._columns.size)
        durations[self._columns] = stage_durations
        return durations

    def simulate(self, durations: np.ndarray) -> float:
        """The true step time. Its path is kept, if need be in place of the one that has been idle longest."""
        step_time, path = self._simulator.longest_path(durations)
        lengths = self.lengths(durations)
        self._simulations += 1
        self._last_needed[lengths.argmax()] = self._simulations
        if lengths.max() < step_time * (1 - 1e-12):
            slot = self._last_needed.argmin()
            self._rows[slot], self._last_needed[slot] = path, self._simulations
            self.by_stage[..., slot] = path[self._columns]
        self._budget.spend(50 + 0.15 * len(self._simulator.blocks) + 0.001 * self._rows.size)
        return step_time

    def mark_needed(self, slot: int) -> None:
        self._last_needed[slot] = self._simulations
