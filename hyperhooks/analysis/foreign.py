"""What other tools wrote, presented as a run."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from hyperhooks.store import Run, paths, schema
from hyperhooks.store.folder import Folder
from hyperhooks.store.query import Names, Numbers, Query, sorted_numbers
from hyperhooks.store.tables import matching, schema_of

Record = dict[str, Any]
"""A row of a table, by column."""

_DEFAULTS = {"root": "", "micro": 0, "call": 0, "slot": "", "layout": "{}"}


class ForeignRun(Run):
    """A finished run with statistics, and no findings, checks or series of its own."""

    rough = False
    """Whether another tool took the statistics, in the tensors' own dtypes and with no sketch."""
    thinned = False
    """Whether it keeps only some of the tensors that were recorded."""

    def __init__(self, path: Path, steps_by_rank: dict[int, list[int]]) -> None:
        self.path, self.format = path, paths.FORMAT
        self._folder, self._homes = Folder(path if path.is_dir() else path.parent), {}
        self._steps_by_rank, self.progress = steps_by_rank, {}
        self.recorded_ranks = sorted(steps_by_rank)
        self.ranks = max(self.recorded_ranks) + 1

    def rows(self, step: int, rank: int) -> list[Record]:
        """Rows of the statistics table in the order of execution. Columns may be left out."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        return len(self.stat_steps())

    @property
    def status(self) -> str:
        return "finished"

    @property
    def missing_ranks(self) -> list[int]:
        return []  # other tools dump only the ranks that they are asked for

    def stat_steps(self, ranks: Numbers = None, kinds: Names = None) -> list[int]:
        return sorted(
            {step for rank in _chosen(self.recorded_ranks, ranks) for step in self._steps_by_rank[rank]}
        )

    def stats(
        self,
        steps: Numbers = None,
        ranks: Numbers = None,
        kinds: Names = None,
        columns: Names = None,
        *,
        encoded: bool = False,
    ) -> pa.Table:
        query = Query.of_stats(kinds=kinds, columns=columns)
        tables = [
            to_table(self.rows(step, rank), step, rank)
            for rank in _chosen(self.recorded_ranks, ranks)
            for step in _chosen(self._steps_by_rank[rank], steps)
        ]
        table = matching(pa.concat_tables(tables or [to_table([], 0, 0)]), query).select(
            schema_of(query).names
        )
        return table if encoded else schema.plain(table)

    def iter_stats(
        self, steps: Numbers = None, ranks: Numbers = None, kinds: Names = None, columns: Names = None
    ) -> Iterator[tuple[int, pa.Table]]:
        for step in _chosen(self.stat_steps(ranks), steps):
            if len(table := self.stats(step, ranks, kinds, columns, encoded=True)):
                yield step, table


def to_table(rows: list[Record], step: int, rank: int) -> pa.Table:
    place = {**_DEFAULTS, "step": step, "rank": rank}
    return pa.Table.from_pylist(
        [{**place, "order": order, **row} for order, row in enumerate(rows)], schema.STATS
    )


def is_rough(run: Run) -> bool:
    """Whether its statistics are another tool's, and so less exact than ours."""
    return isinstance(run, ForeignRun) and run.rough


def is_thinned(run: Run) -> bool:
    return isinstance(run, ForeignRun) and run.thinned


def _chosen(known: list[int], wanted: Numbers) -> list[int]:
    choice = sorted_numbers(wanted)
    return known if choice is None else [number for number in known if number in choice]
