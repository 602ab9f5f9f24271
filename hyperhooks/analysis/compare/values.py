"""What only saved values can tell."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.checkpoint import as_array, as_numbers
from hyperhooks.store import RawTensor

_PIECE = 2**20


class ValueErrors(NamedTuple):
    """Over the elements that are finite in both tensors."""

    distance: float
    cosine: float | None
    max_abs_error: float
    max_rel_error: float
    """Each element's error over the larger of its two magnitudes, so at most 2."""
    same_non_finite: bool
    """Whether the other elements are in the same places, and of the same kind and sign."""


def value_errors(a: RawTensor, b: RawTensor) -> ValueErrors | None:
    """None if the tensors differ in size."""
    left, right = as_array(a), as_array(b)
    if left.size != right.size or (left.dtype.kind == "c") != (right.dtype.kind == "c"):
        return None
    sums, largest, largest_share = np.zeros(4), 0.0, 0.0
    same_non_finite = True
    with np.errstate(all="ignore"):
        for start in range(0, left.size, _PIECE):
            x = as_numbers(left[start : start + _PIECE], a.dtype)
            y = as_numbers(right[start : start + _PIECE], b.dtype)
            finite = np.isfinite(x) & np.isfinite(y)
            if not finite.all():
                same_non_finite &= np.array_equal(x[~finite], y[~finite], equal_nan=True)
                x, y = x[finite], y[finite]
            gap = np.abs(x - y)
            sums += gap @ gap, x @ y, x @ x, y @ y
            largest = max(largest, float(gap.max(initial=0)))
            shares = gap / np.maximum(np.abs(x), np.abs(y))
            largest_share = max(largest_share, float(shares.max(initial=0, where=gap > 0)))
    lengths = math.sqrt(sums[2]) * math.sqrt(sums[3])
    cosine = float(np.clip(sums[1] / lengths, -1, 1)) if 0 < lengths < math.inf else None
    return ValueErrors(math.sqrt(sums[0]), cosine, largest, largest_share, same_non_finite)
