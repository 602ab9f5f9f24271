"""A profile on a schedule, as arrays, and what a split of it costs.

A *split* is an integer array: for each cell, group and kind of recompute, the number of layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from hyperhooks.plan.pipeline.profile import KINDS, Cost, Profile
from hyperhooks.plan.pipeline.simulator import Simulator

MEMORY_DIGITS = 6  # of a megabyte. Rounding there keeps a sum's last bit from deciding whether a plan fits.
SLACK = 0.4 * 10**-MEMORY_DIGITS  # an excess that this rounding takes away


class Problem:
    def __init__(
        self, profile: Profile, simulator: Simulator, limit: float, constant_memory: float = 0
    ) -> None:
        self.profile, self.simulator, self.limit = profile, simulator, limit
        self.schedule = schedule = simulator.schedule
        self.stage_cells = [schedule.cells_of(stage) for stage in range(schedule.stages)]

        body = profile.body
        self.group_ends = list(accumulate(group.count for group in body))
        self.forward = np.array([group.forward for group in body])
        self.resident = np.array([group.resident for group in body])
        self.kinds = [[index for index, kind in enumerate(KINDS) if kind in group.kinds] for group in body]
        costs = np.array([[group.kinds.get(kind, Cost(0, 0)) for kind in KINDS] for group in body], float)
        self.backward, self.activation = costs[..., 0], costs[..., 1]
        work = sum(g.count * (g.forward + min(g.kinds.values()).backward) for g in body)
        self.layer_time = work / profile.layers or 1.0
        """Forward and backward through an average layer: the scale of what one move can change."""

        self.fixed_times = np.zeros((schedule.cells, 2))
        self.fixed_memory = np.full(schedule.stages, float(constant_memory))
        for cell, groups in ((0, profile.heads), (schedule.cells - 1, profile.tails)):
            for group in groups:
                self.fixed_times[cell] += group.forward, group.kinds["none"].backward
                self.fixed_memory[schedule.stage_of(cell)] += group.resident

    def empty_split(self) -> np.ndarray:
        return np.zeros((self.schedule.cells, *self.backward.shape), dtype=int)

    def leanest_kinds(self) -> list[list[int]]:
        return [
            [min(kinds, key=self.activation[group].__getitem__)] for group, kinds in enumerate(self.kinds)
        ]

    def even_sizes(self) -> list[int]:
        """As many layers in every cell, with the spare ones in the first cells."""
        size, spare = divmod(self.profile.layers, self.schedule.cells)
        return [size + (cell < spare) for cell in range(self.schedule.cells)]

    def simple_bound(self) -> float:
        """No step is shorter than the stages' average load, or than the head or the tail alone."""
        quickest = [min(cost.backward for cost in group.kinds.values()) for group in self.profile.body]
        body = ((self.forward + quickest) * [group.count for group in self.profile.body]).sum()
        average = (body + self.fixed_times.sum()) / self.schedule.stages
        return float(self.schedule.micro_batches * max(average, self.fixed_times.sum(axis=1).max()))

    def durations(self, split: np.ndarray) -> np.ndarray:
        forward = (split.sum(axis=2) * self.forward).sum(axis=1)
        backward = (split * self.backward).sum(axis=(1, 2))
        return (self.fixed_times + np.column_stack([forward, backward])).ravel()

    def step_time(self, split: np.ndarray) -> float:
        return self.simulator.step_time(self.durations(split))

    def activations(self, split: np.ndarray) -> np.ndarray:
        """For each cell, the MB that one micro-batch holds between its forward and backward pass."""
        return (split * self.activation).sum(axis=(1, 2))

    def resting_memory(self, split: np.ndarray) -> np.ndarray:
        resident = (split.sum(axis=2) * self.resident).sum(axis=1)
        return self.fixed_memory + [resident[cells].sum() for cells in self.stage_cells]

    def peak_memory(self, split: np.ndarray) -> list[float]:
        activations = self.activations(split)
        moments = zip(self.simulator.in_flight, self.stage_cells, strict=True)
        peaks = self.resting_memory(split) + [(held @ activations[cells]).max() for held, cells in moments]
        return [round(peak, MEMORY_DIGITS) for peak in peaks.tolist()]

    def fits(self, split: np.ndarray) -> bool:
        return max(self.peak_memory(split)) <= self.limit


def cuts_of(sizes: Sequence[int]) -> list[int]:
    """The first layer of each cell, and then the number of layers."""
    return [0, *accumulate(sizes)]


def sizes_of(split: np.ndarray) -> list[int]:
    return split.sum(axis=(1, 2)).tolist()
