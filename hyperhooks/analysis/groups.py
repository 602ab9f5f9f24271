"""Group-by for NumPy arrays, without sorting."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from hyperhooks.store.schema import is_valid, numbers, plain, to_numpy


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
                combined = combined.astype(np.int64, copy=False) * width + codes.astype(np.int64)
                span *= width
        if span > 4 * len(combined):
            return cls(*_dense(combined))
        taken = mask(span, combined)  # much faster than hashing many distinct values
        return cls((np.cumsum(taken) - 1)[combined], int(taken.sum()))

    @classmethod
    def by_text(cls, table: pa.Table) -> Groups:
        return cls.by(*(text_codes(column)[0] for column in table.columns))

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

    def earliest(self) -> np.ndarray:
        """Each group's first item."""
        return self.reduce(np.minimum, np.arange(len(self.ids)), len(self.ids))

    def earliest_rows(self, table: pa.Table) -> list[tuple[Any, ...]]:
        """The cells of each group's first row."""
        return list(zip(*plain(table.take(numbers(self.earliest()))).to_pydict().values(), strict=True))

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
    codes = np.concatenate([to_numpy(chunk.indices) for chunk in encoded.chunks])
    return codes, encoded.chunks[-1].dictionary


def per_text(column: pa.ChunkedArray, work: Callable[[str], Any], null: Any) -> np.ndarray:
    """`work` of each row's text, done once for each distinct text."""
    if column.null_count == len(column):
        return np.full(len(column), null)
    codes, texts = text_codes(column)
    return np.where(is_valid(column), np.array([work(text) for text in texts.to_pylist()])[codes], null)


def distinct_texts(column: pa.ChunkedArray) -> list[str]:
    """In the order of their first appearance."""
    return column.cast(pa.string()).unique().to_pylist()


def _dense(values: np.ndarray) -> tuple[np.ndarray, int]:
    encoded = numbers(values).dictionary_encode()
    return to_numpy(encoded.indices).astype(np.intp), len(encoded.dictionary)


def mask(size: int, chosen: np.ndarray) -> np.ndarray:
    flags = np.zeros(size, bool)
    flags[chosen] = True
    return flags
