"""Splits that are built directly, for a search to start from."""

from __future__ import annotations

import heapq

import numpy as np

from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.problem import Problem
from hyperhooks.plan.pipeline.recompute import Menus


def levelled_sizes(problem: Problem, menus: Menus, budget: Budget) -> list[int] | None:
    """Give equal layers out one by one, each to the stage that is then least busy and still fits."""
    sizes = [0] * problem.schedule.cells

    def bid(stage: int) -> tuple[float, int, int]:
        cells = problem.stage_cells[stage]
        for cell in sorted(
            cells, key=lambda c: (sizes[c] * problem.forward[0] + problem.fixed_times[c, 0], -c)
        ):
            menu = menus.menu(stage, tuple(menus.frontier(0, sizes[c] + (c == cell)) for c in cells))
            if not menu.excess:
                return menu.durations[0].sum(), -cell, stage
        return np.inf, 0, stage

    bids = sorted(map(bid, range(problem.schedule.stages)))
    for left in reversed(range(problem.profile.layers)):
        load, cell, stage = bids[0]
        if load == np.inf or not budget.in_time():
            return None
        sizes[-cell] += 1
        if left:
            heapq.heapreplace(bids, bid(stage))
    return sizes


def leanest_split(problem: Problem) -> tuple[np.ndarray, float]:
    """A split in which only the stages' last chunks have layers, and a peak that no split goes below."""
    split, moments = _lowest_packing(problem), problem.simulator.in_flight
    surely_held = [held.min(axis=1).max() for held in moments]
    last_is_leanest = all(sure >= held[:, -1].max() for sure, held in zip(surely_held, moments, strict=True))
    if problem.schedule.interleave == 1 or (last_is_leanest and len(problem.forward) == 1):
        return split, max(problem.peak_memory(split))
    total = problem.resting_memory(split).sum() + min(surely_held) * problem.activations(split).sum()
    return split, float(max(total / len(moments), problem.fixed_memory.max()))


def _lowest_packing(problem: Problem) -> np.ndarray:
    best = _packed(problem, np.inf)
    assert best is not None
    low, high = 0.0, max(problem.peak_memory(best))
    for _ in range(60):
        middle = (low + high) / 2
        split = _packed(problem, middle)
        if split is None:
            low = middle
        else:
            best, high = split, middle
    return best


def _packed(problem: Problem, limit: float) -> np.ndarray | None:
    """Fill the last cells in turn up to `limit`. None if layers are left over."""
    schedule, split = problem.schedule, problem.empty_split()
    kinds = [kind for [kind] in problem.leanest_kinds()]
    left, group = [group.count for group in problem.profile.body], 0
    for cell in range(schedule.cells - schedule.stages, schedule.cells):
        stage = schedule.stage_of(cell)
        room, copies = limit - problem.fixed_memory[stage], problem.simulator.in_flight[stage][:, -1].max()
        while group < len(left) and room >= 0:
            each = problem.resident[group] + copies * problem.activation[group, kinds[group]]
            count = left[group] if left[group] * each <= room else int(room // each)
            split[cell, group, kinds[group]] = count
            left[group] -= count
            room -= count * each
            if left[group]:
                break
            group += 1
    return None if any(left) else split


def rounded_sizes(problem: Problem, fractional: np.ndarray) -> list[int]:
    """Whole cell sizes near those of a split in fractions of layers."""
    if len(problem.forward) > 1:
        # Fractions of layers hardly keep the groups in order, but the time that they give each cell is sound.
        return _sizes_in_proportion(problem, (fractional.sum(axis=2) * problem.forward).sum(axis=1))
    sizes = fractional.sum(axis=(1, 2))
    whole = np.zeros(len(sizes), dtype=int)
    # The stages' totals are rounded first, since the busiest stage sets the pace.
    shares = np.array([sizes[cells].sum() for cells in problem.stage_cells])
    for cells, total in zip(problem.stage_cells, _apportion(shares, problem.profile.layers), strict=True):
        whole[cells] = _apportion(sizes[cells], total)
    return whole.tolist()


def equal_time_sizes(problem: Problem) -> list[int]:
    """Cells that take about as long as each other, with head and tail counted in."""
    fixed = problem.fixed_times[:, 0]
    each = (_layer_times(problem).sum() + fixed.sum()) / len(fixed)
    return _sizes_in_proportion(problem, np.maximum(each - fixed, 0))


def _layer_times(problem: Problem) -> np.ndarray:
    return np.repeat(problem.forward + 1e-9, [group.count for group in problem.profile.body])


def _sizes_in_proportion(problem: Problem, cell_times: np.ndarray) -> list[int]:
    times, shares = _layer_times(problem), (cell_times + 1e-9).cumsum()
    cells = (shares[:-1] / shares[-1] * times.sum()).searchsorted(times.cumsum() - times / 2)
    return np.bincount(cells, minlength=len(shares)).tolist()


def _apportion(shares: np.ndarray, total: int) -> np.ndarray:
    exact = np.maximum(shares, 1e-9)
    exact *= total / exact.sum()
    whole = exact.astype(int)
    whole[np.argsort((whole - exact).round(6), kind="stable")[: total - whole.sum()]] += 1
    return whole
