"""The columns of the two tables, and Arrow arrays straight from and to NumPy's memory.

`pyarrow.array` would import pandas, which a training process must not pay for.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import pyarrow as pa

from hyperhooks.records import SKETCH_SIZE

TEXT = pa.dictionary(pa.int32(), pa.string())
"""Text in journals and in bulk reads. Parquet files, and the tables that users get, have plain strings."""

STATS = pa.schema(
    {
        "step": pa.int64(),
        "rank": pa.int32(),
        "root": TEXT,
        "name": TEXT,
        "kind": TEXT,
        "micro": pa.int32(),
        "call": pa.int32(),
        "slot": TEXT,
        "order": pa.int64(),
        "dtype": TEXT,
        "shape": pa.list_(pa.int64()),
        "numel": pa.int64(),
        "min": pa.float64(),
        "max": pa.float64(),
        "mean": pa.float64(),
        "norm": pa.float64(),
        "nan": pa.int64(),
        "inf": pa.int64(),
        "zeros": pa.int64(),
        "saturated": pa.int64(),
        "checksum": pa.uint64(),
        "sketch": pa.list_(pa.float64()),
        "layout": TEXT,
        "operator": TEXT,
        "parent": TEXT,
        "source": TEXT,
        "values": TEXT,
        "padding": pa.int8(),
        "unpadded": pa.list_(pa.float64()),
        "random": pa.int64(),
        "origin": TEXT,
    }
)
SINCE_FORMAT_2 = frozenset({"padding", "unpadded", "random", "origin"})
SERIES = pa.schema({"step": pa.int64(), "rank": pa.int32(), "name": TEXT, "value": pa.float64()})
SCHEMAS = {"stats": STATS, "series": SERIES}

MAX_GROUP_ROWS = 2**17
"""No journal batch or Parquet row group is larger."""


@lru_cache(maxsize=64)
def select(table: str, columns: tuple[str, ...]) -> pa.Schema:
    """The schema of these columns of a table. Every rank's file is asked for the same ones."""
    return pa.schema(map(SCHEMAS[table].field, dict.fromkeys(columns)))


def plain(table: pa.Table) -> pa.Table:
    """`table` with strings in place of dictionaries."""
    return table.cast(pa.schema(f.with_type(pa.string()) if f.type == TEXT else f for f in table.schema))


def numbers(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    mask = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [mask, data])


def lists(items: np.ndarray, lengths: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    mask = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    child = numbers(items)
    return pa.Array.from_buffers(
        pa.list_(child.type), len(lengths), [mask, _offsets(lengths)], children=[child]
    )


def sketches(matrix: np.ndarray, valid: np.ndarray) -> pa.Array:
    """The sketch column, from a matrix that has one line for each valid row."""
    return lists(matrix.reshape(-1), valid * SKETCH_SIZE, valid)


def strings(texts: list[str]) -> pa.Array:
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    offsets = _offsets(np.fromiter(map(len, encoded), np.int32, len(encoded)))
    return pa.Array.from_buffers(pa.string(), len(encoded), [None, offsets, pa.py_buffer(b"".join(encoded))])


def to_numpy(column: pa.ChunkedArray | pa.Array, null: float = 0, copy: bool = True) -> np.ndarray:
    """A column of numbers as one array, with `null` in its gaps. Without `copy` it may be Arrow's memory."""
    dtype = np.dtype(str(column.type))
    parts = []
    for chunk in filter(len, getattr(column, "chunks", [column])):
        values = np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)
        parts.append(np.where(is_valid(chunk), values, dtype.type(null)) if chunk.null_count else values)
    return parts[0] if len(parts) == 1 and not copy else np.concatenate([np.zeros(0, dtype), *parts])


def is_valid(column: pa.ChunkedArray | pa.Array) -> np.ndarray:
    return (
        to_numpy(column.is_valid().cast(pa.uint8())) > 0 if column.null_count else np.ones(len(column), bool)
    )


def stretches(rows: pa.Table | pa.RecordBatch) -> list[tuple[int, int, int]]:
    """The step, the first row and the length of each stretch of rows that have one step."""
    if not len(rows):
        return []
    steps = to_numpy(rows["step"], copy=False)
    starts = [0, *(np.flatnonzero(steps[1:] != steps[:-1]) + 1).tolist()]
    ends = [*starts[1:], len(steps)]
    return [(int(steps[start]), start, end - start) for start, end in zip(starts, ends, strict=True)]


def _offsets(lengths: np.ndarray) -> pa.Buffer:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return pa.py_buffer(offsets)
