"""Rows into Arrow batches. This shares the GIL with training, so no Python code runs per row."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import pyarrow as pa

from hyperhooks.records import SKETCH_SIZE, UNPADDED_SIZE, Cells, Row, TensorInfo, Unpadded, cells_of, column
from hyperhooks.store.schema import SERIES, STATS, lists, numbers, sketches, strings

_COUNTS = ("nan", "inf", "zeros", "saturated", "checksum")
_PACKED = np.dtype(  # records.PACKED
    [(name, "<f8") for name in ("min", "max", "sum", "squares")]
    + [(name, "<u8" if name == "checksum" else "<i8") for name in _COUNTS]
    + [("sketch", "<u8", SKETCH_SIZE)]
)
_UNPADDED_COUNTS = (("nan", "inf"), ("zeros",))
_SKETCH_BITS = np.uint64(2**64 - 2**29)
"""Keeps float32's precision with float64's range. The cleared bits compress to nothing."""


def encode_stats(cells: Cells, rank: int) -> pa.RecordBatch:
    given = {name: cells[column(name)] for name in Row._fields}
    columns = {"rank": numbers(np.full(len(given["step"]), rank, np.int32))}
    for name, code in (("step", "q"), ("micro", "i"), ("call", "i"), ("order", "q")):
        columns[name] = numbers(_integers(code, given[name]))
    for name in ("root", "name", "kind", "slot", "operator", "parent", "source", "values", "origin"):
        columns[name] = _text(*_factorize(given[name]))
    described, numel = _described(given["info"])
    columns |= described | _measured(given["packed"], numel) | _unpadded(given["unpadded"])
    for name, code in (("padding", "b"), ("random", "q")):
        known = _integers(code, given[name])
        columns[name] = numbers(known, known != 0)
    return pa.RecordBatch.from_arrays([columns[name] for name in STATS.names], schema=STATS)


def encode_series(cells: Cells, rank: int) -> pa.RecordBatch:
    steps, names, values = cells[0::3], cells[1::3], cells[2::3]
    columns = [
        numbers(np.array(steps, np.int64)),
        numbers(np.full(len(steps), rank, np.int32)),
        _text(*_factorize(names)),
        numbers(np.array(values, np.float64)),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=SERIES)


def _integers(code: str, values: list[int]) -> np.ndarray:
    """Several times as fast as NumPy's own ways to read a list."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def _factorize(values: Sequence[Hashable]) -> tuple[np.ndarray, list[Any]]:
    """Each value's place in the list of distinct values, and that list."""
    if values[0] is values[-1] and values.count(values[0]) == len(values):
        return np.zeros(len(values), np.int32), [values[0]]
    places: dict[Hashable, int] = defaultdict(count().__next__)
    return _integers("i", list(map(places.__getitem__, values))), list(places)


def _text(codes: np.ndarray, distinct: list[str | None]) -> pa.Array:
    valid = codes != distinct.index(None) if None in distinct else None
    dictionary = strings([text or "" for text in distinct])
    return pa.DictionaryArray.from_arrays(numbers(codes, valid), dictionary, safe=False)


def _described(infos: list[TensorInfo]) -> tuple[dict[str, pa.Array], np.ndarray]:
    """The columns that come from `TensorInfo`, and the element counts."""
    _, first, codes = np.unique(_integers("Q", list(map(id, infos))), True, True)
    dtypes, shapes, numels, layouts = zip(*(infos[index] for index in first.tolist()), strict=True)
    numel = np.array(numels, np.int64)[codes]
    columns = {"numel": numbers(numel), "shape": _shapes(shapes, codes)}
    for name, texts in (("dtype", dtypes), ("layout", layouts)):
        places, distinct = _factorize(texts)
        columns[name] = _text(places[codes], distinct)
    return columns, numel


def _shapes(shapes: Sequence[tuple[int, ...]], codes: np.ndarray) -> pa.Array:
    dimensions = np.array([len(shape) for shape in shapes])
    used = np.arange(dimensions.max()) < dimensions[:, None]
    padded = np.zeros(used.shape, np.int64)
    padded[used] = list(chain.from_iterable(shapes))
    return lists(padded.take(codes, axis=0)[used.take(codes, axis=0)], dimensions[codes])


def _unpadded(found: list[Unpadded | None]) -> dict[str, pa.Array]:
    present = np.fromiter(map(bool, found), bool, len(found))
    cells = cells_of(filter(None, found))
    added, subtracted = (np.frombuffer(b"".join(cells[index::4]), _PACKED) for index in (2, 3))
    counts = [sum(side[name] for side in (added, subtracted) for name in names) for names in _UNPADDED_COUNTS]
    with np.errstate(all="ignore"):
        norm = np.sqrt(added["squares"] + subtracted["squares"])
        sketch = added["sketch"].view(np.float64) - subtracted["sketch"].view(np.float64)
    cut = (sketch.view(np.uint64) & _SKETCH_BITS).view(np.float64)
    matrix = np.column_stack([cells[0::4], cells[1::4], *counts, norm, cut]).astype(np.float64)
    return {"unpadded": lists(matrix.reshape(-1), present * UNPADDED_SIZE, present)}


def _measured(packed: list[Any], numel: np.ndarray) -> dict[str, pa.Array]:
    """The columns that come from `PACKED`, null where `Stats.unpack` gives None."""
    read: np.ndarray = np.ones(len(packed), bool)
    found = data = np.frombuffer(b"".join(filter(None, packed)), _PACKED)
    if len(found) != len(packed):
        read = np.fromiter(map(bool, packed), bool, len(packed))
        data = np.zeros(len(packed), _PACKED)
        data[read] = found
    finite = numel - data["nan"] - data["inf"]
    spread = read & (finite > 0)
    with np.errstate(all="ignore"):
        mean, norm = data["sum"] / finite, np.sqrt(data["squares"])
    return {
        "min": numbers(data["min"], spread),
        "max": numbers(data["max"], spread),
        "mean": numbers(mean, spread),
        "norm": numbers(norm, read),
        "sketch": sketches((found["sketch"] & _SKETCH_BITS).view(np.float64), read),
        **{name: numbers(data[name], read) for name in _COUNTS},
    }
