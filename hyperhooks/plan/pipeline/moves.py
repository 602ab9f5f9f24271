"""Random changes to where the layers are."""

from __future__ import annotations

import random

from hyperhooks.plan.pipeline.problem import Problem

Move = tuple[int, int]
"""One layer fewer in the first cell and one more in the second. The cells between slide along the model."""

AT_EDGES = 0.8


class Moves:
    def __init__(self, problem: Problem, source: random.Random) -> None:
        self._draw = source.random
        self._cells = problem.schedule.cells
        self._siblings = [problem.stage_cells[problem.schedule.stage_of(cell)] for cell in range(self._cells)]
        self._kinds = [self._anywhere] * 8 + [self._to_neighbour] * 2 + [self._several, self._two, self._run]
        if problem.schedule.interleave > 1:
            self._kinds += [self._within_stage] * 3 + [self._exchange]
        self._cuts: list[int] = []
        self._crests: list[int] = []
        self._troughs: list[int] = []

    def propose(self, cuts: list[int]) -> list[Move]:
        if cuts is not self._cuts:
            self._find_edges(cuts)
        return self._kinds[self.pick(len(self._kinds))]()

    def pick(self, count: int) -> int:
        return int(self._draw() * count)

    def _find_edges(self, cuts: list[int]) -> None:
        """Fast splits have long runs of equal cells, so most good moves start and end where a run does."""
        self._cuts, last = cuts, self._cells - 1
        self._crests, self._troughs = [0, last], [0, last]
        for cell in range(last):
            rise = cuts[cell + 2] - 2 * cuts[cell + 1] + cuts[cell]
            if rise:
                self._crests.append(cell + (rise > 0))
                self._troughs.append(cell + (rise < 0))

    def _cell(self, edges: list[int]) -> int:
        return edges[self.pick(len(edges))] if self._draw() < AT_EDGES else self.pick(self._cells)

    def _sibling(self, cell: int) -> int:
        return self._siblings[cell][self.pick(len(self._siblings[cell]))]

    def _anywhere(self) -> list[Move]:
        return [(self._cell(self._crests), self._cell(self._troughs))]

    def _to_neighbour(self) -> list[Move]:
        source = self._cell(self._crests)
        return [(source, (source + 2 * self.pick(2) - 1) % self._cells)]

    def _within_stage(self) -> list[Move]:
        if self.pick(2):
            source = self._cell(self._crests)
            return [(source, self._sibling(source))]
        target = self._cell(self._troughs)
        return [(self._sibling(target), target)]

    def _exchange(self) -> list[Move]:
        [(source, target)] = self._anywhere()
        return [(source, target), (self._sibling(target), self._sibling(source))]

    def _several(self) -> list[Move]:
        return self._anywhere() * (2 + self.pick(3))

    def _two(self) -> list[Move]:
        return self._anywhere() + self._anywhere()

    def _run(self) -> list[Move]:
        """The same move for a row of neighbouring cells."""
        [(source, target)] = self._within_stage() if self.pick(2) else self._anywhere()
        length = 2 + int(self._draw() ** 2 * self._cells / len(self._siblings[0]))
        steps = range(length) if self.pick(2) else range(0, -length, -1)
        return [((source + step) % self._cells, (target + step) % self._cells) for step in steps]


def moved(cuts: list[int], moves: list[Move]) -> list[int] | None:
    """The cuts after `moves`, or None if one of them takes from an empty cell."""
    cuts = cuts.copy()
    for source, target in moves:
        if cuts[source] == cuts[source + 1]:
            return None
        between = slice(min(source, target) + 1, max(source, target) + 1)
        step = -1 if source < target else 1
        cuts[between] = [cut + step for cut in cuts[between]]
    return cuts
