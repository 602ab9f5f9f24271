"""Finds the fastest split that fits: the integer program proposes and proves, the search refines."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.packing import equal_time_sizes, leanest_split, levelled_sizes, rounded_sizes
from hyperhooks.plan.pipeline.problem import Problem, cuts_of, sizes_of
from hyperhooks.plan.pipeline.program import GAP, Program
from hyperhooks.plan.pipeline.search import Search

# Shares of the work.
PLACING, RELAXING, FIRST_LOOK, PROVING, ROUND = 0.1, 0.12, 0.08, 0.5, 0.13
FIRST_LOOKS = 3  # how many of the starts get one
HEATS = (1.0, 0.2, 3.0, 0.5)
PLACING_NODES, PROVING_NODES = 20, 100  # the fewest that are worth a start


@dataclass(frozen=True)
class Outcome:
    split: np.ndarray
    """The fastest that fits. If none was found, the one with the lowest peak."""
    fits: bool
    bound: float
    """On the step time if the split fits, else on the highest peak of any split."""


def solve(problem: Problem, budget: Budget) -> Outcome:
    return _Solver(problem, budget).run()


class _Solver:
    def __init__(self, problem: Problem, budget: Budget) -> None:
        self._problem, self._budget = problem, budget
        self._search = Search(problem, budget)
        self._bound = problem.simple_bound()
        self._starts: list[tuple[float, list[int]]] = []  # step time and cell sizes
        self._program: Program | None = None

    def run(self) -> Outcome:
        problem, budget, search = self._problem, self._budget, self._search
        self._start_from(problem.even_sizes())
        if len(problem.profile.body) == 1:
            self._start_from(levelled_sizes(problem, search.menus, budget) or problem.even_sizes())
        else:
            self._start_from(equal_time_sizes(problem))
        if self._affords_program() and budget.in_time():
            self._program = Program(problem, budget)
            self._program.add_paths(problem.simulator.stage_paths())
            self._place(self._program)
            self._relax(self._program)
        for _, sizes in sorted(self._starts)[:FIRST_LOOKS]:
            self._anneal(sizes, min(FIRST_LOOK * budget.work, 0.0005 * problem.schedule.cells**2))
        if search.best is None:
            leanest = self._leanest()
            if not leanest.fits:
                return leanest
            self._start_from(sizes_of(leanest.split))
            search.offer(leanest.split)
        if self._program is not None:
            self._prove(self._program)
        assert search.best is not None
        heats = itertools.cycle(HEATS)
        while not self._settled() and budget.remains():
            self._anneal(
                sizes_of(search.best), min(ROUND * budget.work, budget.work - budget.spent), next(heats)
            )
        return Outcome(search.best, True, min(self._bound, search.best_time))

    def _affords_program(self) -> bool:
        return Program.size_of(self._problem) < 60_000 * self._budget.work

    def _settled(self) -> bool:
        return self._search.best_time * (1 - GAP) <= self._bound

    def _start_from(self, sizes: list[int]) -> None:
        if all(sizes != known for _, known in self._starts):
            step_time = self._search.offer(self._search.menus.fitted(cuts_of(sizes)))
            self._starts.append((step_time, sizes))

    def _anneal(self, sizes: list[int], work: float, heat: float = 1.0) -> None:
        if not self._settled():
            self._search.anneal(sizes, work, heat)

    def _place(self, program: Program) -> None:
        """Balance the stages' loads within the memory limit."""
        if program.nodes_within(PLACING * self._budget.work) >= PLACING_NODES:
            solution = program.place(PLACING_NODES)
            self._bound = max(self._bound, solution.bound)
            if solution.split is not None:
                self._start_from(solution.split.sum(axis=(1, 2)).round().astype(int).tolist())

    def _relax(self, program: Program) -> None:
        """The best split in fractions of layers. It is a bound, and has the shape of a fast split."""
        problem, budget = self._problem, self._budget
        end, best, best_time = budget.spent + RELAXING * budget.work, None, math.inf
        while budget.spent < end and not self._settled():
            solution = program.relax()
            self._bound = max(self._bound, solution.bound)
            if solution.split is None or best_time < solution.bound * 1.002:
                break
            # The solutions swing widely. Paths from nearer the best so far settle them sooner.
            trial = solution.split if best is None else 0.7 * best + 0.3 * solution.split
            step_time, path = problem.simulator.longest_path(problem.durations(trial))
            budget.spend(100 + 0.15 * len(problem.simulator.blocks))
            program.add_paths([path])
            if step_time < best_time:
                best, best_time = trial, step_time
        if best is not None:
            self._start_from(rounded_sizes(problem, best))

    def _prove(self, program: Program) -> None:
        """Ask the program for a faster split until it has none, teaching it each path that it overlooked."""
        schedule, budget, search = self._problem.schedule, self._budget, self._search
        few_cells = 16 if schedule.interleave == 1 or self._problem.profile.layers <= 16 else 8
        if schedule.cells > few_cells * max(budget.work / 5, 1) ** 0.5:
            return  # a proof is out of reach, and the search makes better use of the work
        end = min(budget.spent + PROVING * budget.work, budget.work)
        while not self._settled():
            program.add_paths(search.paths.rows)
            nodes = program.nodes_within(end - budget.spent)
            if nodes < PROVING_NODES:
                return
            solution = program.solve(nodes, below=search.best_time)
            self._bound = max(self._bound, solution.bound)
            if solution.split is None:
                return
            split = solution.split.round().astype(int)
            self._start_from(sizes_of(split))  # first, so that a tie goes to the one with less recompute
            search.offer(split)
            self._anneal(sizes_of(split), 0.002 * schedule.cells, heat=0.2)

    def _leanest(self) -> Outcome:
        """The split with the lowest peak, or one that fits, whichever is found first."""
        problem, budget = self._problem, self._budget
        split, bound = leanest_split(problem)
        undecided = not problem.fits(split) and max(problem.peak_memory(split)) > bound
        if undecided and self._affords_program() and budget.in_time():
            program = Program(problem, budget, least_memory=True)
            solution = program.solve(max(program.nodes_within(budget.work / 2), 200))
            bound = max(bound, solution.bound)
            if solution.split is not None:
                split = min(
                    split, solution.split.round().astype(int), key=lambda s: max(problem.peak_memory(s))
                )
        if math.isinf(self._bound):  # the program has shown that nothing fits
            bound = max(bound, math.nextafter(problem.limit, math.inf))
        return Outcome(split, problem.fits(split), bound)
