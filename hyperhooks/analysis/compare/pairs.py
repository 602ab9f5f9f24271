"""Finds each row's partner, and how far apart the two are."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.compare.frames import Frame
from hyperhooks.analysis.groups import Groups, mask

_PLACE = ("step", "tensor", "micro", "call")
_MOST_CELLS = 250_000
"""Longer series of calls are paired in their order, with no search."""


class Pairs(NamedTuple):
    """`a[i]` and `b[i]` are partners."""

    a: Frame
    b: Frame
    only_a: Frame
    only_b: Frame

    def at_step(self, step: int) -> Pairs:
        """For frames that are sorted by step."""
        return Pairs(*(frame[slice(*np.searchsorted(frame["step"], [step, step + 1]))] for frame in self))

    def by_step(self) -> Pairs:
        return Pairs(*(frame[np.argsort(frame["step"], kind="stable")] for frame in self))


def align(a: Frame, b: Frame) -> Pairs:
    """Pair the calls of each tensor in their order. Surplus calls are those that fit nowhere."""
    if _same_places(a, b):
        return Pairs(a, b, a[:0], b[:0])
    groups = Groups.by(*(np.concatenate([a[key], b[key]]) for key in ("step", "tensor", "micro")))
    ids_a, ids_b = np.split(groups.ids, [len(a)])
    rows_a, rows_b = np.lexsort((a["call"], ids_a)), np.lexsort((b["call"], ids_b))
    ids_a, ids_b = ids_a[rows_a], ids_b[rows_b]
    counts_a, counts_b = (np.bincount(ids, minlength=groups.size) for ids in (ids_a, ids_b))
    even = counts_a == counts_b
    left, right = [rows_a[even[ids_a]]], [rows_b[even[ids_b]]]
    for group in np.flatnonzero(~even & (counts_a > 0) & (counts_b > 0)):
        calls_a = rows_a[slice(*np.searchsorted(ids_a, [group, group + 1]))]
        calls_b = rows_b[slice(*np.searchsorted(ids_b, [group, group + 1]))]
        if len(calls_a) < len(calls_b):
            calls_b = calls_b[_best_fit(a[calls_a], b[calls_b])]
        else:
            calls_a = calls_a[_best_fit(b[calls_b], a[calls_a])]
        left.append(calls_a)
        right.append(calls_b)
    rows_a, rows_b = np.concatenate(left), np.concatenate(right)
    alone = a[~mask(len(a), rows_a)], b[~mask(len(b), rows_b)]
    return Pairs(a[rows_a], b[rows_b], *alone)


def _same_places(a: Frame, b: Frame) -> bool:
    return all(np.array_equal(a[key], b[key]) for key in _PLACE)


def _best_fit(few: Frame, many: Frame) -> np.ndarray:
    """Which of `many`, in their order, are closest to `few`."""
    spare = len(many) - len(few) + 1
    if len(few) * spare > _MOST_CELLS:
        return np.arange(len(few))
    rows, skips = np.divmod(np.arange(len(few) * spare), spare)
    left, right = few[rows], many[rows + skips]
    error = np.fmin(relative(distance(left, right), size(left, right)), 1) + (left["shape"] != right["shape"])
    totals = np.sqrt(error).reshape(-1, spare)  # the root favours exact partners over many near ones
    for row in range(1, len(few)):
        totals[row] += np.minimum.accumulate(totals[row - 1])
    chosen, skipped = [], spare - 1
    for row in reversed(range(len(few))):
        skipped = int(np.argmin(totals[row, : skipped + 1]))
        chosen.append(row + skipped)
    return np.array(chosen[::-1])


def distance(a: Frame, b: Frame) -> np.ndarray:
    """An estimate of the norm of `a - b`: the sketches' distance, or a lower bound if that is more."""
    with np.errstate(all="ignore"):
        found = _length(a["sketch"] - b["sketch"])
        reshaped = a["shape"] != b["shape"]
        found[reshaped] = np.nan
        found = np.fmax(found, np.abs(a["mean"] - b["mean"]) * np.sqrt(a["numel"]))
        for name in ("norm", "min", "max"):
            found = np.fmax(found, np.abs(a[name] - b[name]))
    return found


def size(a: Frame, b: Frame) -> np.ndarray:
    """What a distance is held against. Samples that are alike make a sketch longer than the norm."""
    with np.errstate(all="ignore"):
        return np.fmax(np.fmax(a["norm"], b["norm"]), np.fmax(_length(a["sketch"]), _length(b["sketch"])))


def relative(gap: np.ndarray, scale: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(gap > 0, gap / scale, 0.0)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def same_bits(a: Frame, b: Frame) -> np.ndarray:
    """By checksum, or where there is none, as far as the statistics can tell."""
    checked = a["has_checksum"] & b["has_checksum"]
    same = a["checksum"] == b["checksum"]
    if not checked.all():
        same = np.where(checked, same, ~(distance(a, b) > 0))
    return same & (a["dtype"] == b["dtype"]) & ~mismatched(a, b)


def mismatched(a: Frame, b: Frame) -> np.ndarray:
    """Whether two rows differ in a way that no tolerance covers: in size, or in their non-finite values."""
    unread = (a["nan"] < 0) | (b["nan"] < 0)
    found = (a["numel"] != b["numel"]) | (unread & (a["shape"] != b["shape"]))
    for count in ("nan", "inf"):
        found |= (a[count] != b[count]) & (a[count] >= 0) & (b[count] >= 0)
    return found


class WorstRanks:
    """Keeps for each tensor the rank on which two runs are furthest apart. Ties go to the first."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs = pairs
        self._scores = self._score(pairs)
        self._pending: list[Pairs] = []

    def add(self, pairs: Pairs) -> None:
        mine = self._pairs
        if _same_places(mine.a, pairs.a):
            scores = self._score(pairs)
            worse = np.flatnonzero(scores > self._scores)
            mine.a.take_from(pairs.a, worse)
            mine.b.take_from(pairs.b, worse)
            self._scores[worse] = scores[worse]
            pairs = pairs._replace(a=pairs.a[:0], b=pairs.b[:0])
        if any(map(len, pairs)):
            self._pending.append(pairs)
        if len(self._pending) >= 8:
            self.result()

    def result(self) -> Pairs:
        if self._pending:
            a, b, only_a, only_b = (
                Frame.join(side) for side in zip(self._pairs, *self._pending, strict=True)
            )
            scores = self._score(Pairs(a, b, only_a, only_b))
            rows = _best_rows(a, scores)
            alone = (frame[_best_rows(frame, np.zeros(len(frame)))] for frame in (only_a, only_b))
            self._pairs, self._scores = Pairs(a[rows], b[rows], *alone), scores[rows]
            self._pending = []
        return self._pairs

    @staticmethod
    def _score(pairs: Pairs) -> np.ndarray:
        """The distance. Equal bits come last, after other bits at a distance of 0."""
        a, b = pairs.a, pairs.b
        scores = np.where(mismatched(a, b), np.inf, np.fmax(distance(a, b), 0))
        return np.where((scores == 0) & (a["checksum"] == b["checksum"]), -1, scores)


def _best_rows(frame: Frame, scores: np.ndarray) -> np.ndarray:
    if not len(frame):
        return np.zeros(0, int)
    groups = Groups.by(*(frame[key] for key in _PLACE))
    return np.sort(groups.first(frame["rank"], scores == groups.reduce(np.maximum, scores, -1)[groups.ids]))
