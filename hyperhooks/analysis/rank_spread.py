"""Ranks side by side: how far each one is from the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.groups import Groups
from hyperhooks.analysis.tensors import Rows
from hyperhooks.store import Run

_NEVER = np.iinfo(np.int64).max


class Departure(NamedTuple):
    """A tensor's size on one rank, as a multiple of its median over the ranks."""

    factor: float
    step: int
    tensor: int


@dataclass
class RankAccount:
    rank: int
    medians: dict[str, float] = field(default_factory=dict)
    """Of each series."""
    first_non_finite: int | None = None
    """The first step with a NaN in a tensor, or a NaN or an infinity in a series."""
    departure: Departure | None = None
    alarms: list[str] = field(default_factory=list)
    """Codes that not every rank has."""
    is_behind: bool = False

    def note_non_finite(self, step: int) -> None:
        self.first_non_finite = step if self.first_non_finite is None else min(step, self.first_non_finite)


class RankSpread:
    def __init__(self, run: Run) -> None:
        self.accounts = {rank: RankAccount(rank) for rank in run.recorded_ranks}

    def add_series(self, rank: int, name: str, steps: np.ndarray, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        if finite.any():
            self.accounts[rank].medians[name] = float(np.median(values[finite]))
        if not finite.all():
            self.accounts[rank].note_non_finite(int(steps[~finite].min()))

    def add_rows(self, rows: Rows) -> None:
        rank, step, has_nan = rows["rank"], rows["step"], rows["nan"] > 0
        ranks = Groups.by(rank)
        first_nan = ranks.reduce(np.minimum, np.where(has_nan, step, _NEVER), _NEVER)
        distance = _log_distance_from_median(rows)
        farthest = ranks.reduce(np.maximum, np.abs(distance), 0)
        for place in ranks.first(rank, np.abs(distance) == farthest[ranks.ids]):
            account = self.accounts.get(int(rank[place]))
            if account is None:
                continue
            if (broke := int(first_nan[ranks.ids[place]])) != _NEVER:
                account.note_non_finite(broke)
            if abs(distance[place]) > _size_of(account.departure):
                factor = math.exp(min(max(distance[place], -700), 700))
                account.departure = Departure(factor, int(step[place]), int(rows.tensor[place]))

    def outliers_first(self) -> list[RankAccount]:
        """By findings of their own, then the earliest NaN, then lagging, then distance from the median."""
        accounts = list(self.accounts.values())
        names = {name for account in accounts for name in account.medians}
        typical = {
            name: float(np.median([account.medians[name] for account in accounts if name in account.medians]))
            for name in names
        }

        def strangeness(account: RankAccount) -> tuple[bool, float, bool, float]:
            factors = [value / typical[name] for name, value in account.medians.items() if typical[name]]
            distances = [abs(math.log(factor)) for factor in factors if factor > 0]
            broke = math.inf if account.first_non_finite is None else account.first_non_finite
            return (
                not account.alarms,
                broke,
                not account.is_behind,
                -max([_size_of(account.departure), *distances]),
            )

        return sorted(accounts, key=strangeness)


def _size_of(departure: Departure | None) -> float:
    return abs(math.log(departure.factor)) if departure else 0.0


def _log_distance_from_median(rows: Rows) -> np.ndarray:
    """0 for a single number, which is too noisy, and for a tensor of zeros or with no finite value."""
    with np.errstate(all="ignore"):
        size = np.log(rows.rms)
    usable = np.flatnonzero(np.isfinite(size) & (rows["numel"] > 1))
    distance = np.zeros(len(size))
    if len(usable):
        groups = Groups.by(rows.tensor[usable], *(rows[name][usable] for name in ("step", "micro", "call")))
        counts = groups.count()
        ordered = size[usable][np.lexsort((size[usable], groups.ids))]
        medians = ordered[np.cumsum(counts) - counts + (counts - 1) // 2]
        distance[usable] = size[usable] - medians[groups.ids]
    return distance
