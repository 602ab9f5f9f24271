"""The integer program, written in PuLP and solved by HiGHS.

Its memory rows are exact. Its step time is the longest of the paths that it has been given, so its optimum is
a lower bound, and the true optimum once the simulator finds no longer path in that solution.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import highspy
import numpy as np
import pulp

from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.problem import SLACK, Problem

GAP = 1e-6
"""Relative. Step times that are this close count as equal."""

_OPTIONS = {
    "mip_rel_gap": GAP / 100,
    "mip_abs_gap": 0.0,
    "mip_feasibility_tolerance": 1e-7,
    "parallel": "off",
    "presolve": "off",  # with it, the cuts at the root can take seconds
    # No limit on nodes bounds what these cost, and the annealing does their job.
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
    # Our nodes are cheap, so more of them beats more care at each.
    "mip_detect_symmetry": False,
    "mip_find_analytic_centre": False,
    "mip_pool_soft_limit": 1,
    "mip_allow_restart": False,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_pscost_minreliable": 0,
}
_Status = highspy.HighsModelStatus


@dataclass(frozen=True)
class Solution:
    split: np.ndarray | None
    """None if none was found. Fractional where whole numbers were not asked for."""
    bound: float
    """No split does better. Infinite if none exists."""


class Program:
    """Minimises the step time within the memory limit or, with `least_memory`, the highest peak."""

    def __init__(self, problem: Problem, budget: Budget, least_memory: bool = False) -> None:
        self._problem, self._budget = problem, budget
        self._kinds = problem.leanest_kinds() if least_memory else problem.kinds
        # HiGHS's tolerances are absolute, so times and memory get units of about one layer.
        self._time_unit = problem.layer_time
        self._memory_unit = float(max(problem.resident.max(), problem.activation.max())) or 1.0
        self._unit = self._memory_unit if least_memory else self._time_unit
        self._known_paths: set[bytes] = set()
        self._model = pulp.LpProblem("pipeline", pulp.LpMinimize)
        self._numbers = itertools.count()
        self._whole: list[pulp.LpVariable] = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # PuLP 3.3's successors are not in PuLP 2
            self._goal = self._variable()
            self._model += self._goal
            self._place_layers()
            self._order_groups()
            self._limit_memory(self._goal if least_memory else (problem.limit + SLACK) / self._memory_unit)
            self._time_cells()
            # PuLP would build the model anew for each solve. HiGHS takes more rows and starts warm.
            solver = pulp.HiGHS(msg=False, **_OPTIONS)
            solver.createAndConfigureSolver(self._model)
            solver.buildSolverModel(self._model)
        self._highs = self._model.solverModel
        budget.spend(90 * self._highs.getNumCol() + 2 * self._highs.getNumNz())

    @staticmethod
    def size_of(problem: Problem) -> int:
        """About how many coefficients the program has before any path, known before it is built."""
        choices = sum(map(len, problem.kinds)) + 4 * len(problem.kinds)
        return choices * sum(held.size + 2 * held.shape[1] for held in problem.simulator.in_flight)

    def nodes_within(self, work: float) -> int:
        """How far a branching search may go for `work`. Its root may cost more than that."""
        return int(work * 1e6 / (600 + 0.6 * self._highs.getNumNz()))

    def _variable(self, most: float | None = None) -> pulp.LpVariable:
        return pulp.LpVariable(f"v{next(self._numbers):07}", 0, most)

    def _sum(self, terms: Iterable[tuple[pulp.LpVariable, float]], constant: float = 0.0) -> pulp.LpVariable:
        total = self._variable()
        self._model += pulp.LpAffineExpression([*terms, (total, -1)], constant) == 0
        return total

    def _place_layers(self) -> None:
        body, cells = self._problem.profile.body, range(self._problem.schedule.cells)
        self._split = {
            (cell, group, kind): self._variable(body[group].count)
            for cell in cells
            for group, kinds in enumerate(self._kinds)
            for kind in kinds
        }
        self._layers = [
            [self._sum((self._split[cell, group, kind], 1) for kind in kinds) for cell in cells]
            for group, kinds in enumerate(self._kinds)
        ]
        for group, layers in zip(body, self._layers, strict=True):
            # Branching on a stage's total settles more than branching on one of its chunks.
            totals = [self._sum((layers[cell], 1) for cell in own) for own in self._problem.stage_cells]
            self._model += pulp.lpSum(totals) == group.count
            self._whole += layers + totals

    def _order_groups(self) -> None:
        body = self._problem.profile.body
        for earlier in range(len(body) - 1):
            placed: list[pulp.LpVariable | None] = [None, None]
            for cell in range(self._problem.schedule.cells - 1):
                for side in (0, 1):
                    terms = [self._layers[earlier + side][cell], placed[side]]
                    placed[side] = self._sum((term, 1) for term in terms if term is not None)
                finished = self._variable(1)
                self._model += placed[0] >= body[earlier].count * finished
                self._model += placed[1] <= body[earlier + 1].count * finished
                self._whole.append(finished)

    def _cell_terms(self, cell: int, costs: np.ndarray) -> list[tuple[pulp.LpVariable, float]]:
        return [
            (self._split[cell, g, k], float(costs[g, k]))
            for g, kinds in enumerate(self._kinds)
            for k in kinds
        ]

    def _limit_memory(self, limit: pulp.LpVariable | float) -> None:
        problem, unit = self._problem, self._memory_unit
        for stage, cells in enumerate(problem.stage_cells):
            for held in problem.simulator.in_flight[stage]:
                costs = [(problem.resident[:, None] + copies * problem.activation) / unit for copies in held]
                terms = [term for pair in zip(cells, costs, strict=True) for term in self._cell_terms(*pair)]
                self._model += pulp.LpAffineExpression(terms, problem.fixed_memory[stage] / unit) <= limit

    def _time_cells(self) -> None:
        problem, unit = self._problem, self._time_unit
        self._durations = []
        for cell, (forward, backward) in enumerate(problem.fixed_times / unit):
            layers = [layers[cell] for layers in self._layers]
            self._durations.append(self._sum(zip(layers, problem.forward / unit, strict=True), forward))
            self._durations.append(self._sum(self._cell_terms(cell, problem.backward / unit), backward))

    def add_paths(self, paths: Iterable[np.ndarray]) -> None:
        """The step lasts at least as long as each of `paths`, given as by `Simulator.longest_path`."""
        columns = np.array([variable.index for variable in [*self._durations, self._goal]], dtype=np.int32)
        for path in paths:
            if path.tobytes() not in self._known_paths:
                self._known_paths.add(path.tobytes())
                row = np.append(-path[:-1], 1.0)
                used = row != 0
                self._highs.addRow(path[-1] / self._time_unit, math.inf, used.sum(), columns[used], row[used])

    def relax(self) -> Solution:
        """With fractions of layers."""
        return self._solve([])

    def place(self, nodes: int) -> Solution:
        """With whole layers, of which fractions may be recomputed."""
        self._highs.setOptionValue("mip_max_nodes", nodes)
        return self._solve(self._whole)

    def solve(self, nodes: int, below: float = math.inf) -> Solution:
        """With whole numbers throughout, among the splits that do better than `below`."""
        self._highs.setOptionValue("mip_max_nodes", nodes)
        self._highs.changeColBounds(self._goal.index, 0, below / self._unit * (1 - GAP))
        solution = self._solve([*self._whole, *self._split.values()])
        return Solution(solution.split, min(solution.bound, below))

    def _solve(self, whole: list[pulp.LpVariable]) -> Solution:
        highs, budget = self._highs, self._budget
        if not budget.in_time():
            return Solution(None, 0.0)
        integrality = np.zeros(highs.getNumCol(), dtype=np.uint8)
        integrality[[variable.index for variable in whole]] = 1
        highs.changeColsIntegrality(
            len(integrality), np.arange(len(integrality), dtype=np.int32), integrality
        )
        # For a linear program, HiGHS counts the time of all its runs.
        highs.setOptionValue("time_limit", budget.seconds_left() / 2 + (0 if whole else highs.getRunTime()))
        highs.run()
        status, info = highs.getModelStatus(), highs.getInfo()
        iteration_cost = (280 if whole else 15) + 0.006 * highs.getNumNz()
        budget.spend((30 + max(info.simplex_iteration_count, 0)) * iteration_cost)
        budget.was_cut |= status == _Status.kTimeLimit
        if status == _Status.kInfeasible:
            return Solution(None, math.inf)
        if status not in (_Status.kOptimal, _Status.kSolutionLimit, _Status.kTimeLimit):
            return Solution(None, 0.0)  # numerical trouble proves nothing
        relaxed_bound = info.objective_function_value if status == _Status.kOptimal else 0.0
        bound = max(info.mip_dual_bound, 0.0) if whole else relaxed_bound
        found = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return Solution(self._read_split() if found else None, bound * self._unit)

    def _read_split(self) -> np.ndarray:
        values, split = self._highs.getSolution().col_value, self._problem.empty_split().astype(float)
        for place, variable in self._split.items():
            split[place] = values[variable.index]
        return split
