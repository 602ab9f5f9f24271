"""Group-by for NumPy arrays, without sorting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hyperhooks.store.schema import numbers, to_numpy


@dataclass(frozen=True)
class Groups:
    """Items in groups that are numbered from 0, and reductions that give one value a group."""

    ids: np.ndarray
    size: int

    @classmethod
    def by(cls, *keys: np.ndarray) -> Groups:
        if len(keys) == 1:
            return cls(*_dense(keys[0]))
        combined, span = np.zeros(len(keys[0]), np.int64), 1
        for key in keys:
            low, width = key.min(), int(key.max()) - int(key.min()) + 1
            codes, width = (key - low, width) if width < 2**24 else _dense(key)
            if span * width >= 2**62:
                combined, span = _dense(combined)
            if width > 1:
                combined, span = (
                    combined.astype(np.int64, copy=False) * width + codes.astype(np.int64),
                    span * width,
                )
        if span > 4 * len(combined):
            return cls(*_dense(combined))
        taken = mask(span, combined)  # much faster than hashing many distinct values
        return cls((np.cumsum(taken) - 1)[combined], int(taken.sum()))

    def in_order(self) -> Groups:
        """The same groups, numbered by first appearance."""
        return Groups(*_dense(self.ids))

    def count(self, where: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.ids if where is None else self.ids[where], minlength=self.size)

    def any(self, where: np.ndarray) -> np.ndarray:
        return self.count(where) > 0

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self.reduce(np.add, values, 0)

    def reduce(self, function: np.ufunc, values: np.ndarray, initial: float) -> np.ndarray:
        result = np.full(self.size, initial, values.dtype)
        function.at(result, self.ids, values)
        return result

    def first(self, rank: np.ndarray, *preferred: np.ndarray) -> np.ndarray:
        """Each group's item of lowest rank, among those that best meet the conditions, taken in order."""
        score = (rank.astype(np.int64) & 0xFFFFFF) << 32 | np.arange(len(rank))
        for place, condition in enumerate(preferred):
            score |= (~condition).astype(np.int64) << (61 - place)
        return self.reduce(np.minimum, score, 2**62) & 0xFFFFFFFF


def text_codes(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """A text column as numbers, and the texts that they stand for."""
    encoded = (
        column.unify_dictionaries() if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    )
    return np.concatenate([to_numpy(chunk.indices) for chunk in encoded.chunks]), encoded.chunks[
        -1
    ].dictionary


def _dense(values: np.ndarray) -> tuple[np.ndarray, int]:
    encoded = numbers(values).dictionary_encode()
    return to_numpy(encoded.indices).astype(np.intp), len(encoded.dictionary)


def mask(size: int, chosen: np.ndarray) -> np.ndarray:
    flags = np.zeros(size, bool)
    flags[chosen] = True
    return flags
