"""Decides what counts as a spike, and what moved first. Pure functions over numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

LEAD_STEPS = 8
"""A spike may build up over this many steps, so they are no part of what is usual."""
LEAST_HISTORY = 16
_SPREADS = 10


def excess(value: float, usual: Sequence[float], least_rise: float) -> float:
    """How far `value` is above `usual`, in units of the rise that makes a spike: over 1 is one.

    That rise is twice the highest seen, ten robust standard deviations, and `least_rise` times the median.
    """
    if len(usual) < LEAST_HISTORY or not math.isfinite(value) or value <= max(usual):
        return 0.0
    middle = median(usual)
    spread = 1.4826 * median(abs(item - middle) for item in usual)
    rise = max(2 * (max(usual) - middle), _SPREADS * spread, least_rise * abs(middle))
    return (value - middle) / rise if rise else 0.0


def first_mover(norms: np.ndarray) -> tuple[int, int, float] | None:
    """The row (step) and column (layer) that first rose out of the usual, and its ratio to the median.

    Only a layer that stays high until the last row counts. Of several, the one that rose most.
    """
    usual, lead = norms[: -LEAD_STEPS - 1], norms[-LEAD_STEPS - 1 :]
    if len(usual) < LEAST_HISTORY // 2 or not norms.size:
        return None
    middle, highest = np.median(usual, axis=0), usual.max(axis=0)
    high = (lead > np.maximum(middle + 2 * (highest - middle), 2 * middle)) & (middle > 0)
    stays_high = np.logical_and.accumulate(high[::-1], axis=0)[::-1]
    for row in np.flatnonzero(stays_high.any(axis=1))[:1]:
        ratios = np.where(stays_high[row], lead[row] / np.where(middle > 0, middle, 1), 0)
        return len(usual) + int(row), int(ratios.argmax()), float(ratios.max())
    return None


def deviation(value: float, usual: Sequence[float]) -> float:
    """How far `value` lies from `usual`, either way: over 1 is out of the ordinary."""
    negated = [-item for item in usual]
    return max(excess(value, usual, 0.25), excess(-value, negated, 0.25))
