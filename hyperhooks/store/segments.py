"""Decodes one segment of a table, which is a sealed Parquet file or a journal, and checks its rows."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hyperhooks.records import SKETCH_SIZE, UNPADDED_SIZE
from hyperhooks.store import paths
from hyperhooks.store.folder import Folder, content
from hyperhooks.store.query import Query
from hyperhooks.store.schema import MAX_GROUP_ROWS, SCHEMAS, SINCE_FORMAT_2, TEXT, is_valid, select, to_numpy

_MAX_GROUP_BYTES = 2**30
_KEPT_FILES = 8
_ANY_STEP = (-(2**63), 2**63)
_STREAM_START = b"\xff\xff\xff\xff"
_NEVER_NULL = {"step", "rank", "root", "name", "kind", "micro", "call", "slot", "order"}
_NEVER_NULL |= {"dtype", "shape", "numel", "layout"}
_OWN_TO_A_RANK = {"rank", "min", "max", "mean", "norm", "checksum", "sketch", "value"}
_PLACES = {table: {name: place for place, name in enumerate(full.names)} for table, full in SCHEMAS.items()}
_TEXT_PLACES = {
    table: [place for place, kind in enumerate(full.types) if kind == TEXT] for table, full in SCHEMAS.items()
}


class Segments:
    """The segments of one run, by names such as `rank-00000/stats-00003`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._step_ranges: dict[str, tuple[int, int]] = {}
        """The first and the last step of each sealed segment that has been opened."""
        self._decoded: dict[str, dict[str, tuple[tuple[bytes, ...], pa.ChunkedArray]]] = {}
        """By file name and column, the stored bytes that were last decoded, and their values."""

    def listed_steps(self, segment: str) -> list[int] | None:
        listed = self._folder.listed(segment + paths.SEALED_SUFFIX)
        return None if listed is None else listed.steps

    def asked_of(self, segment: str, query: Query) -> Query | None:
        """None if it is known to have none of the steps, and `query` without steps if it has no others."""
        steps = None if query.steps is None else self.listed_steps(segment)
        known_range = (steps[0], steps[-1]) if steps else self._step_ranges.get(segment)
        if known_range and not query.wants_steps(*known_range):
            return None
        return replace(query, steps=None) if steps and all(map(query.wants_steps, steps, steps)) else query

    def read(self, segment: str, query: Query, schema: pa.Schema) -> pa.Table | None:
        """The columns in `schema` of at least the rows that `query` wants. None if it cannot be read."""
        folder, sealed, journal = self._folder, segment + paths.SEALED_SUFFIX, segment + paths.JOURNAL_SUFFIX
        read_sealed = partial(folder.read, sealed, partial(self._read_sealed, segment, query, schema))
        table = read_sealed()
        if table is None:
            table = folder.read(journal, partial(_read_journal, folder, journal, query, schema))
        if table is None and sealed not in folder.damaged:  # it may have been sealed between the two looks
            table = read_sealed()
        return table

    def _read_sealed(self, segment: str, query: Query, schema: pa.Schema, path: Path) -> pa.Table:
        """Most columns have the same bytes on every rank, so they are decoded and checked only once."""
        if path.name not in self._decoded and len(self._decoded) >= _KEPT_FILES:
            self._decoded = {}
        known = self._decoded.setdefault(path.name, {})
        names, places = schema.names, _PLACES[query.table]
        whole = self._folder.verify(segment + paths.SEALED_SUFFIX, path)
        with pa.BufferReader(whole) if whole else pa.OSFile(os.fsencode(path)) as source:
            file = pq.ParquetFile(
                source,
                read_dictionary=_TEXT_PLACES[query.table],
                page_checksum_verification=segment + paths.SEALED_SUFFIX not in self._folder.verified,
                pre_buffer=False,
            )
            groups, width = self._wanted_groups(segment, file.metadata, query), file.metadata.num_columns
            # Not from `metadata.schema`, whose reference cycle keeps every footer until the next collection.
            present = {column: places[column] for column in names if places[column] < width}
            stored = _stored_bytes(whole or source, list(groups.values()), present)
            earlier = {column: known.get(column, (None, None)) for column in stored}
            columns = {column: values for column, (data, values) in earlier.items() if data == stored[column]}
            if new := tuple(column for column in names if column not in columns):
                table = file.read_row_groups(list(groups), new, use_threads=False)
                columns |= zip(new, _checked(table, select(query.table, new)).columns, strict=True)
                known.update({name: (stored[name], columns[name]) for name in new if name in stored})
        return pa.Table.from_arrays([columns[column] for column in names], schema=schema)

    def _wanted_groups(
        self, segment: str, metadata: pq.FileMetaData, query: Query
    ) -> dict[int, pq.RowGroupMetaData]:
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        ranges = list(map(_step_range, groups))
        if ranges:
            self._step_ranges[segment] = min(first for first, _ in ranges), max(last for _, last in ranges)
        return {index: groups[index] for index, steps in enumerate(ranges) if query.wants_steps(*steps)}


