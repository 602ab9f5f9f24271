"""Is the run learning? Its vital signs, from the start and the end of one rank's stored series."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from hyperhooks.analysis.curves import TRAINER_PREFIX, Series, by_name
from hyperhooks.store import Run

Direction = Literal["falling", "rising", "unclear"]

_MOST_LAST_VALUES = 10
_FEWEST_TREND_VALUES, _SHORT_RUN, _LONGEST_TREND = 5, 20, 10_000
_STANDARD_ERRORS = 3
_LEAST_CHANGE = 1e-3


@dataclass(frozen=True)
class Sign:
    """Where one series began and ended. `first` and `last` are None if it was never finite."""

    first: float | None
    last: float | None
    """The median of the last tenth of the finite values, and of ten at most, since one batch is noisy."""
    non_finite_from: int | None
    """The step from which all values are NaN or infinite."""

    @classmethod
    def of(cls, series: Series) -> Sign:
        steps, values = series.finite()
        later = series.steps[series.steps > steps[-1]] if len(steps) else series.steps
        broke = int(later[0]) if len(later) else None
        if not len(values):
            return cls(None, None, broke)
        return cls(float(values[0]), _last(values), broke)


@dataclass(frozen=True)
class Trend:
    direction: Direction
    steps: int
    """How many of the last steps it was judged on."""


@dataclass(frozen=True)
class Vitals:
    """A sign is None if the run did not record it."""

    rank: int | None = None
    """Whose signs these are, in a run of several ranks."""
    loss: Sign | None = None
    chance_loss: Sign | None = None
    trend: Trend | None = None
    grad_norm: Sign | None = None
    update_ratio: Sign | None = None
    trainer: dict[str, Sign] = field(default_factory=dict)
    """What the trainer logged itself."""

    @classmethod
    def of(cls, run: Run) -> Vitals:
        rank = _rank_with_loss(run)
        series = by_name(run.series_ends(rank))
        signs = {name: Sign.of(values) for name, values in series.items()}
        logged = (name for name in signs if name.startswith(TRAINER_PREFIX))
        return cls(
            rank if run.ranks > 1 else None,
            signs.get("loss"),
            signs.get("chance_loss"),
            trend(series["loss"]) if "loss" in series else None,
            signs.get("grad_norm"),
            signs.get("update_ratio"),
            {name.removeprefix(TRAINER_PREFIX): signs[name] for name in logged},
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _rank_with_loss(run: Run) -> int:
    """The lowest rank, unless only the highest has a loss, as in a pipeline."""
    ends = run.recorded_ranks[0], run.recorded_ranks[-1]
    if ends[0] == ends[1]:
        return ends[0]
    return next((rank for rank in ends if "loss" in by_name(run.series_ends(rank))), ends[0])


def main_curves(run: Run) -> dict[str, Series]:
    """All of the curves of the rank that has the loss."""
    return by_name(run.series(_rank_with_loss(run)))


def trend(series: Series) -> Trend | None:
    """Over the second half of the run. It goes by the values' order, so that one spike decides nothing."""
    steps, values = series.finite()
    if len(values) < _FEWEST_TREND_VALUES:
        return None
    span = min((int(steps[-1]) - int(steps[0]) + 1) // 2, _LONGEST_TREND)
    count = max(_SHORT_RUN, int(np.count_nonzero(steps > int(steps[-1]) - span)))
    last, steps, values = _last(values), steps[-count:], values[-count:]
    before = _last(values[::-1])
    direction: Direction = "unclear"
    if abs(last - before) > _LEAST_CHANGE * abs(before):
        # Spearman's correlation with time, against its standard error.
        order = np.unique(values, return_inverse=True)[1]
        correlation = float(np.corrcoef(order, np.arange(len(order)))[0, 1])
        error = math.sqrt(max(0.0, 1 - correlation**2) / (len(order) - 2))
        if abs(correlation) > _STANDARD_ERRORS * error and (correlation > 0) == (last > before):
            direction = "rising" if last > before else "falling"
    return Trend(direction, int(steps[-1]) - int(steps[0]) + 1)


def _last(values: np.ndarray) -> float:
    ordered = np.sort(values[-min(max(1, len(values) // 10), _MOST_LAST_VALUES) :])
    return float(ordered[(len(ordered) - 1) // 2]) / 2 + float(ordered[len(ordered) // 2]) / 2
