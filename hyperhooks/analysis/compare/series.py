"""The numbers that every step has, such as the loss."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.groups import Groups, text_codes
from hyperhooks.store import Run
from hyperhooks.store.schema import to_numpy

COMPARED = ("loss", "grad_norm", "lr")
"""In the order of a step."""


class RankValues(NamedTuple):
    """One series, on all ranks."""

    steps: np.ndarray
    ranks: np.ndarray
    values: np.ndarray

    def per_step(self) -> tuple[dict[int, float], set[int]]:
        """The mean over the ranks, and the steps at which all ranks agree."""
        groups = Groups.by(self.steps)
        first = groups.first(self.ranks)
        agree = ~groups.any(~_same(self.values, self.values[first][groups.ids]))
        with np.errstate(all="ignore"):
            means = np.where(agree, self.values[first], groups.sum(self.values) / groups.count())
        steps = self.steps[first]
        return dict(zip(steps.tolist(), means.tolist(), strict=True)), set(steps[agree].tolist())


class Point(NamedTuple):
    name: str
    rank: int
    a: float
    b: float


class RunSeries:
    def __init__(self, run: Run, rank: int | None = None) -> None:
        table = run.series(rank)
        self.lines: dict[str, RankValues] = {}
        if len(table):
            codes, names = text_codes(table["name"])
            columns = [to_numpy(table[name], 0) for name in ("step", "rank", "value")]
            for code, name in enumerate(names.to_pylist()):
                if name in (*COMPARED, "loss_scale"):
                    self.lines[name] = RankValues(*(column[codes == code] for column in columns))
        self.loss_scales = {step: scale for step, scale in self.means("loss_scale").items() if scale > 0}
        self.steps = {step for line in self.lines.values() for step in np.unique(line.steps).tolist()}

    def means(self, name: str) -> dict[int, float]:
        return self.lines[name].per_step()[0] if name in self.lines else {}


def points(a: RunSeries, b: RunSeries, same_layout: bool) -> dict[int, list[Point]]:
    """For each step, the numbers that both runs have."""
    found: dict[int, list[Point]] = {}
    for name in COMPARED:
        if name in a.lines and name in b.lines:
            pair = _worst_ranks if same_layout else _means
            for step, point in pair(name, a.lines[name], b.lines[name]).items():
                found.setdefault(step, []).append(point)
    return found


def _worst_ranks(name: str, a: RankValues, b: RankValues) -> dict[int, Point]:
    places_a, places_b = (line.steps << 20 | line.ranks for line in (a, b))
    _, rows_a, rows_b = np.intersect1d(places_a, places_b, return_indices=True)
    if not len(rows_a):
        return {}
    steps, ranks, left, right = a.steps[rows_a], a.ranks[rows_a], a.values[rows_a], b.values[rows_b]
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(left - right), nan=np.inf)
    gaps[_same(left, right)] = 0
    groups = Groups.by(steps)
    rows = groups.first(ranks, gaps == groups.reduce(np.maximum, gaps, 0)[groups.ids])
    columns = (column[rows].tolist() for column in (steps, ranks, left, right))
    return {step: Point(name, *rest) for step, *rest in zip(*columns, strict=True)}


def _means(name: str, a: RankValues, b: RankValues) -> dict[int, Point]:
    (left, agree_a), (right, agree_b) = a.per_step(), b.per_step()
    # Ranks whose gradient norms differ hold shards, and the series does not say how those add up.
    steps = agree_a & agree_b if name == "grad_norm" else left.keys() & right.keys()
    return {step: Point(name, 0, left[step], right[step]) for step in steps}


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a == b) | (np.isnan(a) & np.isnan(b))
