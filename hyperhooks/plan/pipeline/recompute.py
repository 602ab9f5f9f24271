"""Which layers to recompute once a stage's layers are given: its ways to fit that waste no time."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.problem import MEMORY_DIGITS, SLACK, Problem

MAX_POINTS = 768  # on one frontier
MAX_TRIALS = 384  # combinations of a stage's chunks that are tried
MAX_CHOICES = 24  # and that are kept


@dataclass(eq=False)
class Frontier:
    """A run of layers, and its mixes of recompute that none beats in both memory and time, leanest first."""

    activation: np.ndarray
    backward: np.ndarray
    forward: float = 0.0
    resident: float = 0.0
    # Each point is a point of `shorter` and one more layer of `group`, under a kind of recompute.
    shorter: Frontier | None = None
    group: int = 0
    steps: Sequence[Sequence[int]] | np.ndarray = ()
    longer: dict[int, Frontier] = field(default_factory=dict)

    def count_layers(self, point: int, counts: np.ndarray) -> None:
        frontier = self
        while frontier.shorter is not None:
            point, kind = frontier.steps[point]
            counts[frontier.group, kind] += 1
            frontier = frontier.shorter


@dataclass(eq=False)
class Menu:
    """The choices of one stage, with the least total time first."""

    frontiers: tuple[Frontier, ...]
    points: np.ndarray
    """For each choice and chunk, the point on the chunk's frontier."""
    durations: np.ndarray
    """For each choice, the chunks' forward and backward times."""
    least: np.ndarray
    """Durations that no choice goes below."""
    excess: float
    """By how many MB even the leanest choice is over the limit. It is then the only one."""