def _step_range(group: pq.RowGroupMetaData) -> tuple[int, int]:
    if group.num_rows > MAX_GROUP_ROWS or group.total_byte_size > _MAX_GROUP_BYTES:
        raise ValueError(
            f"a row group is over the limit of {MAX_GROUP_ROWS:,} rows or {_MAX_GROUP_BYTES:,} bytes"
        )
    steps = group.column(0).statistics
    return (int(steps.min_raw), int(steps.max_raw)) if steps is not None and steps.has_min_max else _ANY_STEP


def _stored_bytes(
    source: bytes | pa.OSFile, groups: list[pq.RowGroupMetaData], places: dict[str, int]
) -> dict[str, tuple[bytes, ...]]:
    """These columns as they lie in each group, except those that differ from rank to rank anyway."""
    shared = {column: place for column, place in places.items() if column not in _OWN_TO_A_RANK}
    pieces = []
    for group in groups if shared else ():
        chunks = list(map(group.column, shared.values()))
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        ends = [start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)]
        if isinstance(source, bytes):
            first, data = 0, source
        else:
            first = min(starts)
            data = source.read_at(min(max(ends), source.size()) - first, first)
        pieces.append([data[start - first : end - first] for start, end in zip(starts, ends, strict=True)])
    return dict(zip(shared, zip(*pieces, strict=True), strict=False))


def _read_journal(folder: Folder, name: str, query: Query, schema: pa.Schema, path: Path) -> pa.Table:
    batches, data = [], content(path)
    if folder.has_checksums(name):
        spans = folder.batches(name, data)
        # Each batch has its own dictionaries, and only the first has the schema.
        head = b"" if spans and spans[0][0] == 0 else SCHEMAS[query.table].serialize().to_pybytes()
        data = head + b"".join(data[start:end] for start, end in spans)
    with pa.BufferReader(data) as source:
        try:
            stream = pa.ipc.open_stream(source)
            for batch in stream if query.steps != [] else ():
                batches += _checked(pa.Table.from_batches([batch]), schema).to_batches()
        except (OSError, ValueError, pa.ArrowException) as error:
            if isinstance(error, _Invalid) or folder.is_closed(name) or not _is_torn(source):
                folder.note_damage(name, error)
    return pa.Table.from_batches(batches, schema)


def _is_torn(source: pa.BufferReader) -> bool:
    """Whether the journal merely stops in mid-batch, as it does while written and after a kill."""
    start = source.read_at(min(4, source.size()), 0)
    return bool(source.tell() >= source.size()) and _STREAM_START.startswith(start)


class _Invalid(ValueError):
    """Rows that could be decoded, but that no writer of ours makes."""


def _checked(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`table` in the shape of `schema`, and safe for native code to work on."""
    for name in SINCE_FORMAT_2.intersection(schema.names).difference(table.column_names):
        table = table.append_column(name, pa.nulls(len(table), schema.field(name).type))
    try:
        table = table.select(schema.names)
        table.validate(full=True)
    except (KeyError, pa.ArrowException) as error:
        raise _Invalid(error) from None
    if not table.schema.equals(schema):
        raise _Invalid("its columns are not of the right types")
    for name in _NEVER_NULL.intersection(schema.names):
        if table[name].null_count:
            raise _Invalid(f"the column '{name}' has gaps")
    for name, size in (("sketch", SKETCH_SIZE), ("unpadded", UNPADDED_SIZE)):
        if name in schema.names and not _all_have_length(table[name], size):
            raise _Invalid(f"a row's {name} does not have {size} values")
    return pa.Table.from_arrays(table.columns, schema=schema)


def _all_have_length(lists: pa.ChunkedArray, size: int) -> bool:
    return all(
        ((np.diff(to_numpy(chunk.offsets, copy=False)) == size) | ~is_valid(chunk)).all()
        for chunk in lists.chunks
        if chunk.null_count < len(chunk)
    )
