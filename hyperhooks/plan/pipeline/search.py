"""Refines a split against the simulator, by annealing.

A move shifts layers between cells, and the stages that it touches choose their recompute anew. The longest
paths met so far rule most moves out at little cost. The rest are simulated, and each that disappoints adds
the path that would have told.
"""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.moves import Moves, moved
from hyperhooks.plan.pipeline.paths import Paths
from hyperhooks.plan.pipeline.problem import Problem, cuts_of
from hyperhooks.plan.pipeline.recompute import Menu, Menus

HOT, COLD = 0.6, 0.02  # temperatures, in layer times
SOFTNESS = 3.0  # in temperatures
KEPT_PATHS = 192
RECOMPUTE_MOVES, GLOBAL_MOVES = 0.1, 0.003  # shares of all proposals
TRIES = 3  # of one move, each with the recompute that the last simulation suggests


@dataclass
class _State:
    cuts: list[int]
    menus: list[Menu]
    choices: list[int]
    lengths: np.ndarray
    """Of the known paths."""
    excess: float = 0.0
    """MB over the limit, in all stages together."""


@dataclass
class _Change:
    cuts: list[int]
    menus: dict[int, Menu]
    """Of the stages that choose anew."""
    choices: dict[int, int]
    """Those that are set already."""


class Search:
    def __init__(self, problem: Problem, budget: Budget) -> None:
        self.problem, self.budget = problem, budget
        self.menus = Menus(problem, budget)
        self.paths = Paths(problem, budget, KEPT_PATHS + problem.schedule.stages)
        self.best: np.ndarray | None = None
        self.best_time = math.inf
        self._random = random.Random(0)
        self._moves = Moves(problem, self._random)
        self._stage_of = [problem.schedule.stage_of(cell) for cell in range(problem.schedule.cells)]

    def offer(self, split: np.ndarray) -> float:
        """Simulate `split`, and keep it if it is the best so far."""
        step_time = self.paths.simulate(self.problem.durations(split))
        if self._is_record(step_time) and self.problem.fits(split):
            self.best, self.best_time = split, step_time
        return step_time

    def anneal(self, sizes: Sequence[int], work: float, heat: float = 1.0) -> None:
        """Search from the cell sizes `sizes`, cooling down while `work` is spent."""
        budget, start, cuts = self.budget, self.budget.spent, cuts_of(sizes)
        menus = self.menus.menus(cuts)
        state = _State(cuts, menus, [0] * len(menus), np.empty(0), sum(menu.excess for menu in menus))
        self._simulate(state)
        while (progress := (budget.spent - start) / work) < 1 and budget.in_time():
            temperature = self.problem.layer_time * (HOT * heat) ** (1 - progress) * COLD**progress
            state = self._walk(state, temperature)

    def _is_record(self, step_time: float) -> bool:
        return step_time < self.best_time * (1 - 1e-12)

    def _walk(self, state: _State, temperature: float) -> _State:
        """Try a few changes, and return the first that is accepted."""
        softness = temperature * SOFTNESS
        energy = _soft_max(state.lengths, softness)
        self.budget.spend(10)
        for _ in range(16):
            change = self._propose(state)
            allowance = -temperature * math.log(1 - self._random.random())
            if change is None:
                continue
            for _ in range(TRIES):
                trial = self._apply(state, change, energy + allowance)
                if trial is None:
                    break
                nearer = trial.excess < state.excess
                self.budget.spend(10)
                if not nearer and _soft_max(trial.lengths, softness) > energy + allowance:
                    break
                self._simulate(trial)
                state.lengths = self.paths.lengths(self._durations(state))
                energy = _soft_max(state.lengths, softness)
                if nearer or _soft_max(trial.lengths, softness) <= energy + allowance:
                    return trial
        return state

    def _propose(self, state: _State) -> _Change | None:
        self.budget.spend(6)
        draw = self._random.random()
        stage = self._moves.pick(len(state.menus))
        if len(state.menus[stage].points) > 1 and draw < RECOMPUTE_MOVES:
            if draw < GLOBAL_MOVES:
                return self._recompute_everywhere(state)
            other = (stage + 2 * self._moves.pick(2) - 1) % len(state.menus)
            menus = {stage: state.menus[stage], other: state.menus[other]}
            return _Change(state.cuts, menus, {stage: self._moves.pick(len(menus[stage].points))})
        return self._move_layers(state)

    def _recompute_everywhere(self, state: _State) -> _Change:
        """All stages prefer to recompute in the same chunks: a change that no stage gains from alone."""
        taste = np.array([self._random.random() for _ in range(state.menus[0].durations.shape[1])])
        choices = {stage: int((menu.durations @ taste).argmin()) for stage, menu in enumerate(state.menus)}
        self.budget.spend(3 * len(choices))
        return _Change(state.cuts, dict(enumerate(state.menus)), choices)

    def _move_layers(self, state: _State) -> _Change | None:
        moves = self._moves.propose(state.cuts)
        cuts = moved(state.cuts, moves)
        if cuts is None:
            return None
        cells = [cell for move in moves for cell in move]
        if len(self.problem.group_ends) > 1:  # those between may slide over the end of a group
            cells += range(min(cells), max(cells))
        menus = {}
        for stage in dict.fromkeys([self._stage_of[cell] for cell in cells]):
            own = self.problem.stage_cells[stage]
            frontiers = tuple([self.menus.frontier(cuts[cell], cuts[cell + 1]) for cell in own])
            self.budget.spend(1 + 0.4 * len(own))
            if frontiers != state.menus[stage].frontiers:
                menus[stage] = self.menus.menu(stage, frontiers)
                if menus[stage].excess and not state.excess:
                    return None
        return _Change(cuts, menus, {}) if menus else None

    def _apply(self, state: _State, change: _Change, ceiling: float) -> _State | None:
        """The changed state, unless it is further from fitting or a known path is longer than `ceiling`."""
        menus, choices, lengths = state.menus.copy(), state.choices.copy(), state.lengths
        for stage, menu in change.menus.items():
            saved = menus[stage].durations[choices[stage]] - menu.least
            lengths = lengths - saved @ self.paths.by_stage[stage]
            menus[stage], choices[stage] = menu, 0
        self.budget.spend(5 + 4 * len(change.menus))
        excess = sum(menu.excess for menu in menus) if state.excess else 0.0
        longest = int(lengths.argmax())
        if excess > state.excess or (excess == state.excess and lengths[longest] > ceiling):
            self.paths.mark_needed(longest)
            return None
        for stage, menu in change.menus.items():
            if len(menu.points) > 1:
                options = (menu.durations - menu.least) @ self.paths.by_stage[stage] + lengths
                choices[stage] = change.choices.get(stage, int(options.max(axis=1).argmin()))
                lengths = options[choices[stage]]
                self.budget.spend(10 + 0.5 * len(options))
        if menus == state.menus and choices == state.choices:
            return None
        return _State(change.cuts, menus, choices, lengths, excess)

    def _durations(self, state: _State) -> np.ndarray:
        chosen = zip(state.menus, state.choices, strict=True)
        return self.paths.in_model_order([menu.durations[choice] for menu, choice in chosen])

    def _simulate(self, state: _State) -> None:
        durations = self._durations(state)
        step_time = self.paths.simulate(durations)
        state.lengths = self.paths.lengths(durations)
        if not state.excess and self._is_record(step_time):
            split = self.menus.split(state.menus, state.choices)
            self.budget.spend(100 + 10 * len(state.menus))
            if self.problem.fits(split):
                self.best, self.best_time = split, step_time


def _soft_max(lengths: np.ndarray, softness: float) -> float:
    """A little above the maximum, the more so the more paths come close. That gives plateaus a slope."""
    longest = lengths.max()
    return longest + softness * math.log(np.exp(np.maximum((lengths - longest) / softness, -30)).sum())
