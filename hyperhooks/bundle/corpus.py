"""Streams a tokenized Parquet file, and looks for ids that the embedding has no row for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from hyperhooks.bundle import codes
from hyperhooks.bundle.file import BadFile, File
from hyperhooks.bundle.options import Options
from hyperhooks.bundle.result import Unchecked, some
from hyperhooks.findings import Finding

IGNORED_LABEL = -100
_ID_COLUMNS = ("tokens", "input_ids", "token_ids")  # also as endings, as in decoder_input_ids
_IDS_PER_BATCH = 2**20


def check_corpus(options: Options, rows: int | None) -> Iterator[Finding]:
    if not options.token_corpus:
        raise Unchecked("give --token-corpus")
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = options.file("token_corpus")
    with file.open() as stream:
        if not _has_magic(stream, file.size()):
            cause = "is truncated, or is no Parquet file: it does not start and end with PAR1."
            raise BadFile(codes.CORPUS_MAGIC, file, cause)
    try:
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as corpus:
            columns = _token_columns(file, corpus.schema_arrow)
            if rows is None:
                raise Unchecked("the size of the vocabulary is unknown")
            yield from _out_of_range(file, corpus, columns, rows)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).replace(str(file.path), file.label).partition("\n")[0]
        raise BadFile(codes.UNREADABLE, file, f"is a damaged Parquet file: {cause:.200}") from None


def _has_magic(stream: BinaryIO, size: int) -> bool:
    if size < 8 or stream.read(4) != b"PAR1":
        return False
    stream.seek(-4, os.SEEK_END)
    return stream.read(4) == b"PAR1"


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _holds_integers(kind: Any) -> bool:
    import pyarrow as pa

    return _holds_integers(kind.value_type) if _is_list(kind) else pa.types.is_integer(kind)


def _token_columns(file: File, schema: Any) -> list[str]:
    """Those with a known name, or else the only list of integers."""
    integers = [field for field in schema if _holds_integers(field.type)]
    lists = [field.name for field in integers if _is_list(field.type)]
    named = [name for name in lists if name.lower().endswith((*_ID_COLUMNS, "labels"))]
    flat = [field.name for field in integers if field.name.lower() in _ID_COLUMNS]
    if columns := named or flat or (lists if len(lists) == 1 else []):
        return columns
    cause = f"has no column of token ids. Its columns: {some(schema.names) or 'none'}."
    raise BadFile(codes.CORPUS_COLUMN, file, cause, "keep lists of integers in `tokens` or `input_ids`.")


def _batch_rows(metadata: Any) -> int:
    """So many rows that a batch stays small, whether they are sentences or whole books."""
    longest = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for index in range(group.num_columns):
            longest = max(longest, group.column(index).num_values // max(group.num_rows, 1))
    return max(1, _IDS_PER_BATCH // longest)


def _first_bad(column: Any, rows: int, is_labels: bool) -> tuple[int, int | None] | None:
    """The first row of a batch with an id out of range, and that id."""
    import numpy as np
    import pyarrow.compute as pc

    levels = [column]
    while _is_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    ids = levels.pop()
    low, high = pc.min_max(ids).as_py().values()
    if not ids.null_count and (low is None or 0 <= low <= high < rows):
        return None
    values = ids.to_numpy(zero_copy_only=False)  # a null becomes NaN
    good = ((values >= 0) & (values < rows)) | ((values == IGNORED_LABEL) & is_labels)
    if good.all():
        return None
    index = first = int(good.argmin())
    for level in reversed(levels):
        ends = np.cumsum(pc.list_value_length(level).fill_null(0).to_numpy())
        index = int(np.searchsorted(ends, index, "right"))
    return index, ids[first].as_py()


def _out_of_range(file: File, corpus: Any, columns: list[str], rows: int) -> Iterator[Finding]:
    done = 0
    for batch in corpus.iter_batches(_batch_rows(corpus.metadata), columns=columns, use_threads=False):
        found = [
            (*bad, name)
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
            if (bad := _first_bad(column, rows, name.lower().endswith("labels")))
        ]
        if found:
            row, token, name = min(found, key=lambda each: each[0])
            what = "a null" if token is None else f"the id {token}"
            yield codes.CORPUS_RANGE.finding(
                f"Row {done + row} (from 0) has {what} in '{name}', but ids run from 0 to {rows - 1}.",
                owner_fqn=file.label,
                facts={"row": done + row, "column": name, "id": token, "vocab_size": rows},
                remediation="tokenize the corpus again, with this bundle's tokenizer.",
            )
            return
        done += batch.num_rows
    if not done:
        raise Unchecked("the corpus has no rows")
