"""Puts a table together from its segments: whole, or step by step."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from hyperhooks.files import InputError, suggestion
from hyperhooks.store.folder import Folder
from hyperhooks.store.query import Names, Query
from hyperhooks.store.schema import SCHEMAS, numbers, plain, select, stretches, strings
from hyperhooks.store.segments import Segments

Result = TypeVar("Result")

WINDOW_ROWS = 500_000
"""Going step by step reads this many rows at a time, or one step if that is more."""


class Tables:
    """`segments` are names from `Folder.segments`. Text comes as dictionaries, unless `encoded` is off."""

    def __init__(self, folder: Folder) -> None:
        self._segments = Segments(folder)

    def read(self, segments: Sequence[str], query: Query, encoded: bool = True) -> pa.Table:
        """The rows that `query` asks for, segment after segment."""
        schema = schema_of(query)
        names = schema.names
        filters = ["step"] if query.kinds is None else ["step", "kind"]
        needed = select(query.table, (*names, *filters))

        def rows_of(segment: str) -> pa.Table | None:
            table = self._segments.read(segment, asked[segment], needed)
            return None if table is None else matching(table, asked[segment]).select(names)

        asked = {segment: own for segment in segments if (own := self._segments.asked_of(segment, query))}
        # Series are small, so their time goes to Python, and threads would only contend for the GIL.
        found = _each(rows_of, list(asked)) if query.table == "stats" else map(rows_of, asked)
        parts = [table for table in found if table is not None and len(table)]
        parts = parts or [pa.Table.from_batches([], schema)]
        # A lone part keeps the very columns that other ranks share, which are then quick to recognise.
        table = pa.concat_tables(parts) if parts[1:] else parts[0]
        return table if encoded else plain(table)

    def steps(self, segments: Sequence[str], kinds: Names) -> list[int]:
        """Those with statistics of these kinds. A segment whose steps are listed is not opened."""
        found: set[int] = set()
        unlisted = []
        for segment in segments:
            if kinds is None and (listed := self._segments.listed_steps(segment)):
                found.update(listed)
            else:
                unlisted.append(segment)
        return sorted(found.union(self._rows_per_step(unlisted, Query.of_stats(kinds=kinds))))

    def _rows_per_step(self, segments: Sequence[str], query: Query) -> Counter[int]:
        def stretches_of(segment: str) -> list[tuple[int, int, int]]:
            return stretches(self.read([segment], replace(query, columns=["step"])))

        counts: Counter[int] = Counter()
        for found in _each(stretches_of, segments):
            for step, _, length in found:
                counts[step] += length
        return counts

    def by_step(self, segments: Sequence[str], query: Query) -> Iterator[tuple[int, pa.Table]]:
        names = schema_of(query).names
        for steps in _windows(self._rows_per_step(segments, query)):
            window = self.read(segments, replace(query, columns=[*names, "step"], steps=steps))
            yield from _split(window, names)
            del window  # before the next is read


def schema_of(query: Query) -> pa.Schema:
    full = SCHEMAS[query.table]
    try:
        return full if query.columns is None else select(query.table, tuple(query.columns))
    except KeyError:
        name = next(name for name in query.columns or () if name not in full.names)
        raise InputError(f"There is no column '{name}'. {suggestion(name, full.names)}") from None


def matching(table: pa.Table, query: Query) -> pa.Table:
    """The rows of the steps and kinds that `query` wants."""
    if query.steps is None and query.kinds is None:
        return table
    import pyarrow.compute as pc  # it takes 15 MB, which a training process would pay for its closing lines

    if query.steps is not None:
        present = {step for step, _, _ in stretches(table)}
        wanted = [step for step in present if query.wants_steps(step, step)]
        if len(wanted) < len(present):
            table = table.filter(pc.is_in(table["step"], numbers(np.array(wanted, np.int64))))
    if query.kinds is not None:
        table = table.filter(pc.is_in(table["kind"], strings(list(query.kinds))))
    return table


def _each(work: Callable[[str], Result], segments: Sequence[str]) -> list[Result]:
    if len(segments) < 8:
        return list(map(work, segments))
    # Not at the top: it cannot be imported while Python exits, which is when the closing lines read a run.
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, segments))


def _windows(rows_per_step: Counter[int]) -> Iterator[list[int]]:
    window: list[int] = []
    rows = 0
    for step, count in sorted(rows_per_step.items()):
        if window and rows + count > WINDOW_ROWS:
            yield window
            window, rows = [], 0
        window.append(step)
        rows += count
    if window:
        yield window


def _split(window: pa.Table, names: list[str]) -> Iterator[tuple[int, pa.Table]]:
    """Each step's rows, as slices of `window`."""
    slices: dict[int, list[pa.RecordBatch]] = {}
    for batch in window.to_batches():
        for step, start, length in stretches(batch):
            slices.setdefault(step, []).append(batch.slice(start, length))
    for step in sorted(slices):
        yield step, pa.Table.from_batches(slices.pop(step)).select(names)