class Menus:
    def __init__(self, problem: Problem, budget: Budget) -> None:
        self._problem, self._budget = problem, budget
        self._empty = Frontier(np.zeros(1), np.zeros(1))
        self._frontiers: dict[tuple[int, int], Frontier] = {}
        self._menus: dict[tuple[int, tuple[Frontier, ...]], Menu] = {}
        # Good choices recompute about as much in every chunk, so the trials scatter around that line.
        random, chunks = np.random.RandomState(0), problem.schedule.interleave
        level, spread = random.rand(2, MAX_TRIALS, 1)
        self._trials = np.clip(level + spread * random.uniform(-1, 1, (MAX_TRIALS, chunks)), 0, 1)
        self._tastes = random.rand(chunks, MAX_CHOICES // 2) ** 2

    def frontier(self, start: int, end: int) -> Frontier:
        """Of the layers from `start` up to `end`. Runs of equal layers share one object."""
        found = self._frontiers.get((start, end))
        if found is None:
            found = self._empty
            for layer in range(start, end):
                group = bisect_right(self._problem.group_ends, layer)
                found = found.longer.get(group) or self._extend(found, group)
            self._frontiers[start, end] = found
            self._budget.spend(0.3 * (end - start))
        return found

    def menu(self, stage: int, frontiers: tuple[Frontier, ...]) -> Menu:
        found = self._menus.get((stage, frontiers))
        if found is None:
            found = self._menus[stage, frontiers] = self._compose(stage, frontiers)
        return found

    def menus(self, cuts: Sequence[int]) -> list[Menu]:
        return [
            self.menu(stage, tuple(self.frontier(cuts[cell], cuts[cell + 1]) for cell in cells))
            for stage, cells in enumerate(self._problem.stage_cells)
        ]

    def split(self, menus: Sequence[Menu], choices: Sequence[int]) -> np.ndarray:
        split = self._problem.empty_split()
        for cells, menu, choice in zip(self._problem.stage_cells, menus, choices, strict=True):
            for cell, frontier, point in zip(cells, menu.frontiers, menu.points[choice], strict=True):
                frontier.count_layers(point, split[cell])
        return split

    def fitted(self, cuts: Sequence[int]) -> np.ndarray:
        """The split at `cuts` with the least recompute that fits, or with the leanest if none does."""
        menus = self.menus(cuts)
        return self.split(menus, [0] * len(menus))

    def _extend(self, shorter: Frontier, group: int) -> Frontier:
        problem, kinds = self._problem, np.array(self._problem.kinds[group])
        activation = (shorter.activation[:, None] + problem.activation[group, kinds]).ravel()
        backward = (shorter.backward[:, None] + problem.backward[group, kinds]).ravel()
        order = np.lexsort((backward, activation.round(MEMORY_DIGITS + 2)))
        fastest_before = np.minimum.accumulate(np.concatenate([[np.inf], backward[order][:-1]]))
        kept = order[backward[order] < fastest_before * (1 - 1e-12)]
        if len(kept) > MAX_POINTS:
            kept = kept[np.linspace(0, len(kept) - 1, MAX_POINTS).round().astype(int)]
        self._budget.spend(40 + 0.1 * len(order))
        longer = shorter.longer[group] = Frontier(
            activation[kept],
            backward[kept],
            forward=shorter.forward + problem.forward[group],
            resident=shorter.resident + problem.resident[group],
            shorter=shorter,
            group=group,
            steps=np.column_stack([kept // len(kinds), kinds[kept % len(kinds)]]),
        )
        return longer

    def _compose(self, stage: int, frontiers: tuple[Frontier, ...]) -> Menu:
        problem, held = self._problem, self._problem.simulator.in_flight[stage]
        room = problem.limit + SLACK - problem.fixed_memory[stage] - sum(f.resident for f in frontiers)
        excess = float((held @ [frontier.activation[0] for frontier in frontiers]).max() - room)
        if excess > 0:
            points: np.ndarray = np.zeros((1, len(frontiers)), dtype=int)
        elif (held @ [frontier.activation[-1] for frontier in frontiers]).max() <= room:
            points = np.array([[len(frontier.activation) - 1 for frontier in frontiers]])
        else:
            points = self._most_useful(frontiers, self._tight_points(frontiers, held, room))
        times = np.empty((len(points), len(frontiers), 2))
        times[..., 0] = [frontier.forward for frontier in frontiers]
        times[..., 1] = _backward_times(frontiers, points)
        durations = (times + problem.fixed_times[problem.stage_cells[stage]]).reshape(len(points), -1)
        self._budget.spend(50)
        return Menu(frontiers, points, durations, durations.min(axis=0), max(excess, 0.0))

    def _tight_points(self, frontiers: Sequence[Frontier], held: np.ndarray, room: float) -> np.ndarray:
        """Combinations that fit, and in which no chunk could recompute less."""
        sizes = [len(frontier.activation) for frontier in frontiers]
        chunks = sorted(range(len(sizes)), key=lambda chunk: -sizes[chunk])
        sizes[chunks[0]] = 1  # its point follows from the others'
        if math.prod(sizes) <= MAX_TRIALS:
            points: np.ndarray = np.indices(sizes).reshape(len(sizes), -1)
        else:
            points = (self._trials * (np.array(sizes) - 1)).round().astype(int).T
        free = room - held @ np.array([f.activation[at] for f, at in zip(frontiers, points, strict=True)])
        for chunk in chunks + chunks[:-1]:
            activation, copies = frontiers[chunk].activation, held[:, chunk, None]
            free += copies * activation[points[chunk]]
            allowed = (free / np.maximum(copies, 1e-9)).min(axis=0)
            points[chunk] = np.maximum(activation.searchsorted(allowed, side="right") - 1, 0)
            free -= copies * activation[points[chunk]]
        self._budget.spend(40 + len(chunks) * (35 + 0.012 * free.size + 0.08 * points.shape[1]))
        points = points[:, np.lexsort(points)].T
        return points[np.concatenate([[True], (points[1:] != points[:-1]).any(axis=1)])]

    def _most_useful(self, frontiers: Sequence[Frontier], points: np.ndarray) -> np.ndarray:
        """The quickest in total, and the quickest when some chunks count for more than others."""
        backward = _backward_times(frontiers, points)
        order = np.argsort(backward.sum(axis=1), kind="stable")
        if len(order) > MAX_CHOICES:
            favourites = (backward[order] @ self._tastes).argmin(axis=0).tolist()
            ranks = list(dict.fromkeys([*favourites, *range(MAX_CHOICES)]))[:MAX_CHOICES]
            order = order[sorted(ranks)]
        return points[order]


def _backward_times(frontiers: Sequence[Frontier], points: np.ndarray) -> np.ndarray:
    return np.array([frontier.backward[at] for frontier, at in zip(frontiers, points.T, strict=True)]).T
