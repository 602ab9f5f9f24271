"""A table on its way to disk: an Arrow stream that grows, and is sealed into Parquet segment by segment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hyperhooks.records import Cells
from hyperhooks.store import checksums, paths
from hyperhooks.store.encoding import encode_series, encode_stats
from hyperhooks.store.rank_files import RankFiles
from hyperhooks.store.schema import MAX_GROUP_ROWS, SCHEMAS, TEXT, stretches

_ENCODERS: dict[str, Callable[[Cells, int], pa.RecordBatch]] = {
    "stats": encode_stats,
    "series": encode_series,
}
_SEGMENT_BYTES = {"stats": 8 * 2**20, "series": 2 * 2**20}
"""Bounds the memory and the time that sealing takes, also at exit."""
_END_OF_STREAM_BYTES = 8
_MEMORY = pa.system_memory_pool()
"""It shares the memory that training has freed. Arrow's default pool would claim tens of MB for itself."""
_ROWS_ACROSS_RANKS = 1_000_000


def group_rows(world_size: int) -> int:
    """The least size of a row group. Going step by step, a reader holds one group of every rank."""
    return max(1000, _ROWS_ACROSS_RANKS // world_size)


class Journal:
    def __init__(self, files: RankFiles, table: str, rank: int, world_size: int) -> None:
        self._files, self._table, self._rank = files, table, rank
        self._group_rows = group_rows(world_size) if table == "stats" else MAX_GROUP_ROWS
        self._schema_bytes = SCHEMAS[table].serialize().size
        self._segment = self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= _SEGMENT_BYTES[self._table]

    def append(self, cells: Cells) -> None:
        """Add one batch, with dictionaries of its own, in one write."""
        sink = pa.BufferOutputStream(_MEMORY)
        options = pa.ipc.IpcWriteOptions(use_threads=False)
        with pa.ipc.new_stream(sink, SCHEMAS[self._table], options=options) as stream:
            batch = _ENCODERS[self._table](cells, self._rank)
            stream.write_batch(batch, custom_metadata={"hyperhooks": checksums.BLANK_STAMP})
        skipped = self._schema_bytes if self._size else 0
        data = bytearray(memoryview(sink.getvalue())[skipped:-_END_OF_STREAM_BYTES])
        checksums.stamp(data, self._size)
        self._files.append(self._name(), data)
        self._size += len(data)

    def end_segment(self) -> Callable[[], None]:
        """Go on in a new segment. Returns the work of sealing the old one, which any thread may do."""
        if not self._size:
            return lambda: None
        name, size = self._name(), self._size
        self._files.stop_growing(name)
        self._segment, self._size = self._segment + 1, 0
        return lambda: self._seal(self._files.home / name, size)

    def _name(self) -> str:
        return f"{self._table}-{self._segment:05d}{paths.JOURNAL_SUFFIX}"

    def _seal(self, journal: Path, size: int) -> None:
        data = journal.read_bytes()
        if checksums.sound_batches(data, size).damage:
            return  # a new checksum would vouch for it
        options = pa.ipc.IpcReadOptions(use_threads=False)
        table = pa.ipc.open_stream(data, options=options, memory_pool=_MEMORY).read_all()
        self.write_sealed(journal.with_suffix(paths.SEALED_SUFFIX).name, table)
        journal.unlink()

    def write_sealed(self, name: str, table: pa.Table) -> None:
        # Series have a few rows on every step, so a list of their steps would be as large as they are.
        facts = {"steps": sorted({step for step, _, _ in stretches(table)})} if self._table == "stats" else {}
        self._files.write_once(name, [_to_parquet(table, self._group_rows)], durable=True, **facts)


def _to_parquet(table: pa.Table, least_rows: int) -> memoryview:
    # Into memory: in a forked child, a ParquetWriter's finalizer would write to the parent's file.
    sink = pa.BufferOutputStream(_MEMORY)
    with pq.ParquetWriter(sink, table.schema, **_parquet_options(table.schema)) as writer:
        for group in _row_groups(table, least_rows):
            writer.write_table(group.unify_dictionaries(_MEMORY).combine_chunks(_MEMORY), MAX_GROUP_ROWS)
    return memoryview(sink.getvalue())


def _parquet_options(schema: pa.Schema) -> dict[str, Any]:
    floats = [field.name for field in schema if field.type == pa.float64()]
    return {
        "memory_pool": _MEMORY,
        "compression": "lz4",  # zstd would be an eighth smaller, but slower to read
        "use_dictionary": [field.name for field in schema if field.type == TEXT],
        "use_byte_stream_split": [*floats, "sketch.list.element", "unpadded.list.element"],
        "write_statistics": ["step", "rank"],
        "write_batch_size": 16_384,
        "write_page_checksum": True,
        "store_schema": False,  # so that other readers get strings, not categories
    }


def _row_groups(table: pa.Table, least_rows: int) -> Iterator[pa.Table]:
    """Slices that end where a step does."""
    start = 0
    for _, end, _ in stretches(table):
        if end - start >= least_rows:
            yield table.slice(start, end - start)
            start = end
    yield table.slice(start)
